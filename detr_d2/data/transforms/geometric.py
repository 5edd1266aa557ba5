"""Resizing that Detectron2 lacks: by a factor, and of only the part of an image that is kept."""

import numpy as np
from detectron2.data import transforms as T
from PIL import Image


class ResizeTile(T.Augmentation):
    """A tile's `side` becomes `size`, also where the photo does not fill it. 0 keeps the side."""

    def __init__(self, side: int, size: int) -> None:
        super().__init__()
        self.side, self.size = side, size or side

    def get_transform(self, image: np.ndarray) -> T.Transform:
        shape = image.shape[:2]
        resized = (max(1, round(length * self.size / self.side)) for length in shape)
        return T.ResizeTransform(*shape, *resized)


class RandomPiece(T.Augmentation):
    """`ResizeShortestEdge(side)` and then a random crop of at most `size`, at the crop's cost."""

    def __init__(self, side: int, size: tuple[int, int]) -> None:
        super().__init__()
        self.side, self.size = side, size

    def get_transform(self, image: np.ndarray) -> T.Transform:
        shape = np.array(image.shape[:2])
        resized = np.round(shape * self.side / shape.min()).astype(int)
        size = np.minimum(resized, self.size)
        start = np.random.randint(resized - size + 1)
        (top, left), (bottom, right) = (at * shape / resized for at in (start, start + size))
        return _ResizedCrop((left, top, right, bottom), *size.tolist())


class _ResizedCrop(T.Transform):
    def __init__(self, box: tuple[float, float, float, float], height: int, width: int) -> None:
        super().__init__()
        self.box, self.size = box, (width, height)

    def apply_image(self, img: np.ndarray) -> np.ndarray:
        return self._resample(img, Image.Resampling.BILINEAR)

    def apply_segmentation(self, segmentation: np.ndarray) -> np.ndarray:
        return self._resample(segmentation, Image.Resampling.NEAREST)

    def apply_coords(self, coords: np.ndarray) -> np.ndarray:
        start, end = np.reshape(self.box, (2, 2))
        return (coords - start) * self.size / (end - start)

    def _resample(self, pixels: np.ndarray, method: Image.Resampling) -> np.ndarray:
        return np.array(Image.fromarray(pixels).resize(self.size, method, self.box))
