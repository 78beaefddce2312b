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
    return audio[0].repeat(-(-frames // audio.shape[1]))[:frames]


def random_room(rooms, rng):
    response = sa.load(rooms.open(rng.integers(len(rooms))), sample_rate=RATE)[0][0]
    response = response[response.abs().argmax() :]  # It then delays nothing.
    return normalize(pad(response, (0, TAPS - len(response))), dim=0)


def add_sounds(batch, noises, rooms):
    rng, (rows, frames) = np.random.default_rng(batch["__seed__"]), batch["audio"].shape
    half = range((rows + 1) // 2)
    batch["noise"] = torch.stack([random_noise(noises, frames, rng) for _ in half])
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


def add_noise(audio, lengths, noise, decibels):
    level = audio.norm(dim=1) / noise.norm(dim=1).clamp(1e-9) * (audio.shape[1] / lengths).sqrt()
    return audio.addcmul(noise, (level * 10 ** (-decibels / 20))[:, None])


def filter_banks(audio):
    mels = torch.log1p(torch.linspace(0, RATE / 2, 201).to(audio) / 700)
    triangles = 1 - (81 * mels[:, None] / mels[-1] - torch.arange(1, 81).to(audio)).abs()
    spectrum = rfft(audio.unfold(1, 400, 160) * torch.hann_window(400).to(audio))
    power = spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag)
    return (power @ triangles.clamp(0)).clamp_(1e-10).log_()


def unmasked(size, limits, widest, draw):
    widths = draw(2, len(limits), 1) * widest
    places = torch.arange(size).to(widths) - draw(2, len(limits), 1) * (limits[:, None] - widths)
    return ((places < 0) | (places >= widths)).all(0)


def spec_augment(banks, frames, draw):
    in_time = unmasked(banks.shape[1], frames, 0.05 * frames[:, None], draw)
    in_pitch = unmasked(80, torch.full_like(frames, 80), 27, draw)
    return banks.where(in_time[:, :, None] & in_pitch[:, None], banks.mean((1, 2), keepdim=True))


def features(batch, device="cpu"):
    audio, lengths, noise, rooms = (
        batch[name].to(device) for name in ("audio", "lengths", "noise", "rooms")
    )
    generator = torch.Generator().manual_seed(batch["__seed__"])

    def draw(*shape):
        return torch.rand(shape, generator=generator).to(device)

    wet, noisy = draw(2, len(audio)).argsort()[:, : len(noise)]
    audio = audio.index_copy(0, wet, reverberate(audio[wet], rooms))
    audio[noisy] = add_noise(audio[noisy], lengths[noisy], noise, 10 + 10 * draw(len(noise)))
    frames = (lengths - 400) // 160 + 1
    return spec_augment(filter_banks(audio), frames, draw), frames


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        noises, rooms = sa.Shards(demo_data.noises(folder)), sa.Shards(demo_data.rooms(folder))
        for batch in sa.WebLoader(make_batches(demo_data.SPEECH, noises, rooms), steps=2):
            banks, frames = features(batch)
            print(f"{list(banks.shape)}, at speeds {batch['__speed__'][:4]}")
