"""A FLAC writer that picks every choice the format allows at random, as no real encoder does."""

import functools
import struct

import numpy as np

FIXED = [[], [1], [2, -1], [3, -3, 1], [4, -6, 4, -1]]
KINDS = ("verbatim", "fixed", "lpc", "lpc")
DEPTH_CODES = {8: 1, 12: 2, 16: 4, 20: 5, 24: 6, 32: 7}
SIZE_CODES = {192: 1, 576: 2, 1152: 3, 256: 8, 512: 9, 1024: 10, 4096: 12}


@functools.cache
def remainders(polynomial, width):
    """Of each byte, by long division."""
    values = [byte << width - 8 for byte in range(256)]
    for _ in range(8):
        values = [v << 1 ^ (polynomial | 1 << width if v >> width - 1 else 0) for v in values]
    return values


def crc(data, polynomial, width):
    value, table, mask = 0, remainders(polynomial, width), (1 << width) - 1
    for byte in data:
        value = (value << 8 & mask) ^ table[value >> width - 8 ^ byte]
    return value


def bits(value, width):
    return format(value & (1 << width) - 1, f"0{width}b") if width else ""


def pack(text):
    text += "0" * (-len(text) % 8)
    return int(text, 2).to_bytes(len(text) // 8, "big")


def coded_number(number):
    if number < 128:
        return bits(number, 8)
    count = next(n for n in range(2, 8) if number < 1 << 5 * n + 1)
    tail = ["10" + bits(number >> 6 * i, 6) for i in reversed(range(count - 1))]
    return "1" * count + "0" + bits(number >> 6 * (count - 1), 7 - count) + "".join(tail)


def rice_codes(values, k):
    folded = [2 * v if v >= 0 else -2 * v - 1 for v in values]
    return "".join("0" * (v >> k) + "1" + bits(v, k) for v in folded)


def prediction_errors(samples, coefficients, shift):
    return [
        samples[i] - (sum(c * samples[i - 1 - j] for j, c in enumerate(coefficients)) >> shift)
        for i in range(len(coefficients), len(samples))
    ]


def residual(rng, values, order):
    size = len(values) + order
    orders = [n for n in range(8) if size % (1 << n) == 0 and size >> n > order]
    partition_order = rng.choice(orders)
    is_wide = rng.random() < 0.3 or max(map(abs, values)) >= 1 << 16
    width = 4 + is_wide
    text = bits(is_wide, 2) + bits(partition_order, 4)
    step = size >> partition_order
    for end in range(step, size + 1, step):
        part = values[max(end - step - order, 0) : end - order]
        needed = max(map(abs, part)).bit_length() + any(part)
        if rng.random() < 0.1 and needed < 32:
            text += "1" * width + bits(needed, 5) + "".join(bits(v, needed) for v in part)
            continue
        k = min(max(needed - rng.choice([0, 1, 2, 2, 3, 7]), 0), (1 << width) - 2)
        text += bits(k, width) + rice_codes(part, k)
    return text


def subframe(rng, samples, depth, kinds):
    wasted = 0
    while any(samples) and not any(v & 1 for v in samples) and wasted < depth - 1:
        samples, wasted = [v >> 1 for v in samples], wasted + 1
    depth -= wasted
    flag = "1" + "0" * (wasted - 1) + "1" if wasted else "0"
    if len(set(samples)) == 1:
        return bits(0, 7) + flag + bits(samples[0], depth)

    kind = rng.choice(kinds)
    if kind == "fixed":
        coefficients, shift, extra = rng.choice(FIXED), 0, ""
        code = 8 + len(coefficients)
    else:
        precision, order = rng.randint(1, 15), rng.randint(1, rng.choice([4, 8, 12, 16, 32]))
        top = 1 << precision - 1
        coefficients = [rng.randrange(-top, top) for _ in range(order)]
        shift, code = rng.randint(max(precision - 3, 0), 15), 31 + order
        extra = bits(precision - 1, 4) + bits(shift, 5)
        extra += "".join(bits(c, precision) for c in coefficients)
    order = len(coefficients)
    values = prediction_errors(samples, coefficients, shift)
    if kind == "verbatim" or not values or max(map(abs, values)) >= 1 << 31:
        return bits(1, 7) + flag + "".join(bits(v, depth) for v in samples)
    warm_up = "".join(bits(v, depth) for v in samples[:order])
    return bits(code, 7) + flag + warm_up + extra + residual(rng, values, order)


def lpc_subframe(samples, depth, coefficients, shift, k):
    """With 15-bit coefficients, and one partition whose Rice parameter is `k`."""
    order = len(coefficients)
    text = bits(31 + order, 7) + "0" + "".join(bits(v, depth) for v in samples[:order])
    text += bits(14, 4) + bits(shift, 5) + "".join(bits(c, 15) for c in coefficients)
    values = prediction_errors(samples, coefficients, shift)
    return text + bits(1, 2) + bits(0, 4) + bits(k, 5) + rice_codes(values, k)


def frame(rng, block, depth, number, *, variable=False, kinds=KINDS, body=None):
    """`block` is [channels, size]. The sample rate is 16 kHz, in any of its five codings."""
    channels, size = [row.tolist() for row in block], block.shape[1]
    layout, depths = len(channels) - 1, [depth] * len(channels)
    if len(channels) == 2 and (mode := rng.randrange(4)):
        left, right = channels
        side = [a - b for a, b in zip(left, right, strict=True)]
        mid = [a + b >> 1 for a, b in zip(left, right, strict=True)]
        layout, channels = 7 + mode, [(left, side), (side, right), (mid, side)][mode - 1]
        depths[0 if mode == 2 else 1] += 1
    size_code = SIZE_CODES.get(size, 6 if size <= 256 else 7)
    rate_code, rate = rng.choice(
        [(0, ""), (5, ""), (12, bits(16, 8)), (13, bits(16000, 16)), (14, bits(1600, 16))]
    )
    header = pack(
        bits(0x7FFC, 15)
        + bits(variable, 1)
        + bits(size_code, 4)
        + bits(rate_code, 4)
        + bits(layout, 4)
        + bits(DEPTH_CODES.get(depth, 0), 3)
        + "0"
        + coded_number(number)
        + bits(size - 1, {6: 8, 7: 16}.get(size_code, 0))
        + rate
    )
    pairs = zip(channels, depths, strict=True)
    body = body or "".join(subframe(rng, *pair, kinds) for pair in pairs)
    data = header + bytes([crc(header, 0x07, 8)]) + pack(body)
    return data + crc(data, 0x8005, 16).to_bytes(2, "big")


def stream_header(channels, depth, total, block_sizes):
    fields = 16000 << 44 | channels - 1 << 41 | depth - 1 << 36 | total
    return b"fLaC\x80\x00\x00\x22" + struct.pack(">HH6xQ16x", *block_sizes, fields)


def random_block(rng, channels, size, depth):
    generator = np.random.default_rng(rng.getrandbits(32))
    top = 1 << depth - 1
    kind = rng.choice(["constant", "extremes", "wasted", "noise", "noise", "noise", "noise"])
    if kind == "constant":
        return np.repeat(generator.integers(-top, top, (channels, 1)), size, 1)
    if kind == "extremes":
        return generator.choice([-top, top - 1], (channels, size))
    level = 1 << rng.randrange(depth)
    block = generator.integers(-level, level, (channels, size))
    return block & -(1 << rng.randrange(depth)) if kind == "wasted" else block


def random_stream(rng, channels, depth, frames, block_size=None, first_number=0):
    """Returns the header, the frames and the samples. Block sizes vary unless one is given."""
    sizes = [block_size or rng.choice([16, 17, 64, 192, 200, 256, 300]) for _ in range(frames)]
    if frames > 1:
        sizes[-1] = rng.randint(1, sizes[-1])
    blocks = [random_block(rng, channels, size, depth) for size in sizes]
    numbers = range(frames) if block_size else np.cumsum([0, *sizes[:-1]]).tolist()
    encoded = [
        frame(rng, block, depth, first_number + number, variable=not block_size)
        for block, number in zip(blocks, numbers, strict=True)
    ]
    limits = (block_size, block_size) if block_size else (16, 300)
    return stream_header(channels, depth, sum(sizes), limits), encoded, np.hstack(blocks)


def with_total(data, total):
    fields = int.from_bytes(data[18:26], "big") >> 36 << 36 | total
    return data[:18] + fields.to_bytes(8, "big") + data[26:]
