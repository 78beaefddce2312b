"""A state can be saved at any moment, and a job ends cleanly."""

import itertools
import subprocess
import sys
import threading

import pytest
import torch.distributed.checkpoint as dcp
from support.resume import resumed
from support.shards import batch_keys

import shardaudio as sa


def make(urls, **options):
    clips = sa.WebDataset(urls, shardshuffle=100).shuffle(8)
    return sa.WebLoader(clips.audio_batches(2, mono=True), **options)


def run(code, *arguments):
    command = [sys.executable, "-c", f"import sys, shardaudio as sa\n{code}", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("options", [{}, {"steps": 7}, {"steps": 7, "num_workers": 1}])
def test_states_from_a_second_thread_never_go_back(options, corpus):
    loader, places, is_done = make(corpus[0], **options), [], threading.Event()

    def save():
        while not is_done.is_set():
            state = loader.state_dict()
            places.append((state["epoch"], state["step"]))

    thread, interval = threading.Thread(target=save), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        while len(set(places)) < 20:  # However seldom the other thread gets its turn.
            list(loader)
            assert thread.is_alive()
    finally:
        is_done.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert places == sorted(places)


ON_SIGNALS = """
import signal
clips = sa.WebDataset(sys.argv[1:], shardshuffle=100).shuffle(8)
loader, places = sa.WebLoader(clips.audio_batches(2, mono=True), num_workers=1), []

def save(*_):
    state = loader.state_dict()
    places.append((state["epoch"], state["step"]))
    signal.setitimer(signal.ITIMER_REAL, 1e-4)

signal.signal(signal.SIGALRM, save)
save()
while len(set(places)) < 10:
    list(loader)
signal.signal(signal.SIGALRM, signal.SIG_IGN)
print(places == sorted(places))
"""


def test_a_signal_handler_can_save(corpus):
    result = run(ON_SIGNALS, *corpus[0])
    assert result.stdout == "True\n", result.stderr


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("ending", ["list(loader)", "batches = iter(loader); next(batches)"])
def test_a_job_with_steps_prints_nothing_at_exit(ending, workers, corpus):
    loader = (
        "sys.kept = sys.modules['__main__']\n"  # As dill does, so the loader outlives modules.
        "clips = sa.WebDataset(sys.argv[1:], shardshuffle=9).shuffle(8).map(lambda x: x)\n"
        "batches = sa.mix([clips, clips.decode('audio')], [1, 1]).audio_batches(2, threads=2)\n"
        f"loader = sa.WebLoader(batches, steps=5, num_workers={workers})"
    )
    result = run(f"{loader}\n{ending}", *corpus[0])
    assert (result.returncode, result.stderr) == (0, "")


NO_ROOM = """
import resource, signal

def fill(worker):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

batches = sa.WebDataset(sys.argv[1:]).audio_batches(8).map(lambda it: it["audio"] * 2)
try:
    list(sa.WebLoader(batches, num_workers=1, worker_init_fn=fill))
except sa.StorageError as error:
    print(error)
"""


def test_full_shared_memory_is_an_error_that_names_it(corpus):
    assert "/dev/shm" in run(NO_ROOM, *corpus[0]).stdout


def test_a_nested_loader_that_cannot_resume_exactly_refuses(corpus):
    def nested():
        return sa.WebLoader(make(corpus[0], steps=3), batch_size=None)

    loader = nested()
    list(loader)
    next(iter(loader))
    with pytest.raises(sa.StateError, match="steps="):
        nested().load_state_dict(loader.state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_needs_no_option_on_one_rank(corpus, tmp_path):
    loader, later = make(corpus[0]), make(corpus[0])
    batches = iter(loader)
    list(itertools.islice(batches, 3))
    dcp.save({"data": loader}, checkpoint_id=tmp_path)
    dcp.load({"data": later}, checkpoint_id=tmp_path)
    rest = batch_keys(batches)
    assert batch_keys(later) == rest
    assert len(rest) == 34


def test_a_state_has_the_same_keys_at_every_step(corpus):
    loader = make(corpus[0], gather_state=True)
    states = [loader.state_dict(), *(loader.state_dict() for _ in loader)]
    assert len({tuple((k, type(v)) for k, v in state.items()) for state in states}) == 1
    assert len(list(resumed(make(corpus[0]), states[5]))) == 15


def test_a_state_is_right_at_every_line_of_the_first_batch(corpus):
    """What a signal handler would save, wherever it interrupts the loader."""
    loader, states = make(corpus[0], steps=5), {}
    loader.state_dict()

    def save(frame, event, _):
        if not frame.f_code.co_filename.endswith("_web_loader.py"):
            return None
        state = loader.state_dict()
        states[state["checksum"]] = state
        return save

    batches = iter(loader)
    sys.settrace(save)
    try:
        first = next(batches)
    finally:
        sys.settrace(None)
    epoch = batch_keys([first, *batches])
    assert {state["step"] for state in states.values()} == {0, 1}
    for state in states.values():
        assert batch_keys(resumed(make(corpus[0], steps=5), state)) == epoch[2 * state["step"] :]


@pytest.mark.filterwarnings("ignore:What the stage")
@pytest.mark.parametrize("wraps", [(sa.stateless, lambda it: it), (lambda it: it, sa.stateless)])
def test_a_state_is_refused_once_a_stage_is_declared_otherwise(wraps, corpus):
    def copies(samples):
        yield from samples

    before, after = (
        sa.WebLoader(sa.WebDataset(corpus[0]).compose(wrap(copies)), batch_size=None)
        for wrap in wraps
    )
    next(iter(before))
    with pytest.raises(sa.StateError, match="stateless"):
        list(resumed(after, before.state_dict()))


@pytest.mark.parametrize("kind", [list, sa.FluidWrapper])
def test_a_batch_that_cannot_be_pickled_is_an_error(kind):
    loader = sa.WebLoader(kind([1, 2]), num_workers=1, collate_fn=lambda _: threading.Lock())
    with pytest.raises(sa.StorageError, match="cannot send a batch"):
        list(loader)


LEFT_OPEN = """
import fsspec
sys.kept = sys.modules["__main__"]
fsspec.filesystem("memory").put(sys.argv[1], "/a.tar")
sources = [
    sa.WebDataset(sys.argv[1]).decode("audio"),
    sa.WebDataset("memory://a.tar").audio_batches(2, mono=True, threads=2),
    sa.datapipes.FileOpener(sys.argv[1:], "b").load_from_tar().webdataset(),
]
iterators = list(map(iter, sources))
print(len(list(map(next, iterators))))
"""


def test_iterators_that_are_left_open_print_nothing_at_exit(corpus):
    result = run(LEFT_OPEN, corpus[0][0])
    assert (result.stdout, result.stderr) == ("3\n", "")
