"""Small corpora for the recipes, made from the synthetic speech in shards/ and from noise."""

from pathlib import Path

import torch

import shardaudio as sa

RATE = 16000
SPEECH = str(Path(__file__).resolve().parents[2] / "shards/train-{000..002}.tar")


def clips():
    return [sample["flac"][0] for sample in sa.WebDataset(SPEECH).decode("audio")]


def write(path, samples):
    with sa.TarWriter(path) as writer:
        for number, members in enumerate(samples):
            audio = {name: (clip, RATE) for name, clip in members.items()}
            writer.write({"__key__": f"{path.stem}-{number}", **audio})
    return str(path)


def hiss(seconds, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(1, int(seconds * RATE), generator=generator) / 10


def noises(folder):
    return write(Path(folder, "noise.tar"), ({"flac": hiss(n + 1, n)} for n in range(8)))


def rooms(folder):
    """Impulse responses: a direct sound, and noise that dies away."""
    responses = [hiss(0.5, n) * torch.logspace(0, -3 - n, RATE // 2) for n in range(8)]
    for response in responses:
        response[0, 40] = 0.9
    return write(Path(folder, "rooms.tar"), ({"wav": response} for response in responses))


def speakers(folder):
    """Made-up labels, which give one speaker most of the clips."""
    rows = [f"utt-{n:04},{'ann' if n > 3 else 'bob' if n else 'cy'}\n" for n in range(24)]
    (path := Path(folder, "speakers.csv")).write_text("".join(["id,speaker\n", *rows]))
    return str(path)


def mixtures(folder):
    speech, samples = clips(), []
    for pair in zip(speech[::2], speech[1::2], strict=True):
        frames = min(clip.shape[1] for clip in pair)
        first, second = (clip[:, :frames] / 2 for clip in pair)
        samples.append({"mix.wav": first + second, "s1.wav": first, "s2.wav": second})
    return write(Path(folder, "mixtures.tar"), samples)


def recordings(folder):
    """Two of about 40 s, one mono and one stereo."""
    speech = clips()
    mono, other = torch.cat(speech[:12], dim=1), torch.cat(speech[12:], dim=1)
    samples = [{"flac": mono}, {"flac": torch.cat([other, other / 2])}]
    return write(Path(folder, "recording.tar"), samples)
