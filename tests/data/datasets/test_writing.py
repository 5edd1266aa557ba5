import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from detr_d2 import UserError
from detr_d2.data import masks
from detr_d2.data.datasets.records import Category, clean_name, new_record
from detr_d2.data.datasets.writing import WRITABLE, write_dataset
from tests.data.datasets.writers import SIZE, read, write_image

WIDTH, HEIGHT = SIZE


@st.composite
def annotations(draw, classes):
    x, y = draw(st.integers(0, WIDTH - 9)), draw(st.integers(0, HEIGHT - 9))
    item = {"category_id": draw(st.integers(0, classes - 1)), "iscrowd": 0}
    kind = draw(st.sampled_from(["box", "polygon", "parts", "pixels"]))
    if kind == "box":
        return item | {"bbox": [x + 0.25, y, x + draw(st.floats(2, 9)), y + 9]}
    if kind == "pixels":
        patch = draw(arrays(bool, (9, 9)).filter(lambda patch: patch.sum() > 3))
        shape = masks.encode_patch(patch, x, y, HEIGHT, WIDTH)
    elif kind == "polygon":
        shape = [np.array([[0.0, 0], [9, 1], [4, 9]]) + np.array([x, y])]
    else:
        square = np.array([[0.0, 0], [3, 0], [3, 3], [0, 3]]) + np.array([x, y])
        shape = [square, square + 5]
    return item | {"bbox": masks.bounds(shape), "segmentation": shape}


@st.composite
def datasets(draw):
    text = st.text("ab 1#:,<&\"'é木=", min_size=1, max_size=5).map(clean_name).filter(bool)
    names = draw(st.lists(text, min_size=1, max_size=3, unique=True))
    objects = st.lists(annotations(len(names)), max_size=3, unique_by=lambda a: a["bbox"][1])
    return names, [draw(objects.filter(bool)), *draw(st.lists(objects, max_size=2))]


@pytest.mark.parametrize("format_name", WRITABLE)
@settings(max_examples=25)
@given(datasets())
def test_what_is_written_is_read_back(format_name, dataset):
    names, images = dataset
    with tempfile.TemporaryDirectory() as scratch:
        records = []
        for number, objects in enumerate(images):
            write_image(path := Path(scratch, str(number), "é #1%20.png"))
            records.append(new_record(str(path), "test", objects, SIZE))
        classes = [Category(7 * index, name) for index, name in enumerate(names)]
        output = Path(scratch, "output")
        write_dataset(output, format_name, classes, {"train": records, "val": records[:1]})
        reading = read(output, "any")
    train, val = reading.records.values()
    for record, objects in zip(train + val, images + images[:1], strict=True):
        for found, item in zip(record["annotations"], objects, strict=True):
            assert reading.classes[found["category_id"]].name == names[item["category_id"]]
            assert found["bbox"] == pytest.approx(item["bbox"], abs=0.01)
            assert ("segmentation" in found) == ("segmentation" in item)
            if "segmentation" in item:
                got, wanted = (
                    masks.to_rle(a["segmentation"], HEIGHT, WIDTH) for a in (found, item)
                )
                wrong_pixels = (masks.decode(got) != masks.decode(wanted)).sum()
                assert wrong_pixels <= (2 if format_name == "yolo" else 0)


def test_predictions_are_not_labels_in_label_studio_until_submitted(tmp_path):
    write_image(tmp_path / "a.jpg")
    found = [{"bbox": [10, 5, 30, 25], "category_id": 0, "iscrowd": 0, "score": 0.75}]
    records = [new_record(str(tmp_path / "a.jpg"), "model", found, SIZE) | {"is_predicted": True}]
    write_dataset(tmp_path / "out", "labelstudio", [Category(0, "cat")], {"": records})
    [task] = json.loads((tmp_path / "out/tasks.json").read_text())
    assert task["predictions"][0]["result"][0]["score"] == 0.75
    assert (tmp_path / "out/images/a.jpg").exists()
    # As Label Studio exports a task that nobody has opened.
    (tmp_path / "out/tasks.json").write_text(json.dumps([task | {"id": 1, "annotations": []}]))
    with pytest.raises(UserError, match="no labelled images"):
        read(tmp_path / "out")
