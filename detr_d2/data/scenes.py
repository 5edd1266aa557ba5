"""Generated scenes with exact labels, for the demo and the tests: shapes over sky and grass."""

import colorsys
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from detr_d2.data import masks
from detr_d2.files import write_json

NAMES = ("disc", "square", "triangle", "sky", "grass")
THINGS = 3


def write_scenes(
    folder: Path,
    count: int,
    seed: int,
    size: tuple[int, int] = (192, 256),
    labels: bool = True,
    layout: int | None = None,
) -> None:
    """Images of `size` (height, width), with `annotations.json` and `panoptic.json`.

    `layout` seeds the shapes and their places anew for each image, so that all have the same.
    """
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    images: list[dict[str, Any]] = []
    things, panoptic = [], []
    for image_id in range(1, count + 1):
        pixels, ids, classes = draw_scene(rng, *size, layout)
        name = f"scene_{seed}_{image_id:04}"
        Image.fromarray(pixels).save(folder / f"{name}.jpg", quality=92)
        if not labels:
            continue
        images.append(
            {"id": image_id, "file_name": f"{name}.jpg", "height": size[0], "width": size[1]}
        )
        (folder / "panoptic").mkdir(exist_ok=True)
        Image.fromarray(masks.ids_to_colors(ids)).save(folder / "panoptic" / f"{name}.png")
        segments = []
        for segment, label in enumerate(classes, 1):
            mask = ids == segment
            box = cv2.boundingRect(mask.astype(np.uint8))
            entry = {"category_id": label + 1, "bbox": box, "area": int(mask.sum()), "iscrowd": 0}
            segments.append(entry | {"id": segment})
            if label < THINGS:
                things.append(entry | {"image_id": image_id, "segmentation": masks.encode(mask)})
        panoptic.append(
            {"image_id": image_id, "file_name": f"{name}.png", "segments_info": segments}
        )
    if labels:
        kinds = [{"id": i + 1, "name": n, "isthing": int(i < THINGS)} for i, n in enumerate(NAMES)]
        things = [entry | {"id": number} for number, entry in enumerate(things, 1)]
        for file, categories, annotations in [
            ("annotations.json", kinds[:THINGS], things),
            ("panoptic.json", kinds, panoptic),
        ]:
            write_json(
                folder / file,
                {"images": images, "categories": categories, "annotations": annotations},
            )


def write_small_objects(
    folder: Path, count: int, seed: int, size: tuple[int, int], objects: int, across: int = 20
) -> None:
    """Images of mottled grass with shapes about `across` pixels wide, and `annotations.json`."""
    rng, (height, width) = np.random.default_rng(seed), size
    folder.mkdir(parents=True, exist_ok=True)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    cells = np.mgrid[: width // (2 * across), : height // (2 * across)].reshape(2, -1).T
    for image_id in range(1, count + 1):
        pixels = np.full((height, width, 3), (95, 120, 75), np.float32)
        for grain in (200, 12, 2):
            noise = rng.normal(0, 12, (height // grain + 2, width // grain + 2, 3))
            pixels += cv2.resize(noise.astype(np.float32), (width, height))
        for cell in rng.permutation(cells)[:objects]:
            label, centre = (
                int(rng.integers(THINGS)),
                across * (2 * cell + rng.uniform(0.7, 1.3, 2)),
            )
            corners = _outline(label, centre, across * (0.5, 0.55, 0.6)[label], rng.uniform(0, 6))
            color = [255 * value for value in colorsys.hsv_to_rgb(*_thing_color(rng))]
            cv2.fillPoly(pixels, [points := corners.round().astype(np.int32)], color)
            entry = {"id": len(annotations) + 1, "image_id": image_id, "category_id": label + 1}
            box, polygon = cv2.boundingRect(points), (corners + 0.5).ravel().tolist()
            annotations.append(entry | {"bbox": box, "segmentation": [polygon]})
        name = f"field_{seed}_{image_id:04}.jpg"
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / name, quality=92)
        images.append({"id": image_id, "file_name": name, "height": height, "width": width})
    categories = [{"id": i + 1, "name": name} for i, name in enumerate(NAMES[:THINGS])]
    labels = {"images": images, "categories": categories, "annotations": annotations}
    write_json(folder / "annotations.json", labels)


def draw_scene(
    rng: np.random.Generator, height: int, width: int, layout: int | None = None
) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """Pixels [H, W, 3], segment ids [H, W] from 1, and the class of each segment."""
    rows, columns = np.mgrid[:height, :width]
    horizon = height * (
        rng.uniform(0.35, 0.65) + 0.06 * np.sin(columns / width * 6 + rng.uniform(0, 6))
    )
    ids = np.where(rows < horizon, 1, 2).astype(np.int32)
    classes = [NAMES.index("sky"), NAMES.index("grass")]
    colors = [
        (0.0, 0.0, 0.0),
        (rng.uniform(0.55, 0.62), 0.3, 0.95),
        (rng.uniform(0.25, 0.35), 0.5, 0.5),
    ]

    placed: list[tuple[np.ndarray, float]] = []
    places = rng if layout is None else np.random.default_rng(layout)
    for _ in range(places.integers(2, 7)):
        radius = min(height, width) * places.uniform(0.11, 0.22)
        centre = places.uniform(radius, (width - radius, height - radius))
        if any(np.linalg.norm(centre - other) < 0.9 * (radius + size) for other, size in placed):
            continue
        placed.append((centre, radius))
        classes.append(int(places.integers(THINGS)))
        colors.append(_thing_color(rng))
        corners = _outline(classes[-1], centre, radius, places.uniform(0, 6))
        cv2.fillPoly(ids, [corners.round().astype(np.int32)], len(classes))

    palette = 255 * np.array([colorsys.hsv_to_rgb(*color) for color in colors])
    light = cv2.resize(
        rng.uniform(0.85, 1.05, (4, 5)), (width, height), interpolation=cv2.INTER_CUBIC
    )
    pixels = palette[ids] * light[:, :, None] + rng.normal(0, 4, (height, width, 3))
    return pixels.clip(0, 255).astype(np.uint8), ids, classes


def _thing_color(rng: np.random.Generator) -> tuple[float, float, float]:
    """Hue, saturation and value, unlike those of sky and grass."""
    return rng.uniform(-0.3, 0.15) % 1, rng.uniform(0.7, 1), rng.uniform(0.6, 1)


def _outline(label: int, centre: np.ndarray, radius: float, turn: float) -> np.ndarray:
    """The corners [N, 2] of a disc, a square or a triangle."""
    angles = np.linspace(0, 2 * np.pi, (48, 4, 3)[label], endpoint=False) + turn
    return centre + radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)
