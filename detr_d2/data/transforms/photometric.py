"""Augmentations that change pixel values only, as Detectron2 `Augmentation`s on uint8 images."""

from collections.abc import Iterable

import cv2
import numpy as np
from detectron2.data import transforms as T


class RandomColors(T.Augmentation):
    """Detectron2's `RandomBrightness`, `RandomContrast` and `RandomSaturation`, without floats."""

    def __init__(self, low: float, high: float) -> None:
        super().__init__()
        self.low, self.high = low, high

    def get_transform(self, image: np.ndarray) -> T.Transform:
        factors = np.random.uniform(self.low, self.high, 3).tolist()
        return T.ColorTransform(lambda x: change_colors(x, *factors))


def change_colors(
    image: np.ndarray, brightness: float, contrast: float, saturation: float
) -> np.ndarray:
    image = cv2.convertScaleAbs(image, alpha=brightness)
    mean = float(np.mean(cv2.mean(image)[:3]))
    image = cv2.addWeighted(image, contrast, image, 0, (1 - contrast) * mean)
    to_grey = np.array([0.299, 0.587, 0.114])
    return cv2.transform(image, saturation * np.eye(3) + (1 - saturation) * to_grey)


class RandomNoise(T.Augmentation):
    """Gaussian or salt-and-pepper noise, of a strength drawn anew for each image."""

    def __init__(self, gaussian_std: float, salt_pepper: float) -> None:
        super().__init__()
        self.gaussian_std, self.salt_pepper = gaussian_std, salt_pepper

    def get_transform(self, image: np.ndarray) -> T.Transform:
        rng = np.random.default_rng(np.random.randint(2**31))
        strength = rng.random()
        if self.gaussian_std and (not self.salt_pepper or rng.random() < 0.5):
            return T.ColorTransform(lambda x: add_gaussian(x, strength * self.gaussian_std, rng))
        return T.ColorTransform(lambda x: add_salt_pepper(x, strength * self.salt_pepper, rng))


def add_gaussian(image: np.ndarray, std: float, rng: np.random.Generator) -> np.ndarray:
    noise = np.empty(image.size, np.int16)
    cv2.setRNGSeed(int(rng.integers(1, 2**31)))
    cv2.randn(noise, np.zeros(1), np.full(1, std, float))  # faster than NumPy
    return cv2.add(image, noise.reshape(image.shape), dtype=cv2.CV_8U)


def add_salt_pepper(image: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    draws = rng.random(image.shape[:2], dtype=np.float32)
    noisy = image.copy()
    noisy[draws < share] = 255
    noisy[draws < share / 2] = 0
    return noisy


class StressEdges(T.Augmentation):
    """Darkens the pixels on Canny edges, or pushes them away from their surroundings."""

    def __init__(self, mode: str, alpha: float, thresholds: tuple[float, float]) -> None:
        super().__init__()
        self.mode, self.alpha, self.thresholds = mode, alpha, thresholds

    def get_transform(self, image: np.ndarray) -> T.Transform:
        return T.ColorTransform(self._stress)

    def _stress(self, image: np.ndarray) -> np.ndarray:
        image = np.ascontiguousarray(image)
        edges = cv2.Canny(*_gradients(image), *self.thresholds) > 0
        values = image[edges].astype(np.float32)
        if self.mode == "darken":
            values *= 1 - self.alpha
        else:
            values += 2 * self.alpha * (values - cv2.blur(image, (7, 7))[edges])
        stressed = image.copy()
        stressed[edges] = values.round().clip(0, 255)
        return stressed


def canny_thresholds(images: Iterable[np.ndarray]) -> tuple[float, float]:
    """The high threshold passes the steepest tenth of the pixels; the low is 0.4 of it."""
    slopes = [np.abs(np.stack(_gradients(image))).sum(0)[::3, ::3].ravel() for image in images]
    high = max(float(np.percentile(np.concatenate(slopes), 90)), 10.0)
    return round(0.4 * high, 1), high


def _gradients(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    grey = cv2.GaussianBlur(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), (3, 3), 0)
    return cv2.Sobel(grey, cv2.CV_16S, 1, 0), cv2.Sobel(grey, cv2.CV_16S, 0, 1)
