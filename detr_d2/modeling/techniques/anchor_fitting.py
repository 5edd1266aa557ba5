"""Moving a model's anchors towards a dataset's box shapes. A shape is (width, height)."""

import numpy as np

Levels = list[list[float]]  # one list a feature level, as in MODEL.ANCHOR_GENERATOR


def shape_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[N, 2] and [M, 2] -> the IoU of boxes that share a centre, [N, M]."""
    intersection = np.minimum(first[:, :1], second[:, 0]) * np.minimum(first[:, 1:], second[:, 1])
    return intersection / (first.prod(1)[:, None] + second.prod(1) - intersection)


def anchor_shapes(sizes: Levels, ratios: Levels) -> tuple[np.ndarray, list[tuple[int, int, int]]]:
    """Every anchor's shape, and its level, size index and ratio index."""
    slots = [
        (level, size, ratio)
        for level in range(len(sizes))
        for size in range(len(sizes[level]))
        for ratio in range(len(ratios[level]))
    ]
    pairs = [(sizes[level][size], ratios[level][ratio] ** 0.5) for level, size, ratio in slots]
    return np.array([(size / root, size * root) for size, root in pairs]), slots


def best_ious(shapes: np.ndarray, sizes: Levels, ratios: Levels) -> np.ndarray:
    return shape_iou(shapes, anchor_shapes(sizes, ratios)[0]).max(1)


def cluster_shapes(shapes: np.ndarray, count: int) -> np.ndarray:
    """k-means with 1 - IoU as the distance. Returns the centres, the most populous first."""
    by_area = shapes[np.argsort(shapes.prod(1))]
    quantiles = (np.arange(count) + 0.5) / count
    centres = np.unique(by_area[(quantiles * len(shapes)).astype(int)], axis=0)
    for _ in range(100):
        nearest = shape_iou(shapes, centres).argmax(1)
        used, members = np.unique(nearest, return_counts=True)
        order = used[np.argsort(-members, kind="stable")]
        before = centres
        centres = np.array([np.median(shapes[nearest == k], axis=0) for k in order])
        if np.array_equal(before, centres):
            break
    return centres


def refine_anchors(
    shapes: np.ndarray, sizes: Levels, ratios: Levels, clusters: int
) -> tuple[Levels, Levels]:
    """Each cluster pulls its nearest anchor, if that fits the data better. The rest stay.

    A size moves by at most half an octave, so that every scale keeps an anchor.
    """
    anchors, slots = anchor_shapes(sizes, ratios)
    fitted = {
        "sizes": [list(level) for level in sizes],
        "ratios": [list(level) for level in ratios],
    }
    moved = set()
    for centre in cluster_shapes(shapes, clusters):
        level, size, ratio = slots[shape_iou(centre[None], anchors).argmax()]
        default = sizes[level][size]
        new_size = np.clip(np.sqrt(centre.prod()), default / 2**0.5, default * 2**0.5)
        for kind, index, value in (
            ("sizes", size, new_size),
            ("ratios", ratio, centre[1] / centre[0]),
        ):
            values, before = fitted[kind][level], best_ious(shapes, **fitted).mean()
            old, values[index] = values[index], round(float(value), 2)
            if (kind, level, index) in moved or best_ious(shapes, **fitted).mean() <= before:
                values[index] = old
            else:
                moved.add((kind, level, index))
    return fitted["sizes"], fitted["ratios"]
