"""`webdataset.tariterators`, with our own versions of the names listed here."""

from .compat._forward import forward_to
from .compat._members import tar_file_expander, tar_file_iterator, url_opener
from .stages._read import ReadShards, tarfile_samples

tarfile_to_samples = ReadShards

__all__ = [
    "tar_file_expander",
    "tar_file_iterator",
    "tarfile_samples",
    "tarfile_to_samples",
    "url_opener",
]
__getattr__ = forward_to(__name__)
