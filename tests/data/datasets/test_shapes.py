"""Polygons, masks, crowds and turned boxes, as each tool writes them."""

import json
import math

import numpy as np
import pytest
from PIL import Image

from tests.data.datasets.tool_files import CORNERS, coco, cvat, labelme, table, voc
from tests.data.datasets.writers import (
    coco_content,
    masks_of,
    objects_of,
    read,
    write_files,
)

OUTLINE = [10, 5, 30, 5, 30, 25, 10, 25]
OUTLINED = {
    "coco, from 0 to 1": coco(segmentation=[list(map(float, CORNERS.split()))]),
    "X-AnyLabeling": labelme(("quadrilateral", np.reshape(OUTLINE, (4, 2)).tolist(), {})),
    "Hugging Face": {
        "a.png": None,
        "metadata.jsonl": {
            "file_name": "a.png",
            "objects": {"bbox": [[10, 5, 20, 20]], "segmentation": [[OUTLINE]]},
        },
    },
}


@pytest.mark.parametrize("kind", OUTLINED)
def test_a_polygon_fills_its_box(tmp_path, kind):
    [mask] = masks_of(read(write_files(tmp_path, OUTLINED[kind]), "masks"))
    assert mask[5:25, 10:30].all() and mask.sum() == 400


CROWDS = {
    "csv": table("image,x,y,w,h,IsGroupOf\na.png,1,1,5,5,0\na.png,9,1,5,5,1"),
    "Hugging Face": {
        "a.png": None,
        "metadata.jsonl": {
            "file_name": "a.png",
            "objects": {"bbox": [[1, 1, 5, 5], [9, 1, 5, 5]], "iscrowd": [0, 1]},
        },
    },
}


@pytest.mark.parametrize("kind", CROWDS)
def test_crowds_stay_crowds(tmp_path, kind):
    [[record]] = read(write_files(tmp_path, CROWDS[kind])).records.values()
    assert [item["iscrowd"] for item in record["annotations"]] == [0, 1]


TURNED = {
    "roLabelImg": voc(
        "<annotation><object><name>cat</name><robndbox><cx>30</cx><cy>20</cy><w>20</w><h>10</h>"
        "<angle>0.523599</angle></robndbox></object></annotation>"
    ),
    "coco": coco(bbox=[20, 15, 20, 10], attributes={"rotation": 30.0}),
    "CVAT": cvat('<box label="cat" xtl="20" ytl="15" xbr="40" ybr="25" rotation="30"/>'),
}


@pytest.mark.parametrize("kind", TURNED)
def test_a_turned_box_gets_the_box_around_it(tmp_path, kind):
    across, down = 10 * math.sqrt(0.75) + 2.5, 5 + 5 * math.sqrt(0.75)
    [(_, *box)] = objects_of(read(write_files(tmp_path, TURNED[kind])))["a"]
    assert box == pytest.approx([30 - across, 20 - down, 30 + across, 20 + down], abs=0.01)


def test_cvats_masks_run_row_by_row_within_their_box(tmp_path):
    shape = '<mask label="cat" rle="1, 2, 1, 1, 1" left="10" top="5" width="3" height="2"/>'
    [mask] = masks_of(read(write_files(tmp_path, cvat(shape)), "masks"))
    assert np.argwhere(mask).tolist() == [[5, 11], [5, 12], [6, 11]]


def test_via_1_as_detectron2s_tutorial_has_it(tmp_path):
    shape = {"name": "polygon", "all_points_x": [10, 30, 30, 10], "all_points_y": [5, 5, 25, 25]}
    regions = {"0": {"shape_attributes": shape, "region_attributes": {}}}
    files = {
        "a.png": None,
        "via_region_data.json": {"k": {"filename": "a.png", "regions": regions}},
    }
    [mask] = masks_of(read(write_files(tmp_path, files), "masks"))
    assert mask[5:25, 10:30].all() and mask.sum() == 400


@pytest.mark.parametrize("task", ["boxes", "any"])
def test_label_studios_coco_export_of_a_rotated_photo(tmp_path, task):
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", (80, 40)).save(tmp_path / "a.jpg", exif=exif)
    content = coco_content({"a": [(0, 5, 50, 30, 70), (1, 10, 25, 60, 35)]})
    # The same place as the rectangle, in percent of the declared 80x40.
    content["annotations"][1]["segmentation"] = [[10, 25, 60, 25, 60, 35]]
    content["info"] = {"contributor": "Label Studio"}
    (tmp_path / "result.json").write_text(json.dumps(content))
    assert [item[1:] for item in objects_of(read(tmp_path, task))["a"]] == [(5, 50, 30, 70)] * 2
