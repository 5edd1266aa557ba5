"""Precision and recall of near-copy detection, on edited copies of real photos.

    python -m benchmarks.near_copies DATA [DATA ...]

A set's training photos are the known ones, or half of them if it has no validation split. The
positives are edited copies of those, and the negatives are its other photos with the same edits.
"Same" counts the resized and re-encoded copies, which alone may replace labels.
Sets hold near-copies of their own, so each false positive is listed, to be looked at.
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance
from tabulate import tabulate

from detr_d2.data.datasets.entries import find_splits
from detr_d2.data.datasets.loading import load_data
from detr_d2.data.datasets.records import Record
from detr_d2.data.datasets.splits import fingerprints_of, normalized_boxes
from detr_d2.data.fingerprints import are_copies, union, with_layout
from detr_d2.data.images import probe, read_image
from detr_d2.data.same_pictures import find_same_pictures

# From a picture and its normalized corners [N, 4] to those of the copy.
Edit = Callable[[Image.Image, np.ndarray], tuple[Image.Image, np.ndarray]]


def shift_image(image: Image.Image, boxes: np.ndarray) -> tuple[Image.Image, np.ndarray]:
    """By 2% on both axes, with a black border."""
    offset = round(0.02 * image.width), round(0.02 * image.height)
    return image.rotate(0, translate=offset), (boxes + 0.02).clip(0, 1)


def crop_image(image: Image.Image, boxes: np.ndarray) -> tuple[Image.Image, np.ndarray]:
    """Removes 3% at the left and at the top."""
    window = round(0.03 * image.width), round(0.03 * image.height), *image.size
    return image.crop(window), ((boxes - 0.03) / 0.97).clip(0, 1)


def mirror_image(image: Image.Image, boxes: np.ndarray) -> tuple[Image.Image, np.ndarray]:
    mirrored = boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [1, 0, 1, 0]
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), mirrored


def turn_image(image: Image.Image, boxes: np.ndarray) -> tuple[Image.Image, np.ndarray]:
    turned = boxes[:, [1, 2, 3, 0]] * [1, -1, 1, -1] + [0, 1, 0, 1]
    return image.transpose(Image.Transpose.ROTATE_90), turned


EDITS: dict[str, Edit] = {
    "JPEG 40": lambda image, boxes: (image, boxes),
    "half size": lambda image, boxes: (image.reduce(2), boxes),
    "square": lambda image, boxes: (image.resize((416, 416)), boxes),
    "brighter": lambda image, boxes: (ImageEnhance.Brightness(image).enhance(1.15), boxes),
    "shift": shift_image,
    "crop": crop_image,
    "mirror": mirror_image,
    "turn": turn_image,
    "turn, mirror": lambda image, boxes: mirror_image(*turn_image(image, boxes)),
}
SAME_PICTURE_EDITS = ("JPEG 40", "half size", "square")


def write_copy(record: Record, edit_name: str, path: Path) -> Record:
    image = Image.fromarray(read_image(record["file_name"]))
    image, boxes = EDITS[edit_name](image, normalized_boxes(record))
    image.save(path, quality=40 if edit_name == "JPEG 40" else 85)
    fingerprint = with_layout(probe(str(path)).fingerprint, boxes)
    return record | {"file_name": str(path), "fingerprint": fingerprint}


def measure_set(data: Path, image_count: int, pair_count: int, scratch: Path) -> Counter[str]:
    splits = find_splits(data, "boxes", hold_out=False).splits
    loaded = load_data(splits["train"], splits.get("val", []), "boxes", score_seen=True)
    assert loaded.train is not None
    known, others = list(loaded.train), [r for split in loaded.tests.values() for r in split]
    if not others:
        known, others = known[::2], known[1::2]
    rng = np.random.default_rng(0)
    known = [known[index] for index in rng.permutation(len(known))[:image_count]]
    others = [others[index] for index in rng.permutation(len(others))[:pair_count]]
    stored = union(fingerprints_of(known))

    counts = Counter[str]()
    for is_positive, originals in ((True, known[:pair_count]), (False, others)):
        names = [list(EDITS)[index % len(EDITS)] for index in range(len(originals))]
        copies = [
            write_copy(record, name, scratch / f"{index}.jpg")
            for index, (record, name) in enumerate(zip(originals, names, strict=True))
        ]
        is_near = are_copies(fingerprints_of(copies), stored)
        same = find_same_pictures(copies, known)
        for index, name in enumerate(names):
            if is_positive:
                counts.update({"copies": 1, "found": int(is_near[index])})
                counts[f"missed: {name}"] += int(not is_near[index])
                if name in SAME_PICTURE_EDITS:
                    counts.update({"same": 1, "same found": int(index in same)})
            else:
                counts.update({"others": 1, "false": int(is_near[index])})
                counts["same false"] += index in same
                if is_near[index] or index in same:
                    print(f"False positive: {originals[index]['file_name']} ({name})")
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--images", type=int, default=4000, help="known photos of each set")
    parser.add_argument("--pairs", type=int, default=360, help="copies, and others, of each set")
    arguments = parser.parse_args()
    results = {}
    for data in arguments.data:
        with tempfile.TemporaryDirectory() as scratch:
            results[data.name] = measure_set(data, arguments.images, arguments.pairs, Path(scratch))
    total = results["all"] = sum(results.values(), Counter[str]())
    columns = ["copies", "found", "others", "false", "same", "same found", "same false"]
    rows = [[name, *(counts[column] for column in columns)] for name, counts in results.items()]
    print(tabulate(rows, ["set", *columns]))
    print({key: count for key, count in total.items() if key.startswith("missed")})
    precision = total["found"] / (total["found"] + total["false"])
    print(f"Precision {precision:.1%}, recall {total['found'] / total['copies']:.1%}")


if __name__ == "__main__":
    main()
