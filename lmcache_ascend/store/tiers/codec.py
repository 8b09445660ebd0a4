"""Lossless compression of KV: Zstandard over byte planes.

Nearly all that can be saved of a 16-bit float is in its high byte, the sign and the exponent. So
each piece of an object is split into its low and its high bytes, which are compressed apart.
docs/tiers.md has the layout. Zstandard and numpy both work without the GIL.
"""

import numpy as np
import zstandard

PIECE_BYTES = 1 << 20

_PAIR, _LENGTH = np.dtype("<u2"), np.dtype("<u4")
# KV has few repeats, and the gain is in the entropy coding. So the search for matches is minimal.
_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(
    1, window_log=17, hash_log=6, min_match=7
)


def compress(data: memoryview) -> memoryview | None:
    """Returns fewer bytes in new memory, or None if it cannot. `data` is only read."""
    if len(data) % _PAIR.itemsize:
        return None
    compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
    packed, end, lengths = np.empty(len(data), np.uint8), 0, []
    for piece in _pieces(data):
        for plane in piece.astype(np.uint8), (piece >> 8).astype(np.uint8):
            frame = np.frombuffer(compressor.compress(plane.data), np.uint8)
            shorter = frame if len(frame) < len(plane) else plane
            packed[end : end + len(shorter)] = shorter
            end += len(shorter)
            lengths.append(len(shorter))
    table = np.array(lengths, _LENGTH).view(np.uint8)
    if end + len(table) >= len(data):
        return None
    packed[end : end + len(table)] = table
    return packed[: end + len(table)].data


def decompress_in_place(data: memoryview, stored_size: int) -> None:
    """Fills `data` from its own first `stored_size` bytes. Raises ValueError if they are wrong.

    It allocates for one piece at a time, and never by a size that the stored bytes state.
    """
    pieces, stored = _pieces(data), data[:stored_size]
    end = stored_size - 2 * len(pieces) * _LENGTH.itemsize
    lengths = np.frombuffer(stored[max(0, end) :], _LENGTH).tolist()
    if sum(lengths) != end:
        raise ValueError("the planes' lengths do not add up")
    decompressor = zstandard.ZstdDecompressor()
    # Last piece first. No piece has grown, so none overwrites the stored bytes of an earlier one.
    for piece in reversed(pieces):
        middle = end - lengths.pop()
        start = middle - lengths.pop()
        low = _plane(stored[start:middle], len(piece), decompressor)
        high = _plane(stored[middle:end], len(piece), decompressor)
        np.multiply(high, 256, out=piece, dtype=_PAIR)
        piece |= low
        end = start


def _pieces(data: memoryview) -> list[np.ndarray]:
    starts = range(0, len(data), PIECE_BYTES)
    return [np.frombuffer(data[start : start + PIECE_BYTES], _PAIR) for start in starts]


def _plane(stored: memoryview, size: int, decompressor: zstandard.ZstdDecompressor) -> np.ndarray:
    """In new memory, since its piece is about to overwrite `stored`."""
    if len(stored) == size:
        return np.frombuffer(stored, np.uint8).copy()
    try:
        if len(stored) > size or zstandard.frame_content_size(stored) != size:
            raise ValueError("a plane has the wrong size")
        return np.frombuffer(decompressor.decompress(stored), np.uint8)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None
