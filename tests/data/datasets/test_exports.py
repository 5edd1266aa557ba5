"""Every tool's way to write a label gives the same objects."""

import base64
import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detr_d2 import UserError
from detr_d2.data.datasets.discovery import discover
from detr_d2.data.datasets.loading import load_data
from tests.data.datasets.tool_files import (
    CAT,
    CORNERS,
    KITTI,
    LINE,
    ORIGINAL,
    PERCENT,
    RECT,
    coco,
    cvat,
    darknet,
    json_table,
    labelme,
    studio,
    studio_task,
    table,
    via,
    voc,
    yolo,
)
from tests.data.datasets.writers import (
    objects_of,
    read,
    voc_text,
    write_files,
)

STUDIO_BOX = PERCENT | ORIGINAL | {"rectanglelabels": ["cat"]}
ONE_CAT = {
    "classes.txt, numbered": darknet("0: dog\n1: cat", f"1{LINE[1:]}"),
    "classes.txt, on one line": darknet("dog, cat", f"1{LINE[1:]}"),
    "classes.txt, doubled line ends": darknet(b"dog\r\r\ncat\r\r\n", f"1{LINE[1:]}"),
    "classes.txt beside another": darknet("cat") | {"all_classes.txt": "dog\ncat"},
    "Darknet's own names": {"a.png": None, "a.txt": LINE, "coco.names": "dog", "x.names": "cat"},
    "yolo, the YAML aside": {
        "set/a.png": None,
        "set/a.txt": LINE,
        "configs/x.yaml": "names: [cat]\ntrain: /content/all",
    },
    "yolo, the image's suffix kept": {"a.png": None, "a.png.txt": LINE, "classes.txt": "cat"},
    "yolo, from Label Studio": {"a.png": None, "0a1b2c3d-a.txt": LINE, "classes.txt": "cat"},
    "voc, wrapped": voc(
        voc_text().replace("<object>", "<objects><object>").replace("</ann", "</objects></ann")
    ),
    "voc, a deleted object": voc(voc_text(more="<object><deleted>1</deleted></object>")),
    "VIA, a default": via((RECT, {"name": "not_defined", "type": "cat"})),
    "VIA, numbered options": {
        "a.png": None,
        "project.json": {
            "_via_img_metadata": via((RECT, {"kind": "1"}))["via.json"],
            "_via_attributes": {"region": {"kind": {"options": {"1": "cat"}}}},
        },
        "via.json": via((RECT, {"kind": "1"}))["via.json"],
    },
    "VIA, CSV": json_table(
        {"#filename": "a.png", "region_shape_attributes": RECT, "region_attributes": {"k": "cat"}}
    ),
    "Label Studio, CSV": json_table({"image": "a.png", "label": [STUDIO_BOX]}),
    "Label Studio, no size": {"a.png": None, "tasks.json": studio_task("a.png", {})},
    "Label Studio, on Windows": {
        "a.png": None,
        "tasks.json": studio_task("/data/local-files/?d=Users%5Cme%5Ca.png"),
    },
    "Label Studio, two annotators": {
        "a.png": None,
        "min.json": [{"image": "a.png", "l": [box]} for box in (STUDIO_BOX | {"x": 0}, STUDIO_BOX)],
    },
    "csv, an id beside the name": table("id,name,class,x,y,w,h\n1,a.png,cat,10,5,20,20"),
    "csv, NaN for no box": table("image,class,x,y,w,h\na.png,cat,10,5,20,20\na.png,NA,NA,NaN,,"),
    "csv, a sample submission": table("a.png,10,5,30,25,cat")
    | {"b.png": None, "sample_submission.csv": "b.png,0,0,1,1,cat"},
    "yolo, decimal commas": yolo(LINE.replace(".", ",")),
    "yolo, commas between fields": yolo(LINE.replace(" ", ",")),
    "yolo, commas and spaces": yolo(LINE.replace(" ", ", ")),
    "yolo, a confidence": yolo(f"{LINE} 0.9"),
    "yolo, a confidence first": yolo(f"0 0.9{LINE[1:]}"),
    "yolo, a track first": yolo(f"0 17{LINE[1:]}"),
    "yolo, a confidence and then a polygon": yolo(f"0 0.9 {CORNERS}"),
    "yolo, a track": yolo(f"{LINE} 17"),
    "yolo, a confidence and a track": yolo(f"{LINE} 0.9 1"),
    "yolo, two fractions more": yolo(f"{LINE} 0.9 0.8"),
    "yolo, a repeated line": yolo(f"{LINE}\n{LINE}0\n"),
    "yolo, a box and then a polygon": yolo(f"{LINE} {CORNERS}"),
    "yolo, a polygon and a confidence": yolo(f"0 {CORNERS} 0.9"),
    "yolo, a triangle": yolo("0 0.125 0.125 0.375 0.625 0.125 0.625"),
    "yolo, the class as a word": yolo(f"Cat{LINE[1:]}"),
    "yolo, pose": yolo(f"{LINE} 0.2 0.2 2", "names: [cat]\nkpt_shape: [1, 3]"),
    "yolo, other keys": yolo(
        LINE, "names: [cat]\ntrain: images\ntrain_labels: labels\nval_size: 1"
    ),
    "yolo, a list of images": yolo(LINE, "names: [cat]\ntrain: [images/a.png]"),
    "yolo, a folder down": {
        f"set/{name.replace('data.', 'mine.')}": text for name, text in yolo(LINE).items()
    },
    "LabelImg": {"a.png": None, "b.png": None, "a.txt": LINE, "classes.txt": "cat\ndog\n"},
    "classes.txt aside": {"img/a.png": None, "txt/a.txt": LINE, "meta/classes.txt": "cat"},
    "Darknet": {
        "obj.names": "dog\ncat",
        "train.txt": "data/obj_train_data/a.png",
        "obj_train_data/a.png": None,
        "obj_train_data/a.txt": f"1{LINE[1:]}",
    },
    "KITTI": {
        "training/image_2/a.png": None,
        "training/image_3/a.png": None,
        "training/label_2/a.txt": KITTI,
    },
    "coco, bbox_mode": coco(bbox=[10, 5, 30, 25], bbox_mode=0),
    "coco, bbox_mode by name": coco(bbox=[10, 5, 30, 25], bbox_mode="BoxMode.XYXY_ABS"),
    "voc, declared encoding": {
        "a.png": None,
        "a.xml": ('<?xml version="1.0" encoding="GBK"?>' + voc_text(more="<f>图</f>")).encode(
            "gbk"
        ),
    },
    "labelme, drawn backwards": labelme(
        ("rectangle", [[30, 25], [10, 5]], {}), ("point", [[1, 1]], {})
    ),
    "labelme, a circle": labelme(("circle", [[20, 15], [26, 23]], {})),
    "labelme, a group": labelme(
        ("polygon", [[10, 5], [15, 5], [15, 9]], {"group_id": 0}),
        ("polygon", [[30, 25], [25, 25], [25, 20]], {"group_id": 0}),
    ),
    "VIA": via((RECT, {"remark": "x", "Label": "cat"})),
    "VIA, a checkbox": via((RECT, {"animal": {"cat": True, "dog": False}})),
    "CVAT": cvat('<box label="cat" xtl="10" ytl="5" xbr="30" ybr="25"/><tag label="day"/>'),
    "CVAT, an ellipse": cvat('<ellipse label="cat" cx="20" cy="15" rx="10" ry="10"/>'),
    "CVAT, a polygon": cvat('<polygon label="cat" points="10,5;30,5;30,25"/>'),
    "Label Studio": studio(PERCENT | {"rectanglelabels": ["cat"]}),
    "Label Studio, class apart": studio(PERCENT, PERCENT | {"labels": ["cat"]}),
    "Label Studio, turned": studio(
        PERCENT | {"x": 37.5, "rotation": 90, "rectanglelabels": ["cat"]}
    ),
    "Label Studio, JSON-MIN": {
        "a.png": None,
        "min.json": [{"image": "a.png", "l": [PERCENT | ORIGINAL | {"rectanglelabels": ["cat"]}]}],
    },
    "csv, Roboflow": table(
        "filename,width,height,class,xmin,ymin,xmax,ymax\n\na.png,80,40,cat,10,5,30,25"
    ),
    "csv, no header": table("a.png,10,5,30,25,cat\na.png,10,5,30,25,cat"),
    "csv, makesense": table("cat,10,5,20,20,a.png,80,40"),
    "csv, Kaggle": table('image_id,width,height,bbox,label\na,80,40,"[10.0, 5, 20, 20]",cat'),
    "csv, Open Images": table("ImageID,LabelName,XMin,XMax,YMin,YMax\na,cat,.125,.375,.125,.625"),
    "csv, a spreadsheet's": table(
        "\ufeffCats\r\n;;\r\nFile;Label;X;Y;W;H\r\na.png;cat;10,0;5;20;20"
    ),
    "Hugging Face": {
        "a.png": None,
        "metadata.jsonl": {
            "file_name": "a.png",
            "objects": {"bbox": [[10, 5, 20, 20]], "category": ["cat"]},
        },
    },
}


@pytest.mark.parametrize("kind", ONE_CAT)
def test_one_cat(tmp_path, kind):
    assert objects_of(read(write_files(tmp_path, ONE_CAT[kind]))) == {"a": [CAT]}


SECOND = "<bndbox><xmin>50</xmin><ymin>5</ymin><xmax>70</xmax><ymax>25</ymax></bndbox></object>"
TWO_OBJECTS = {
    "voc, in one element": ("cat", voc(voc_text().replace("</object>", SECOND))),
    "labelme, grouped boxes": (
        "cat",
        labelme(*(("rectangle", [[x, 5], [x + 20, 25]], {"group_id": 0}) for x in (10, 50))),
    ),
    "csv, an unknown header": (
        "dog",
        table("image,farm,pet,x,y,w,h\na.png,north,cat,10,5,20,20\na.png,north,dog,50,5,20,20"),
    ),
}


@pytest.mark.parametrize("kind", TWO_OBJECTS)
def test_two_objects_stay_two(tmp_path, kind):
    name, files = TWO_OBJECTS[kind]
    assert objects_of(read(write_files(tmp_path, files))) == {"a": [CAT, (name, 50, 5, 70, 25)]}


SPLIT = {
    "csv, a column": table("image,x,y,w,h,split\na.png,1,1,5,5,train\nb.png,1,1,5,5,valid")
    | {"b.png": None},
    "KITTI, whose test list is of other images": {
        **{f"{part}/image_2/{s}.png": None for part in ("training", "testing") for s in "ab"},
        **{f"training/label_2/{stem}.txt": KITTI for stem in "ab"},
        **{"ImageSets/train.txt": "a", "ImageSets/val.txt": "b", "ImageSets/test.txt": "a\nb"},
    },
    "masks, in train_masks": {
        **{"train_images/a.png": None, "train_masks/a.png": np.eye(40, 80, dtype="B")},
        **{"val_images/b.png": None, "val_masks/b.png": np.eye(40, 80, dtype="B")},
    },
}


@pytest.mark.parametrize("kind", SPLIT)
def test_splits_as_the_labels_have_them(tmp_path, kind):
    reading = read(write_files(tmp_path, SPLIT[kind]))
    found = {
        entry.rpartition(":")[2]: [record["image_id"] for record in records]
        for entry, records in reading.records.items()
    }
    assert found == {"train": ["a"], "val": ["b"]}


def test_a_photo_that_yolo_takes_as_empty_keeps_its_other_labels(tmp_path):
    files = yolo(LINE) | {"images/b.png": None, "Annotations/b.xml": voc_text()}
    train = discover(write_files(tmp_path, files), "boxes").splits["train"]
    assert [len(record["annotations"]) for record in load_data(train, [], "boxes").train] == [1, 1]


def test_label_studio_drops_brackets_from_the_names_of_uploads(tmp_path):
    files = {"my a (1).png": None, "t.json": studio_task("/data/upload/3/0a1b2c3d-my_a_1.png")}
    assert objects_of(read(write_files(tmp_path, files))) == {"my a (1)": [CAT]}


@pytest.mark.parametrize(
    ("files", "name"),
    [
        (yolo(LINE, "nc: 2\ntrain: images"), "0"),
        ({"a.png": None, "a.txt": f"7{LINE[1:]}"}, "7"),
        (table("image,label,x1,y1,x2,y2\na.png,3.0,10,5,30,25"), "3"),
        (table("a.png,10,5,30,25,3"), "3"),
        (via((RECT, {})), "object"),
        (table("image,xmin,ymin,xmax,ymax\na.png,10,5,30,25"), "object"),
    ],
)
def test_labels_without_class_names(tmp_path, files, name):
    assert objects_of(read(write_files(tmp_path, files))) == {"a": [(name, *CAT[1:])]}


def test_cvats_subsets_and_tracks(tmp_path):
    box = '<box frame="{}" outside="{}" xtl="10" ytl="5" xbr="30" ybr="25"/>'
    tracks = (
        f'<track label="cat" subset="Train">{box.format(0, 0)}{box.format(1, 1)}</track>'
        f'<track label="cat" subset="Validation">{box.format(2, 0)}</track>'
    )
    files = {f"images/frame_00000{n}.PNG": None for n in range(3)}
    reading = read(write_files(tmp_path, files | {"a.xml": f"<annotations>{tracks}</annotations>"}))
    assert objects_of(reading) == {"frame_000000": [CAT], "frame_000002": [CAT]}
    assert [entry.rpartition("::")[2] for entry in reading.records] == ["train", "val"]


def test_labelme_without_its_image_file(tmp_path):
    image = write_files(tmp_path, {"a.png": None}) / "a.png"
    encoded = base64.b64encode(image.read_bytes()).decode()
    files = labelme(("rectangle", [[10, 5], [30, 25]], {}), imageData=encoded)
    reading = read(write_files(tmp_path / "data", {"a.json": files["a.json"]}))
    assert objects_of(reading) == {"a": [CAT]}


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    return [write_files(tmp_path_factory.mktemp("export"), files) for files in ONE_CAT.values()]


@settings(max_examples=200)
@given(st.data())
def test_a_damaged_export_is_read_or_refused(exports, data):
    root = data.draw(st.sampled_from(exports))
    files = sorted(path for path in root.rglob("*.*") if path.suffix not in (".png", ".jpg"))
    path = data.draw(st.sampled_from(files))
    content = path.read_bytes()
    start = data.draw(st.integers(0, len(content)))
    insert = data.draw(
        st.sampled_from([b"", b"-", b"nan", b"1e999", b"null", b'"', b"\xff", b"\n"])
    )
    path.write_bytes(content[:start] + insert + content[start + data.draw(st.integers(0, 6)) :])
    try:
        with contextlib.suppress(UserError):
            for _, x0, y0, x1, y1 in objects_of(read(root, "any")).get("a", []):
                assert 0 <= x0 <= x1 <= 80 and 0 <= y0 <= y1 <= 40
    finally:
        path.write_bytes(content)
