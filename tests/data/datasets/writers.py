"""One small dataset, written in each format."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from detr_d2.data import masks
from detr_d2.data.datasets.discovery import discover
from detr_d2.data.datasets.entries import find_splits
from detr_d2.data.datasets.loading import load_data
from detr_d2.data.datasets.reading import read_entries

NAMES = ["cat", "crème brûlée"]
SIZE = (80, 40)
LABELS = {
    "train": {"a": [(0, 10, 5, 30, 25), (1, 40, 10, 70, 30)], "été": [(1, 0, 0, 20, 40)], "c": []},
    "val": {"d": [(0, 20, 10, 60, 20)]},
}


def write_image(path, size=SIZE):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.randint(256, size=(*size[::-1], 3), dtype=np.uint8)).save(path)


def coco_content(images):
    objects = [(i, item) for i, items in enumerate(images.values()) for item in items]
    return {
        "images": [
            {"id": i, "file_name": f"{stem}.jpg", "width": SIZE[0], "height": SIZE[1]}
            for i, stem in enumerate(images)
        ],
        "categories": [{"id": i, "name": name} for i, name in enumerate(NAMES)],
        "annotations": [
            {"id": n, "image_id": i, "category_id": c, "bbox": [x0, y0, x1 - x0, y1 - y0]}
            for n, (i, (c, x0, y0, x1, y1)) in enumerate(objects)
        ],
    }


def write_coco(root, change=lambda content, split: None):
    for split, images in LABELS.items():
        for stem in images:
            write_image(root / split / f"{stem}.jpg")
        content = coco_content(images)
        change(content, split)
        (root / split / "annotations.json").write_text(
            json.dumps(content, ensure_ascii=False, indent=1)
        )
    return root


def write_voc(root, image_sets=True):
    for split, images in LABELS.items():
        for stem, items in images.items():
            write_image(root / ("JPEGImages" if image_sets else split) / f"{stem}.jpg")
            objects = "".join(
                f"<object><name>{NAMES[c]}</name><bndbox><xmin>{x0}</xmin><ymin>{y0}</ymin>"
                f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>\n"
                for c, x0, y0, x1, y1 in items
            )
            path = root / ("Annotations" if image_sets else split) / f"{stem}.xml"
            path.parent.mkdir(exist_ok=True)
            size = f"<size><width>{SIZE[0]}</width><height>{SIZE[1]}</height></size>"
            path.write_text(
                f"<annotation>\n<filename>old.jpg</filename>{size}\n{objects}</annotation>"
            )
        if image_sets:
            (root / "ImageSets/Main").mkdir(parents=True, exist_ok=True)
            (root / f"ImageSets/Main/{split}.txt").write_text("\n".join(images))
    return root


def write_yolo(root, polygons=False, layout="{split}/{kind}"):
    for split, images in LABELS.items():
        folder = root / layout.format(split=split, kind="labels")
        folder.mkdir(parents=True)
        for stem, items in images.items():
            write_image(root / layout.format(split=split, kind="images") / f"{stem}.jpg")
            lines = []
            for label, *box in items:
                x0, y0, x1, y1 = np.array(box) / (SIZE * 2)
                values = [(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0]
                values = [x0, y0, x1, y0, x1, y1, x0, y1] if polygons else values
                lines.append(" ".join(map(str, [label, *values])))
            (folder / f"{stem}.txt").write_text("\n".join(lines))
    paths = "".join(f"{s}: ../{layout.format(split=s, kind='images')}\n" for s in LABELS)
    (root / "data.yaml").write_text(f"{paths}test: ../test/images\nnc: 2\nnames: {NAMES}\n")
    return root


def load(root, task="boxes"):
    splits = find_splits(root, task).splits
    return load_data(splits["train"], splits["val"], task, score_seen=True)


def labels_of(data):
    """In the shape of LABELS."""
    splits = zip(LABELS, [data.train, *data.tests.values()], strict=True)
    return {
        split: {
            Path(record["file_name"]).stem: [
                (NAMES.index(data.classes[a["category_id"]].name), *np.round(a["bbox"], 3))
                for a in record["annotations"]
            ]
            for record in records
        }
        for split, records in splits
    }


def read(root, task="boxes", **choices):
    """The labels as they are on disk, before any validation split is made."""
    splits = discover(root, task).splits
    others = splits.get("val", []) + splits.get("test", [])
    return read_entries(splits.get("train", []), others, task, **choices)


def objects_of(reading):
    """By the image's stem: each object's class and box."""
    return {
        Path(record["file_name"]).stem: [
            (reading.classes[item["category_id"]].name, *np.round(item["bbox"], 2).tolist())
            for item in record["annotations"]
        ]
        for records in reading.records.values()
        for record in records
    }


def masks_of(reading):
    records = [record for records in reading.records.values() for record in records]
    return [masks.decode(rle) > 0 for record in records for rle in masks.record_rles(record)]


def write_files(root, files):
    """None is an image, bytes and text are written as they are, and the rest as JSON."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            write_image(path)
        elif isinstance(content, np.ndarray):
            Image.fromarray(content).save(path)
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))
    return root


def voc_text(name="cat", box=(10, 5, 30, 25), more=""):
    sides = zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    corners = "".join(f"<{side}>{value}</{side}>" for side, value in sides)
    body = f"<object><name>{name}</name><bndbox>{corners}</bndbox></object>"
    return f"<annotation>{more}{body}</annotation>"
