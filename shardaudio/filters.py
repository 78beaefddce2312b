"""`webdataset.filters`, with our own versions of the names listed here."""

from .batching._audio_batches import AudioBatches
from .compat._forward import forward_to
from .decoding._decoder import xdecode
from .stages._batched import Batched, unbatched
from .stages._decode import Decode
from .stages._join import Join
from .stages._rsample import RandomSample
from .stages._select_duration import SelectDuration
from .stages._shuffle import DetShuffle, Shuffle

audio_batches = AudioBatches
batched = Batched
decode = Decode
detshuffle = DetShuffle
join = Join
rsample = RandomSample
select_duration = SelectDuration
shuffle = Shuffle

__all__ = [
    "audio_batches",
    "batched",
    "decode",
    "detshuffle",
    "join",
    "rsample",
    "select_duration",
    "shuffle",
    "unbatched",
    "xdecode",
]
__getattr__ = forward_to(__name__)
