"""`webdataset.utils` itself, so that a switch set here, such as `enforce_security`, acts there."""

import sys

import webdataset.utils

from .compat._forward import forward_to

__getattr__ = forward_to(__name__)  # for type checkers
sys.modules[__name__] = webdataset.utils
