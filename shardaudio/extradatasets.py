"""`webdataset.extradatasets`, unchanged."""

from .compat._forward import forward_to

__getattr__ = forward_to(__name__)
