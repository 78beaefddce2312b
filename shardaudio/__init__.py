"""Audio from tar and zip shards, for PyTorch. `import shardaudio as wds` runs webdataset programs.

Names resolve on first use, because importing webdataset loads torch, which takes a second.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._limits import limits as limits
    from ._load import info as info
    from ._load import load as load
    from ._show import show as show
    from .audio._backend import backend as backend
    from .audio._clip import AudioMetaData as AudioMetaData
    from .autodecode import DecodingError as DecodingError
    from .dataset._files import Files as Files
    from .dataset._mix import mix as mix
    from .dataset._shards import Shards as Shards
    from .dataset._web_dataset import WebDataset as WebDataset
    from .decoding._audio import Audio as Audio
    from .errors import *  # noqa: F403
    from .filters import *  # noqa: F403
    from .loader._trainer import TrainerMixin as TrainerMixin
    from .loader._web_loader import WebLoader as WebLoader
    from .pipeline import DataPipeline as DataPipeline
    from .shardlists import ResampledShards as ResampledShards
    from .shardlists import SimpleShardList as SimpleShardList
    from .stages._stateless import stateless as stateless
    from .tariterators import tarfile_to_samples as tarfile_to_samples
    from .writer import ShardWriter as ShardWriter
    from .writer import TarWriter as TarWriter

__version__ = "0.1.0"

_NAMES_BY_MODULE = {
    "._limits": "limits",
    "._load": "info load",
    ".dataset._files": "Files",
    ".dataset._shards": "Shards",
    "._show": "show",
    ".audio._backend": "backend",
    ".audio._clip": "AudioMetaData",
    ".autodecode": "Decoder DecodingError torch_audio torch_loads",
    ".compat": "FluidInterface FluidWrapper WebDataset WebLoader",
    ".errors": """AudioError LabelError RankError SampleError ShardAudioError ShardError
        ShardNotFoundError StateError StorageError TruncatedShardError""",
    ".filters": "detshuffle shuffle unbatched xdecode",
    ".handlers": "warn_and_continue warn_and_stop",
    ".loader._trainer": "TrainerMixin",
    ".pipeline": "DataPipeline",
    ".decoding._audio": "Audio",
    ".stages._stateless": "stateless",
    ".dataset._mix": "mix",
    ".shardlists": "ResampledShards SimpleShardList shardspec",
    ".tariterators": "tarfile_samples tarfile_to_samples",
    ".writer": "ShardWriter TarWriter",
    "webdataset": """Cached Continue LMDBCached LRUCleanup MockDataset MultiShardSample
        PipelineStage RandomMix RoundRobin associate extract_keys getfirst
        gopen gopen_schemes gzfilter handle_extension ignore_and_continue ignore_and_stop
        imagehandler map map_dict map_tuple non_empty numpy_dumps pipe_cleaner pipelinefilter
        pytorch_weights_only rename rename_keys repeatedly reraise_exception resampled select
        single_node_only slice split_by_node split_by_worker to_tuple torch_dumps torch_video
        transform_with with_epoch with_length""",
}
_SUBMODULES = """autodecode cache compat datapipes errors extradatasets filters handlers pipeline
    pytorch shardlists tariterators tenbin utils writer"""
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}


def _stages() -> dict[str, Any]:
    from .dataset._fluent import STAGES

    return STAGES


def __getattr__(name: str) -> Any:
    if name in _MODULE_OF:
        value = getattr(importlib.import_module(_MODULE_OF[name], __name__), name)
    elif name in _SUBMODULES.split():
        value = importlib.import_module(f".{name}", __name__)
    elif name == "__all__":
        value = sorted([*_MODULE_OF, *_stages()])
    elif not name.startswith("_") and name in _stages():
        value = _stages()[name]
    else:
        raise AttributeError(f"module 'shardaudio' has no attribute {name!r}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), *_SUBMODULES.split()]
