"""The run-length code of Label Studio's brush masks.

It is a stream of bits. The header has the number of values (32 bits), the bits of a value less one
(5), and four widths of a length, each less one (4). A block has a flag for "one value repeated"
(1), the choice of width (2), the length less one, and its values. They are RGBA, row by row.
"""

import numpy as np

from detr_d2.data import masks

_WIDTHS = (3, 4, 8, 16)


def decode(code: list[int], height: int, width: int) -> np.ndarray:
    masks.check_size(height, width)
    bits = f"{int.from_bytes(bytes(code)):0{8 * len(code)}b}"
    position = 0

    def take(count: int) -> int:
        nonlocal position
        position += count
        if position > len(bits):
            raise ValueError("its brush mask is cut short")
        return int(bits[position - count : position], 2)

    total, value_bits = take(32), take(5) + 1
    widths = [take(4) + 1 for _ in range(4)]
    if total != 4 * height * width:
        raise ValueError(f"its brush mask is not of {width}x{height} pixels")
    painted, done = np.zeros(height * width, bool), 0
    while done < total:
        repeated = take(1)
        length = take(widths[take(2)]) + 1
        for run in [length] if repeated else [1] * length:
            if take(value_bits) >= 128:  # edges are soft
                painted[done // 4 : (done + run) // 4] = True  # the pixels whose alpha is in it
            done += run
    return painted.reshape(height, width)


def encode(mask: np.ndarray) -> list[int]:
    flat = mask.ravel().astype(bool)
    edges = np.flatnonzero(np.diff(flat, prepend=False))
    blocks = [f"{4 * flat.size:032b}{7:05b}", *(f"{width - 1:04b}" for width in _WIDTHS)]
    longest = 2 ** _WIDTHS[-1]
    for number, run in enumerate(4 * np.diff([0, *edges, flat.size])):
        for start in range(0, run, longest):
            blocks.append(f"111{min(run - start, longest) - 1:016b}{255 * (number % 2):08b}")
    bits = "".join(blocks)
    bits += "0" * (-len(bits) % 8)
    return list(int(bits, 2).to_bytes(len(bits) // 8))
