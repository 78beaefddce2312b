"""Speech recognition: speed, noise, reverberation, filter banks and SpecAugment."""

import tempfile

import demo_data
import numpy as np
import torch
from torch.fft import irfft, rfft
from torch.nn.functional import normalize, pad

import shardaudio as sa

RATE, TAPS, BLOCK = 16000, 8192, 32768


def random_noise(noises, frames, rng):
    number = rng.integers(len(noises))
    start = rng.integers(max(noises.info(number).num_frames - frames, 0) + 1)
    audio, _ = sa.load(noises.open(number), start, frames, sample_rate=RATE, mono=True)
    return np.resize(audio.numpy(), frames)  # It repeats a short one.


def random_room(rooms, rng):
    response = sa.load(rooms.open(rng.integers(len(rooms))), sample_rate=RATE)[0][0]
    response = response[response.abs().argmax() :]  # It then delays nothing.
    return normalize(pad(response, (0, TAPS - len(response))), dim=0)


def add_sounds(batch, noises, rooms):
    rng, (rows, frames) = np.random.default_rng(batch["__seed__"]), batch["audio"].shape
    half = range((rows + 1) // 2)
    batch["noise"] = torch.from_numpy(np.stack([random_noise(noises, frames, rng) for _ in half]))
    batch["rooms"] = torch.stack([random_room(rooms, rng) for _ in half])
    return batch


def make_batches(speech, noises, rooms):
    clips = sa.WebDataset(speech, shardshuffle=100).shuffle(2000).speed([0.9, 1.0, 1.1])
    batches = clips.audio_batches(max_seconds=100, sample_rate=RATE, mono=True)
    return batches.map(lambda batch: add_sounds(batch, noises, rooms))


def reverberate(audio, rooms):
    blocks = pad(audio, (TAPS, BLOCK - TAPS)).unfold(1, BLOCK, BLOCK - TAPS)
    wet = irfft(rfft(blocks).mul_(rfft(rooms, BLOCK)[:, None]))
    return wet[..., TAPS:].flatten(1)[:, : audio.shape[1]]


def add_noise(audio, lengths, rows, noise, decibels):
    gains = (audio.norm(dim=1) / lengths.sqrt())[rows] / 10 ** (decibels / 20)
    audio.index_add_(0, rows, normalize(noise).mul_(gains[:, None] * audio.shape[1] ** 0.5))


def filter_banks(audio):
    mels = torch.log1p(torch.linspace(0, RATE / 2, 201).to(audio) / 700)
    triangles = 1 - (81 * mels[:, None] / mels[-1] - torch.arange(1, 81).to(audio)).abs()
    window, triangles, banks = torch.hann_window(400).to(audio), triangles.clamp(0), []
    for rows in audio.split(1 if audio.is_cpu else len(audio)):  # One row fits a CPU's cache.
        squares = torch.view_as_real(rfft(rows.unfold(1, 400, 160) * window)).square_()
        banks.append((squares[..., 0] + squares[..., 1]) @ triangles)
    return torch.cat(banks).clamp_(1e-10).log_()


def masks(size, limits, widest, draw):
    widths = draw(2, len(limits), 1) * widest
    places = torch.arange(size).to(widths) - draw(2, len(limits), 1) * (limits[:, None] - widths)
    return ((places >= 0) & (places < widths)).any(0).nonzero(as_tuple=True)


def spec_augment(banks, frames, draw):
    mean = banks.mean()
    banks[masks(banks.shape[1], frames, 0.05 * frames[:, None], draw)] = mean
    banks.mT[masks(80, torch.full_like(frames, 80), 27, draw)] = mean
    return banks


def features(batch, device="cpu"):
    audio = batch["audio"].to(device, copy=True)
    lengths, noise, rooms = (batch[name].to(device) for name in ("lengths", "noise", "rooms"))
    generator = torch.Generator().manual_seed(batch["__seed__"])

    def draw(*shape):
        return torch.rand(shape, generator=generator).to(device)

    wet, noisy = draw(2, len(audio)).argsort()[:, : len(noise)]
    audio[wet] = reverberate(audio[wet], rooms)
    add_noise(audio, lengths, noisy, noise, 10 + 10 * draw(len(noise)))
    frames = (lengths - 400) // 160 + 1
    return spec_augment(filter_banks(audio), frames, draw), frames


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        noises, rooms = sa.Shards(demo_data.noises(folder)), sa.Shards(demo_data.rooms(folder))
        for batch in sa.WebLoader(make_batches(demo_data.SPEECH, noises, rooms), steps=2):
            banks, frames = features(batch)
            print(f"{list(banks.shape)}, at speeds {batch['__speed__'][:4]}")
