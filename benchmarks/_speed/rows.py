"""What is measured: each row's work, contenders and targets."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import webdataset

import shardaudio as sa
from shardaudio.audio._backend import available_backends, backend

from . import checks, decoders, parquet, pipelines, recipes
from .corpora import RATE, SHARDS, SHUFFLE_BUFFER, Corpora, Corpus, Form
from .floors import floor
from .measure import Contender, Work
from .pipelines import BATCH_SIZE, CROP_SECONDS

OURS, FLOOR, FASTEST = "shardaudio", "floor", "the fastest peer"
WITH_SOUNDFILE, WITH_MINIAUDIO = "webdataset with soundfile", "webdataset with miniaudio"
TWO_THREADS, TWO_PROCESSES = f"{OURS}, `threads=2`", f"{OURS}, two processes"
FROM_TAR, WITH_DATASETS = f"{OURS}, from tar", "`datasets` with miniaudio"
_CONVERTED_REPEATS = 4  # so that a pass is more than the two batches whose memory is new
LONG_PASS = 8  # repeats of the corpus, so that starting workers is a small part


@dataclass
class Row:
    title: str
    audio_seconds: float
    contenders: list[Contender]
    targets: dict[str, float] = field(default_factory=dict)
    """The least ratio to each peer, in audio per CPU second."""
    most_rounds: int = 1000
    memory_targets: dict[str, float] = field(default_factory=dict)
    """The least ratio of each peer's peak memory to ours."""


def _on_each_path(work: Work, check: checks.Check) -> list[Contender]:
    """On the back end in use, and on the kernel's slower instruction sets."""
    names = available_backends()
    slower = names[names.index(backend()) + 1 : -1]
    others = [Contender(f"{OURS}, {name}", work, check, name) for name in slower]
    return [Contender(OURS, work, check), *others]


def _floor(paths: list[str], sizes: list[int]) -> Contender:
    return Contender(FLOOR, lambda: floor(paths, sizes), None)


def _batch_floor(corpus: Corpus, seconds: list[float], repeats: int) -> Contender:
    lengths = [round(seconds[key] * RATE) for n in range(SHARDS) for key in corpus.keys_of(n)]
    lengths *= repeats
    batches = [lengths[start : start + BATCH_SIZE] for start in range(0, len(lengths), BATCH_SIZE)]
    return _floor(corpus.shards * repeats, [len(batch) * max(batch) for batch in batches])


def _load(title: str, corpus: Corpus, from_paths: bool, targets: dict[str, float]) -> Row:
    sources, check = corpus.paths if from_paths else corpus.files, checks.of_clips(corpus)
    contenders = _on_each_path(lambda: map(decoders.with_shardaudio, sources), check)
    for name, decode in decoders.PEERS.items():
        contenders.append(Contender(name, functools.partial(map, decode, sources), check))
    sizes = [header.frames * header.channels for header in corpus.headers]
    contenders.append(_floor(corpus.paths, sizes))
    return Row(f"`sa.load`, {title}", sum(corpus.seconds), contenders, targets)


def load(corpora: Corpora) -> Row:
    return _load("16 kHz mono FLAC files", corpora.flac, True, {"soundfile": 6, "miniaudio": 3.5})


def load_bytes(corpora: Corpora) -> Row:
    return _load("16 kHz mono FLAC bytes", corpora.flac, False, {"soundfile": 6, "miniaudio": 3.5})


def stereo(depth: int, corpora: Corpora) -> Row:
    return _load(f"48 kHz {depth}-bit stereo FLAC", corpora.stereo(depth), True, {FASTEST: 2})


def _peer_pipelines(corpus: Corpus, repeats: int) -> dict[str, torch.utils.data.IterableDataset]:
    urls, extension = corpus.shards * repeats, corpus.extension
    return {
        WITH_SOUNDFILE: pipelines.with_webdataset(urls, extension, decoders.with_soundfile),
        WITH_MINIAUDIO: pipelines.with_webdataset(urls, extension, decoders.with_miniaudio),
        "Lhotse Shar": pipelines.WithShar(corpus, repeats),
        WITH_DATASETS: pipelines.WithDatasets(urls, extension),
    }


def _in_process(title: str, corpus: Corpus, repeats: int, target: float) -> Row:
    check, dataset = checks.of_batches(corpus, repeats), pipelines.ours(corpus.shards * repeats)
    contenders = _on_each_path(dataset.__iter__, check)[: None if corpus.extension == "flac" else 1]
    for name, peer in _peer_pipelines(corpus, repeats).items():
        contenders.append(Contender(name, peer.__iter__, check))
    contenders.append(_batch_floor(corpus, corpus.seconds, repeats))
    return Row(title, sum(corpus.seconds) * repeats, contenders, {WITH_SOUNDFILE: target})


def batches(corpora: Corpora) -> Row:
    return _in_process("FLAC shards to padded batches", corpora.flac, 1, 5)


def wav(corpora: Corpora) -> Row:
    return _in_process("1 s WAV clips with JSON to batches", corpora.wav, 1, 7)


def workers(corpora: Corpora) -> Row:
    corpus, options = corpora.flac, {"batch_size": None, "num_workers": 2}
    check = checks.of_batches(corpus, LONG_PASS)
    loader = sa.WebLoader(pipelines.ours(corpus.shards * LONG_PASS), **options)
    contenders = _on_each_path(loader.__iter__, check)
    for name, peer in _peer_pipelines(corpus, LONG_PASS).items():
        contenders.append(Contender(name, webdataset.WebLoader(peer, **options).__iter__, check))
    contenders.append(_batch_floor(corpus, corpus.seconds, LONG_PASS))
    title, seconds = "FLAC shards to batches, 2 workers", sum(corpus.seconds) * LONG_PASS
    return Row(title, seconds, contenders, {WITH_SOUNDFILE: 3}, most_rounds=3)


def converted(title: str, form: Form, rate: int, target: float, corpora: Corpora) -> Row:
    """Batches at `rate`, from a corpus that is stored in another form."""
    corpus, decode = corpora.wideband(form), decoders.as_mono_at(rate)
    check = checks.of_batches(corpus, _CONVERTED_REPEATS, checks.is_close, decode)
    urls = corpus.shards * _CONVERTED_REPEATS
    contenders = _on_each_path(pipelines.ours(urls, sample_rate=rate).__iter__, check)
    peer = pipelines.with_webdataset(urls, form.extension, decode)
    contenders.append(Contender(WITH_SOUNDFILE, peer.__iter__, check))
    widths = [seconds * rate / RATE for seconds in corpus.seconds]
    contenders.append(_batch_floor(corpus, widths, _CONVERTED_REPEATS))
    seconds = sum(corpus.seconds) * _CONVERTED_REPEATS
    return Row(title, seconds, contenders, {WITH_SOUNDFILE: target}, most_rounds=5)


def from_parquet(title: str, write: parquet.Writer, corpora: Corpora) -> Row:
    corpus = corpora.flac
    urls, check = parquet.shards_of(corpus, write), checks.of_batches(corpus)
    contenders = [
        Contender(OURS, pipelines.ours(urls).__iter__, check),
        Contender(FROM_TAR, pipelines.ours(corpus.shards).__iter__, check),
        Contender(WITH_DATASETS, parquet.WithDatasetsParquet(urls).__iter__, check),
        _batch_floor(corpus, corpus.seconds, 1),
    ]
    return Row(title, sum(corpus.seconds), contenders, {FROM_TAR: 0.77, WITH_DATASETS: 3})


def undecoded(corpora: Corpora) -> Row:
    corpus, check = corpora.wav, checks.of_samples(corpora.wav)
    contenders = [
        Contender(name, library.WebDataset(corpus.shards, shardshuffle=False).__iter__, check)
        for name, library in ((OURS, sa), ("webdataset", webdataset))
    ]
    contenders.append(_floor(corpus.shards, []))
    return Row("Undecoded 1 s clips from a tar", sum(corpus.seconds), contenders, {"webdataset": 4})


def crops(corpora: Corpora) -> Row:
    corpus, repeats = corpora.flac, 2
    urls, check = corpus.shards * repeats, checks.of_batches(corpus, repeats, checks.is_crop)
    contenders = _on_each_path(pipelines.ours(urls, crop_seconds=CROP_SECONDS).__iter__, check)
    for name, decode in (
        (WITH_SOUNDFILE, decoders.with_soundfile),
        (WITH_MINIAUDIO, decoders.with_miniaudio),
    ):
        peer = pipelines.with_webdataset(urls, "flac", pipelines.cropped(decode))
        contenders.append(Contender(name, peer.__iter__, check))
    seconds = [min(each, CROP_SECONDS) for each in corpus.seconds]
    contenders.append(_batch_floor(corpus, seconds, repeats))
    title = "Random 2 s crops of FLAC to batches"
    return Row(title, sum(seconds) * repeats, contenders, {WITH_SOUNDFILE: 15})


def threads(corpora: Corpora) -> Row:
    corpus = corpora.flac
    urls, check = corpus.shards * LONG_PASS, checks.of_batches(corpus, LONG_PASS)
    contenders = [
        Contender(OURS, pipelines.ours(urls).__iter__, check),
        Contender(TWO_THREADS, pipelines.ours(urls, threads=2).__iter__, check),
        Contender(TWO_PROCESSES, pipelines.ours(urls).__iter__, check, processes=2),
    ]
    return Row("FLAC shards to batches, two cores", sum(corpus.seconds) * LONG_PASS, contenders)


def shuffle(corpora: Corpora) -> Row:
    corpus, contenders = corpora.one_buffer, []
    for name, library in ((OURS, sa), ("webdataset", webdataset)):
        samples = library.WebDataset(corpus.shards, shardshuffle=False)
        shuffled = samples.shuffle(SHUFFLE_BUFFER, initial=SHUFFLE_BUFFER)
        contenders.append(Contender(name, shuffled.__iter__, checks.of_samples(corpus)))
    title = "A shuffle buffer of 1,000 FLAC clips"
    return Row(title, sum(corpus.seconds), contenders, memory_targets={"webdataset": 1})


def speed(corpora: Corpora) -> Row:
    corpus, repeats = corpora.flac, 2
    contenders = [*recipes.speed(corpora, repeats), _batch_floor(corpus, corpus.seconds, repeats)]
    title, seconds = "FLAC with speed perturbation, to buckets", sum(corpus.seconds) * repeats
    return Row(title, seconds, contenders, {recipes.LHOTSE: 6}, most_rounds=9)


def recipe(corpora: Corpora) -> Row:
    corpus = corpora.flac
    contenders = [*recipes.whole_recipe(corpora, 1), _batch_floor(corpus, corpus.seconds, 1)]
    title = "The whole speech recipe"
    return Row(title, sum(corpus.seconds), contenders, {recipes.LHOTSE: 3}, most_rounds=3)


def edited(corpora: Corpora) -> Row:
    title = "That buffer after `channels`, `speed`, `windows` and `crops`"
    seconds, least = sum(corpora.one_buffer.seconds), {recipes.UNEDITED: 0.91}
    return Row(title, seconds, recipes.buffers(corpora), memory_targets=least, most_rounds=3)


_MP3_TARGET = 4 if backend() == "avx512" else 2.5
_CONVERTED = {
    "mp3-48": ("48 kHz MP3 at 64 kbit/s to 16 kHz", Form("mp3", 48000, 64), RATE, _MP3_TARGET),
    "mp3-24": ("24 kHz MP3 at 48 kbit/s to 16 kHz", Form("mp3", 24000, 48), RATE, _MP3_TARGET),
    "mp3-24-kept": ("24 kHz MP3 at 48 kbit/s as it is", Form("mp3", 24000, 48), 24000, _MP3_TARGET),
    "mp3-44": ("44.1 kHz stereo MP3 at 128 kbit/s to 16 kHz", Form("mp3", 44100, 128, 2), RATE, 4),
    "flac-48": ("48 kHz FLAC to 16 kHz", Form("flac", 48000), RATE, 8),
    "wav-22": ("22.05 kHz WAV to 16 kHz", Form("wav", 22050), RATE, 4),
    "opus-48": ("48 kHz Opus at 32 kbit/s to 16 kHz", Form("opus", 48000, 32), RATE, 1.5),
    "opus-16": ("16 kHz Opus at 24 kbit/s", Form("opus", RATE, 24), RATE, 1),
    "vorbis-16": ("16 kHz Vorbis", Form("ogg", RATE), RATE, 1),
}
ROWS: dict[str, Callable[[Corpora], Row]] = {
    "load": load,
    "load-bytes": load_bytes,
    "stereo-16": functools.partial(stereo, 16),
    "stereo-24": functools.partial(stereo, 24),
    "batches": batches,
    "workers": workers,
    "wav": wav,
    **{name: functools.partial(converted, *row) for name, row in _CONVERTED.items()},
    "parquet": functools.partial(
        from_parquet, "FLAC in `datasets`' Parquet to batches", parquet.as_datasets
    ),
    "parquet-snappy": functools.partial(
        from_parquet, "FLAC in pyarrow's Parquet (Snappy) to batches", parquet.as_pyarrow
    ),
    "undecoded": undecoded,
    "crops": crops,
    "threads": threads,
    "shuffle": shuffle,
    "edited": edited,
    "speed": speed,
    "recipe": recipe,
}
