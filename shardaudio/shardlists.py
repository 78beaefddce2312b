"""`webdataset.shardlists`, with our own versions of the names listed here."""

from .compat._forward import forward_to
from .stages._shard_lists import ResampledShards, SimpleShardList, shardspec
from .storage._urls import expand_urls

ResampledShardList = ResampledShards

__all__ = ["ResampledShardList", "ResampledShards", "SimpleShardList", "expand_urls", "shardspec"]
__getattr__ = forward_to(__name__)
