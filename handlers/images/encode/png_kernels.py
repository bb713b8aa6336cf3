"""Triton's kernels that filter and deflate a band of rows. gpu_png.py launches them.

A *block* holds the rows that the CPU's writer would deflate as one piece, and gets a Huffman code
of its own. A *tile* is 4,096 of a block's filtered bytes, as 1,024 words. The only matches are runs
of equal words. `total` and `step` count the filtered bytes of the band and of a whole block.

A tile's 512 counts are those of deflate's symbols, up to 285, and then these:
509, 510  its shares of the two Adler sums
511       the bytes that send nothing, and later the bit of its block at which it starts
"""

# mypy: allow-untyped-decorators
import triton
import triton.language as tl


@triton.jit
def _tile(total: tl.tensor, step: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's block, its first byte in that block, and the block's length."""
    tiles = tl.cdiv(step, 4096)
    block = tl.program_id(0) // tiles
    return block, tl.program_id(0) % tiles * 4096, tl.minimum(step, total - block * step)


@triton.jit
def _exponent(number: tl.tensor) -> tl.tensor:
    return (number.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255) - 127


@triton.jit
def _symbols(words: tl.tensor, left: tl.tensor) -> tuple[tl.tensor, ...]:
    """Four for each word of a tile that has `left` bytes, and the extra bits of each run."""
    column = tl.arange(0, 64)[None, :]  # a run ends with its row, so it has at most 256 bytes
    index = tl.arange(0, 16)[:, None] * 64 + column
    word = tl.load(words + index)
    same = word == tl.load(words + index - 1, mask=index > 0, other=0)
    same = same & (index > 0) & (4 * index + 4 <= left)
    marks = tl.sum(same.to(tl.int64) << column, 1)[:, None]
    ends = (marks ^ -1) >> column
    ahead = tl.where(ends == 0, 64 - column, _exponent(ends & -ends))
    follows = same & ((marks << 1 >> column & 1) == 1)
    leads = same & (follows == 0) & (ahead > 1)
    length = tl.maximum(4 * ahead - 3, 4)
    spare = _exponent(length) - 2
    run = tl.where(leads, 261 + 4 * spare + (length >> spare & 3), 511)
    extra = tl.where(leads, length & (1 << spare) - 1 | 1 << spare, 0)  # and the distance's bit
    byte = tl.arange(0, 4)[None, None, :]
    literal = tl.where(4 * index[:, :, None] + byte < left, word[:, :, None] >> 8 * byte & 255, 511)
    matched = tl.where(byte == 0, run[:, :, None], 511)
    return tl.where((leads | follows)[:, :, None], matched, literal), extra


@triton.jit
def _extra_bits(symbol: tl.tensor) -> tl.tensor:
    return tl.where((symbol > 260) & (symbol < 286), (symbol - 257) >> 2, 0)


@triton.jit
def _reversed(bits: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Deflate sends a code from its highest bit."""
    bits = (bits & 0x5555) << 1 | bits >> 1 & 0x5555
    bits = (bits & 0x3333) << 2 | bits >> 2 & 0x3333
    bits = (bits & 0x0F0F) << 4 | bits >> 4 & 0x0F0F
    return ((bits & 0xFF) << 8 | bits >> 8) >> 16 - count


@triton.jit
def _send(stream: tl.tensor, bit: tl.tensor, bits: tl.tensor) -> None:
    """Neighbours share words of the stream, which starts as zeros."""
    wide, shift = bits.to(tl.int64), (bit & 63).to(tl.int64)
    low, high = wide << shift, wide >> 1 >> 63 - shift
    tl.atomic_or(stream + (bit >> 6), low, mask=low != 0, sem="relaxed")
    tl.atomic_or(stream + (bit >> 6) + 1, high, mask=high != 0, sem="relaxed")


@triton.jit
def _start_of(facts: tl.tensor, block: tl.tensor) -> tl.tensor:
    """In bytes of the stream, whose first 128 words are what `probe` finds."""
    earlier = tl.arange(0, 128)
    return 1024 + tl.sum(tl.load(facts + 3 * earlier, mask=earlier < block, other=0), 0)


@triton.jit
def filter_tile(
    samples: tl.tensor,
    words: tl.tensor,
    counts: tl.tensor,
    total: tl.tensor,
    step: tl.tensor,
    row: tl.tensor,
    pixel: tl.tensor,
    above: tl.tensor,
) -> None:
    """`row` and `pixel` are in bytes. `above` is 1 if the samples begin a row before the band."""
    block, start, length = _tile(total, step)
    byte = tl.arange(0, 4)[None, :]
    first = start + 4 * tl.arange(0, 1024)[:, None]
    at, x = first + byte, first % (row + 1) + byte - 1  # -1 is the filter's number
    y = (block * step + first) // (row + 1) + above + (x >= row).to(tl.int32)
    x = tl.where(x >= row, x - row - 1, x)
    here = samples + y * row + (x ^ (pixel > 4).to(tl.int32))  # PNG has the high byte first
    inside = (at < length) & (x >= 0)
    left = tl.load(here - pixel, mask=inside & (x >= pixel), other=0).to(tl.int32)
    up = tl.load(here - row, mask=inside & (y > 0), other=0).to(tl.int32)
    corner = tl.load(here - row - pixel, mask=inside & (x >= pixel) & (y > 0), other=0).to(tl.int32)
    across, down, both = tl.abs(up - corner), tl.abs(left - corner), tl.abs(left + up - 2 * corner)
    guess = tl.where(across <= tl.minimum(down, both), left, tl.where(down <= both, up, corner))
    value = tl.load(here, mask=inside, other=0).to(tl.int32) - guess & 255
    value = tl.where((at < length) & (x < 0), 4, value)
    own = words + 1024 * tl.program_id(0)
    tl.store(own + tl.arange(0, 1024), tl.sum(value << 8 * byte, 1))
    plain = tl.sum(tl.sum(value, 1), 0) % 65521
    weighted = tl.sum(tl.sum(value * (length - at), 1) % 65521, 0) % 65521
    tl.debug_barrier()  # each word is compared with one that another thread has stored
    symbols, _ = _symbols(own, length - start)
    symbol, tally = tl.arange(0, 512), tl.histogram(tl.reshape(symbols, (4096,)), 512)
    tally = tl.where(symbol == 509, plain, tl.where(symbol == 510, weighted, tally))
    tl.store(counts + 512 * tl.program_id(0) + symbol, tally)


@triton.jit
def _lengths(count: tl.tensor, scale: tl.tensor) -> tuple[tl.tensor, ...]:
    """Of each symbol's code, and the share of all codes that it takes, in 32,768ths."""
    bits = tl.ceil(scale - tl.log2(tl.maximum(count, 1).to(tl.float32))).to(tl.int32)
    bits = tl.where(count > 0, tl.minimum(tl.maximum(bits, 1), 15), 0)
    return bits, tl.where(count > 0, 32768 >> bits, 0)


@triton.jit
def code_block(
    counts: tl.tensor, codes: tl.tensor, facts: tl.tensor, total: tl.tensor, step: tl.tensor
) -> None:
    """Makes a block's code. Its three facts are its deflated size and its two Adler sums."""
    block, symbol, some = tl.program_id(0), tl.arange(0, 512), tl.arange(0, 16)
    own = counts + 512 * block * tl.cdiv(step, 4096)
    tiles = tl.cdiv(tl.minimum(step, total - block * step), 4096)
    sums = tl.zeros((512,), tl.int32)
    for turn in range(tl.cdiv(tiles, 16)):
        tile = 16 * turn + some[:, None]
        sums += tl.sum(tl.load(own + 512 * tile + symbol[None, :], mask=tile < tiles, other=0), 0)
    count = tl.where(symbol == 256, 1, tl.where(symbol < 286, sums, 0))

    # The best lengths are log2(k / count), rounded up, with the least k for which there are codes.
    scale = tl.log2(tl.sum(count, 0).to(tl.float32)) + 1
    for turn in tl.static_range(10):
        _, share = _lengths(count, scale - 0.5**turn)
        scale = tl.where(tl.sum(share, 0) <= 32768, scale - 0.5**turn, scale)
    bits, share = _lengths(count, scale)
    unused = 32768 - tl.sum(share, 0)
    while unused > 0:  # decoders refuse a code that leaves any
        gain = (count.to(tl.int64) << bits + 9) + symbol
        gain = tl.where((bits > 1) & (share <= unused), gain, -1)
        shorter = (gain == tl.max(gain, 0)).to(tl.int32)
        bits, share = bits - shorter, share << shorter
        unused = 32768 - tl.sum(share, 0)

    code, taken = tl.zeros((512,), tl.int32), tl.sum(0 * share, 0)
    for size in tl.static_range(1, 16):
        alike = tl.where(bits == size, share, 0)
        code = tl.where(bits == size, (taken + tl.cumsum(alike, 0) - alike) >> 15 - bits, code)
        taken += tl.sum(alike, 0)
    tl.store(codes + 512 * block + symbol, _reversed(code, bits) | bits << 16)

    cost, end = bits + _extra_bits(symbol), 0 * taken + 1234  # the header's bits
    for turn in range(tl.cdiv(tiles, 16)):
        each = 16 * turn + some
        wanted = (each[:, None] < tiles) & (symbol[None, :] < 286)
        tally = tl.load(own + 512 * each[:, None] + symbol[None, :], mask=wanted, other=0)
        spent = tl.sum(tally * cost[None, :], 1)
        tl.store(own + 512 * each + 511, end + tl.cumsum(spent, 0) - spent, mask=each < tiles)
        end += tl.sum(spent, 0)
    # An empty stored block follows, so that the next piece starts on a byte.
    end += tl.sum(tl.where(symbol == 256, bits, 0), 0)
    found = tl.where(symbol == 508, (end + 3 + 7) // 8 + 4, sums)
    tl.store(facts + 3 * block + symbol - 508, found, mask=(symbol >= 508) & (symbol < 511))


@triton.jit
def pack_tile(
    words: tl.tensor,
    counts: tl.tensor,
    codes: tl.tensor,
    facts: tl.tensor,
    stream: tl.tensor,
    total: tl.tensor,
    step: tl.tensor,
) -> None:
    block, start, length = _tile(total, step)
    own, first = codes + 512 * block, 8 * _start_of(facts, block)
    symbols, extra = _symbols(words + 1024 * tl.program_id(0), length - start)
    entry = tl.load(own + symbols)
    size = (entry >> 16) + _extra_bits(symbols)
    code = entry & 0xFFFF | tl.where(symbols == 511, 0, extra[:, :, None] << (entry >> 16))
    four = tl.sum(code.to(tl.int64) << tl.cumsum(size, 2) - size, 2)
    sizes = tl.reshape(tl.sum(size, 2), (1024,))
    bit = first + tl.load(counts + 512 * tl.program_id(0) + 511)
    _send(stream, bit + tl.cumsum(sizes, 0) - sizes, tl.reshape(four, (1024,)))

    symbol = tl.arange(0, 512)
    if start == 0:
        # 286 symbols and 4 distances follow, and 4 bits give the length of each one's code.
        # Of the distances, 3 and 4 have codes of one bit.
        part = tl.arange(0, 32)
        opening = tl.where(part == 0, 4 | 29 << 3 | 3 << 8 | 15 << 13, 0)
        opening = tl.where((part > 3) & (part < 20), 4, opening)
        _send(stream, first + tl.where(part == 0, 0, 14 + 3 * part), opening)
        bits = tl.where((symbol >> 1) == 144, 1, tl.load(own + symbol) >> 16)
        _send(stream, first + 74 + 4 * symbol, _reversed(bits, 4))
    if start + 4096 >= length:
        two, end = tl.arange(0, 2), first + 8 * tl.load(facts + 3 * block)
        closing = tl.where(two == 0, tl.load(own + 256) & 0xFFFF, 0xFFFF)
        _send(stream, tl.where(two == 0, bit + tl.sum(sizes, 0), end - 16), closing)


@triton.jit
def probe(
    samples: tl.tensor,
    facts: tl.tensor,
    stream: tl.tensor,
    total: tl.tensor,
    step: tl.tensor,
    row: tl.tensor,
    pixel: tl.tensor,
    above: tl.tensor,
) -> None:
    """Looks at 256 places in each block, 16 in each program, for what the CPU would match.

    Bytes that repeat give bits that repeat, so it counts the places whose next 24 bits have come
    shortly before. In the word's high half, it counts grey pixels in the block's last row.
    """
    block, place = tl.program_id(0) // 16, tl.program_id(0) % 16 * 16 + tl.arange(0, 16)
    size, length = tl.load(facts + 3 * block), tl.minimum(step, total - block * step)
    own = stream.to(tl.pointer_type(tl.uint8)) + _start_of(facts, block)
    at, back = (size - 4) * place // 256, tl.arange(0, 512)[None, :] + 1
    near = (back <= at[:, None]) & (back <= 32 + 512 * size // length)
    wanted, earlier = tl.zeros((16,), tl.int32), tl.zeros((16, 512), tl.int32)
    for byte in tl.static_range(4):
        wanted |= tl.load(own + at + byte).to(tl.int32) << 8 * byte
        earlier |= tl.load(own + at[:, None] - back + byte, near, 0).to(tl.int32) << 8 * byte
    seen = tl.zeros((16, 512), tl.int32)
    compared = tl.where(pixel > 4, 0x3FFFF, 0xFFFFFF)  # few bytes of 16 bits repeat by chance
    for shift in tl.static_range(8):
        seen |= (near & (((earlier >> shift ^ wanted[:, None]) & compared) == 0)).to(tl.int32)
    y = (block * step + length) // (row + 1) - 1 + above
    red = samples + y * row + row // pixel * place // 256 * pixel
    grey = tl.load(red) == tl.load(red + 1 + (pixel > 4).to(tl.int32))
    found = tl.sum(tl.max(seen, 1).to(tl.int64) + (grey.to(tl.int64) << 32), 0)
    tl.atomic_add(stream + block, found, sem="relaxed")
