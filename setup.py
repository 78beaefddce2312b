"""Builds the C extension. The metadata is in setup.cfg."""

import sys
import sysconfig
from glob import glob

from setuptools import Extension, setup

# The buffer protocol joined the limited API in 3.11; free-threaded builds have no limited API.
LIMITED = sys.version_info >= (3, 11) and not sysconfig.get_config_var("Py_GIL_DISABLED")
FLAGS = ["-std=c11", "-O3", "-ffp-contract=fast", "-fvisibility=hidden"]

setup(
    ext_modules=[
        Extension(
            "shardaudio.audio._kernel",
            sources=sorted(glob("shardaudio/audio/kernel/**/*.c", recursive=True)),
            depends=sorted(glob("shardaudio/audio/kernel/**/*.h", recursive=True)),
            define_macros=[("Py_LIMITED_API", "0x030B0000")] if LIMITED else [],
            extra_compile_args=FLAGS,
            libraries=["m"],
            py_limited_api=LIMITED,
            optional=True,  # without a compiler, libsndfile and soxr do its work
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if LIMITED else {},
)
