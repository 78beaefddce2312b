"""torchdata 0.9's pipes for files and archives, on torch's `IterDataPipe`."""

from torch.utils.data import IterDataPipe

from . import _functional
from ._archives import TarArchiveLoader, ZipArchiveLoader
from ._files import FileLister, FileOpener, FSSpecFileLister, FSSpecFileOpener
from ._functional import IterableWrapper, Mapper
from ._samples import SampleDecoder
from ._samples import WebDatasetIterDataPipe as WebDataset

__all__ = [
    "FSSpecFileLister",
    "FSSpecFileOpener",
    "FileLister",
    "FileOpener",
    "IterDataPipe",
    "IterableWrapper",
    "Mapper",
    "SampleDecoder",
    "TarArchiveLoader",
    "WebDataset",
    "ZipArchiveLoader",
]

_functional.install(
    decode_samples=SampleDecoder,
    list_files_by_fsspec=FSSpecFileLister,
    load_from_tar=TarArchiveLoader,
    load_from_zip=ZipArchiveLoader,
    open_files_by_fsspec=FSSpecFileOpener,
    webdataset=WebDataset,
)
