"""Label files that could be misread end in a message."""

import pytest

from detr_d2 import UserError
from detr_d2.data.datasets import parsing
from tests.data.datasets.tool_files import LINE, RECT, coco, darknet, table, via, yolo
from tests.data.datasets.writers import (
    read,
    voc_text,
    write_files,
)

POSE = "\n".join(f"0 0.5 0.5 0.4 0.{n} 0.4 0.45 0.6 0.45 0.5 0.55" for n in (3, 4, 5))
REFUSED = {
    "has an empty line among its classes": darknet("dog\n\ncat\nbird"),
    "the right list of classes": {"a.png": None, "a.txt": LINE, "x.names": "x", "y.names": "y"},
    "looks like several boxes": yolo(f"{LINE} 1{LINE[1:]}"),
    "Add a header line": table("a.png,50,25,10,10,cat"),
    "its last column may not be the class": table("a.png,0,10,5,30,25"),
    "last column may not be": table("a.png,10,5,30,25,0.93"),
    "column may not be": table("".join(f"a.png,0,10,5,30,{height}\n" for height in (7, 8, 9))),
    "its confidence before or after the box": yolo("0 0.6 0.5 0.5 0.4 0.4"),
    "columns pet, coat could be the class": table(
        "image,pet,coat,x,y,w,h\na.png,cat,red,1,1,5,5\na.png,dog,tan,9,1,5,5"
    ),
    r"mask_1\.png: not used, as a mask must be": {"img_1.png": None, "masks/mask_1.png": None},
    "kpt_shape": yolo(f"{LINE} 0.2 0.2 2 0.3 0.3 1"),
    "with keypoints": yolo(POSE),
    "line 2 could be a triangle or a box": yolo(f"{LINE}\n1{LINE[1:]} 0.9 0.8"),
    "from 0 to 1, where this format has pixels": coco(bbox=[0.1, 0.1, 0.3, 0.5]),
    "being misread": table("image,x,y,w,h" + "".join(f"\na.png,5{n},5,70,30" for n in range(3))),
    r"a\.txt is not UTF-8": yolo(LINE.encode("utf-16")),
    r"data\.yaml is not UTF-8": yolo(LINE, "names: [café]".encode("cp1252")),
    r"a\.xml is not UTF-8": {"a.png": None, "a.xml": voc_text("café").encode("cp1252")},
    r"b\.xml is not well-formed": {"a.png": None, "a.xml": voc_text(), "b.png": None, "b.xml": ""},
    "the class name is ''": table("image,class,x1,y1,x2,y2\na.png,,10,5,30,25"),
    "may or may not group thousands": table("image;x1;y1;x2;y2\na.png;1,250;5;30;25"),
    "'colour', 'kind' could be the class": via((RECT, {"colour": "red", "kind": "cat"})),
    r"(?s)can: labelme.*KITTI.*x\.tfrecord": {"a.png": None, "x.tfrecord": b"\1"},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_read_rightly_is_refused(tmp_path, cause):
    with pytest.raises(UserError, match=cause) as refusal:
        read(write_files(tmp_path, REFUSED[cause]))
    assert "codec" not in str(refusal.value)


def test_a_label_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(parsing, "MAX_LABEL_BYTES", 100)
    with pytest.raises(UserError, match=r"labels\.json is larger than"):
        read(write_files(tmp_path, coco()))
