"""One pass of the network that stands for a photo, for what cannot merge tiles: attention pictures
and int8 calibration."""

from collections.abc import Sequence
from itertools import batched

import numpy as np

from detr_d2.data.dataset_mapper import TiledPhoto
from detr_d2.data.tile_grid import MAX_TILES, Tile
from detr_d2.inference.predictor import Predictor
from detr_d2.modeling.batch import Sample


def close_up(
    predictor: Predictor,
    rgb: np.ndarray,
    point: Sequence[float] | None = None,
    most: int = MAX_TILES,
) -> tuple[Sample, Tile]:
    """The sample of the whole photo or, for a model with tiles, of one tile; and where that lies.

    It is the tile around `point`, or else the one with the most found in it, of `most` tiles.
    """
    sample = predictor.prepare(rgb)
    if "tiles" not in sample:
        return sample, Tile(0, 0, max(rgb.shape[:2]))
    photo = sample["tiles"]
    if point is None:
        tiles = photo.tiles[:: -(-len(photo.tiles) // most)]
        tile = tiles[int(np.argmax(_summed_scores(predictor, photo, tiles)))]
    else:
        last = photo.tiles[-1]
        left, top = np.clip(np.subtract(point, last.side // 2), 0, last[:2]).astype(int).tolist()
        tile = Tile(left, top, last.side)
    return photo.sample(tile), tile


def _summed_scores(predictor: Predictor, photo: TiledPhoto, tiles: list[Tile]) -> list[float]:
    return [
        float(output["instances"].scores.sum())
        for batch in batched(map(photo.sample, tiles), predictor.batch_size)
        for output in predictor.run(list(batch), rle_masks=True)
    ]
