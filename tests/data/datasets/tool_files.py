"""Each tool's files, typed out as that tool writes them. Images have 80x40 pixels."""

import csv
import io
import json

from tests.data.datasets.writers import (
    coco_content,
)

CAT = ("cat", 10, 5, 30, 25)
LINE = "0 0.25 0.375 0.25 0.5"
CORNERS = "0.125 0.125 0.375 0.125 0.375 0.625 0.125 0.625"
KITTI = "cat 0.00 0 -1.5 10 5 30 25 1 1 1 0 0 9 0\nDontCare -1 -1 -10 1 1 5 5 -1 -1 -1 -9 -9 -9 -10"
PERCENT = {"x": 12.5, "y": 12.5, "width": 25, "height": 50}
ORIGINAL = {"original_width": 80, "original_height": 40}
RECT = {"name": "rect", "x": 10, "y": 5, "width": 20, "height": 20}


def yolo(text, description="names: [cat, dog]"):
    return {"data.yaml": description, "images/a.png": None, "labels/a.txt": text}


def coco(**fields):
    content = coco_content({"a": [(0, *CAT[1:])]})
    content["annotations"][0] |= fields
    return {"a.jpg": None, "labels.json": content}


def labelme(*shapes, **fields):
    drawn = [{"label": "cat", "shape_type": kind, "points": p, **more} for kind, p, more in shapes]
    content = {"shapes": drawn, "imagePath": "..\\a.png", "imageWidth": 80, "imageHeight": 40}
    return {"a.png": None, "a.json": content | fields}


def via(*regions):
    drawn = [{"shape_attributes": shape, "region_attributes": names} for shape, names in regions]
    return {"a.png": None, "via.json": {"a.png9": {"filename": "a.png", "regions": drawn}}}


def cvat(shapes):
    image = f'<image id="0" name="a.png" width="80" height="40">{shapes}</image>'
    return {"images/a.png": None, "annotations.xml": f"<annotations>{image}</annotations>"}


def studio(*values):
    results = [{"id": "r", "value": value, **ORIGINAL} for value in values]
    done = {"data": {"img": "/data/upload/1/0a1b2c3d-a.png"}, "annotations": [{"result": results}]}
    skipped = {"data": {"img": "b.png"}, "annotations": [{"result": [], "was_cancelled": True}]}
    return {"a.png": None, "b.png": None, "project.json": [done, skipped]}


def table(text):
    return {"a.png": None, "boxes.csv": text}


def json_table(row):
    text = io.StringIO()
    cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()]
    csv.writer(text).writerows([row, cells])
    return table(text.getvalue())


def darknet(names, line=LINE, **more):
    return {"a.png": None, "a.txt": line, "classes.txt": names} | more


def voc(text):
    return {"a.png": None, "a.xml": text}


def studio_task(image, result=ORIGINAL):
    drawn = result | {"value": PERCENT | {"rectanglelabels": ["cat"]}}
    return [{"data": {"image": image}, "annotations": [{"result": [drawn]}]}]
