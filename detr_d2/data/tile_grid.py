"""Where a photo's tiles lie, and how large the model sees them."""

import math
from typing import NamedTuple

import numpy as np
from detectron2.config import CfgNode

from detr_d2.errors import UserError

MAX_TILES = 4096


class Tile(NamedTuple):
    """A square in a photo's pixels. It reaches past a photo that is smaller."""

    left: int
    top: int
    side: int

    def cut(self, pixels: np.ndarray) -> np.ndarray:
        return pixels[self.top : self.top + self.side, self.left : self.left + self.side]

    def corners(self, height: int, width: int) -> tuple[int, int, int, int]:
        """x0, y0, x1, y1 of its part of a photo of that size."""
        left, top, side = self
        return left, top, min(left + side, width), min(top + side, height)


def uses_tiles(cfg: CfgNode) -> bool:
    return bool(cfg.INPUT.TILES.SIDE > 0)


def sees_whole_images(cfg: CfgNode) -> bool:
    return not uses_tiles(cfg) or bool(cfg.INPUT.TILES.WHOLE_IMAGES)


def tile_side(cfg: CfgNode, height: int, width: int) -> int:
    """In the pixels of a photo of that size."""
    side = cfg.INPUT.TILES.SIDE
    return max(1, round(side if side > 1 else side * min(height, width)))


def photo_tiles(cfg: CfgNode, height: int, width: int) -> list[Tile]:
    """The tiles that prediction looks at. There are none if the whole image does as well."""
    side = tile_side(cfg, height, width)
    if not uses_tiles(cfg) or (sees_whole_images(cfg) and side >= max(height, width)):
        return []
    return tile_grid(height, width, side, cfg.INPUT.TILES.OVERLAP)


def count_views(cfg: CfgNode, image_sizes: np.ndarray) -> int:
    """The tiles and whole images that prediction looks at, for widths and heights [images, 2]."""
    sizes, counts = np.unique(image_sizes, axis=0, return_counts=True)
    tiles = [len(photo_tiles(cfg, height, width)) for width, height in sizes.tolist()]
    return int(counts @ tiles) + len(image_sizes) * sees_whole_images(cfg)


def tile_grid(height: int, width: int, side: int, overlap: float) -> list[Tile]:
    """Row by row. Neighbours share at least `overlap` of their side."""

    def starts(length: int) -> list[int]:
        count = max(1, math.ceil((length - side) / (side * (1 - overlap))) + 1)
        return np.linspace(0, max(0, length - side), count).round().astype(int).tolist()

    rows, columns = starts(height), starts(width)
    if len(rows) * len(columns) > MAX_TILES:
        raise UserError(
            f"A {width}x{height} image makes over {MAX_TILES} tiles of {side} pixels. Cut it up, "
            "or use larger tiles (--tile or INPUT.TILES.SIDE)."
        )
    return [Tile(left, top, side) for top in rows for left in columns]
