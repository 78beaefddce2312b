"""Random MP3 streams, with what encoders seldom write: mixed blocks, intensity stereo, any table.

Every string of bits is a valid run of Huffman codes, so only the side information is composed.
"""

import io

RATES = [44100, 48000, 32000, 22050, 24000, 16000, 11025, 12000, 8000]
MODES = {"mono": 0xC0, "stereo": 0x00, "dual": 0x80, "ms": 0x60, "intensity": 0x50, "both": 0x70}
TABLES = [table for table in range(32) if table not in (4, 14)]
NORMAL, START, SHORT, STOP = range(4)


def pack(fields):
    """(value, width) pairs that fill whole bytes."""
    bits = "".join(f"{value:0{width:d}b}" for value, width in fields if width)
    return int(bits, 2).to_bytes(len(bits) // 8, "big")


def granule(rng, is_mpeg1, bits, block, is_mixed, compress):
    fields = [(bits, 12), (rng.randint(0, max(bits - 230, 0) // 40), 9)]
    tables = [rng.choice(TABLES if rng.random() < 0.1 else TABLES[:16]) for _ in range(3)]
    gain = rng.randint(150, 165) - (45 if max(tables) > 17 else 0)
    fields += [(gain, 8), (compress, 4 if is_mpeg1 else 9), (block != NORMAL, 1)]
    if block == NORMAL:
        fields += [*((table, 5) for table in tables), (rng.randrange(14), 4), (rng.randrange(8), 3)]
    else:
        fields += [(block, 2), (is_mixed, 1), (tables[0], 5), (tables[1], 5)]
        fields += [(rng.randrange(3), 3) for _ in range(3)]
    return [*fields, (rng.randrange(2), is_mpeg1), (rng.randrange(4), 2)]


def random_frames(rng, rate, mode, count, is_mixed=False, positions=None):
    """`positions` are the values of scalefac_compress for the channel that holds intensity."""
    version, rate_code = divmod(RATES.index(rate), 3)
    is_mpeg1, channels = version == 0, 1 if mode == "mono" else 2
    granules, has_intensity = 1 + is_mpeg1, MODES[mode] & 0x10
    kilobits, bit_rate_code = [(256, 13), (128, 12), (64, 8)][version]
    heads, main_data, spare, block = [], bytearray(), 0, NORMAL
    for _ in range(count):
        has_crc, padding = rng.random() < 0.2, rng.randrange(2)
        head = bytes([0xFF, [0xFB, 0xF3, 0xE3][version] - has_crc])
        head += bytes([bit_rate_code << 4 | rate_code << 2 | padding << 1, MODES[mode]])
        head += rng.randbytes(2 * has_crc)
        size = 72000 * granules * kilobits // rate + padding
        room = size - len(head) - [[9, 17], [17, 32]][is_mpeg1][channels - 1]
        begin = rng.randint(0, min(spare, 511 if is_mpeg1 else 255))
        share = min((begin + room) * 8 // (granules * channels), 2000)
        fields, blocks, used = [], [], 0
        start = len(main_data) - begin
        main_data += rng.randbytes(room)
        for _ in range(granules):
            follows = (NORMAL, NORMAL, START) if block in (NORMAL, STOP) else (SHORT, STOP)
            blocks.append(block := rng.choice(follows))
            for channel in range(channels):
                is_positions = has_intensity and channel
                used += (bits := rng.randint(230, 600 if is_positions else share))
                # Ones are quadruples of zeros. Decoders differ on a last one that does not fit.
                main_data[start + used // 8 - 6 : start + used // 8] = b"\xff" * 6
                main_data[start + (used - 1) // 8] = 0xFF
                choices = (is_positions and positions) or range(16 if is_mpeg1 else 512)
                fields += granule(rng, is_mpeg1, bits, block, is_mixed, rng.choice(choices))
        reuse = [(0 if SHORT in blocks else rng.randrange(16), 4 * is_mpeg1)] * channels
        private = (5, 3)[channels - 1] if is_mpeg1 else channels
        side_info = pack([(begin, 8 + is_mpeg1), (0, private), *reuse, *fields])
        heads.append((head + side_info, room))
        spare = begin + room - (used + 7) // 8
    main_data = io.BytesIO(main_data)
    return [head + main_data.read(room) for head, room in heads]
