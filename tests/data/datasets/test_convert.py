import numpy as np
import pytest
from pycocotools.coco import COCO

from detr_d2.data.datasets.writing import WRITABLE
from tests.data.datasets.writers import objects_of, read, write_coco
from tests.tiny import refusal, run


@pytest.mark.parametrize("format_name", WRITABLE)
def test_convert_writes_what_training_sees(scenes, tmp_path, format_name):
    run("convert", scenes, "--output", tmp_path / "copy", "--format", format_name)
    assert objects_of(read(tmp_path / "copy", "masks")) == objects_of(read(scenes, "masks"))


def test_pycocotools_reads_the_coco_output(scenes, tmp_path):
    run("convert", scenes, "--output", tmp_path, "--format", "coco")
    ours, original = COCO(tmp_path / "val/annotations.json"), COCO(scenes / "val/annotations.json")
    for found, item in zip(ours.anns.values(), original.anns.values(), strict=True):
        assert found["category_id"] == item["category_id"]
        assert np.array_equal(ours.annToMask(found), original.annToMask(item))
    assert all((tmp_path / "val" / image["file_name"]).exists() for image in ours.imgs.values())


def test_convert_takes_the_choice_of_classes(scenes, tmp_path):
    name = read(scenes).classes[0].name
    choice = {"DATASETS.RENAME_CLASSES": [f"{name}=thing"], "DATASETS.KEEP_CLASSES": ["thing"]}
    run("convert", scenes, "--output", tmp_path, "--format", "yolo", choice)
    assert [category.name for category in read(tmp_path).classes] == ["thing"]


def test_convert_never_overwrites(scenes, tmp_path, capsys):
    (tmp_path / "data.yaml").write_text("mine")
    assert "is in use" in refusal(
        capsys, "convert", scenes, "--output", tmp_path, "--format", "yolo"
    )
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_convert_joins_datasets(scenes, tmp_path):
    sources = [scenes / "train", "--data", scenes / "val"]
    run("convert", *sources, "--output", tmp_path, "--format", "labelme")
    assert objects_of(read(tmp_path)) == objects_of(read(scenes))


def test_convert_makes_no_split_and_names_what_it_leaves_out(tmp_path, capsys):
    (write_coco(tmp_path / "data") / "train/c.jpg").unlink()
    run("convert", tmp_path / "data/train", "--output", tmp_path / "copy", "--format", "yolo")
    assert "c.jpg is missing" in capsys.readouterr().out
    assert [len(records) for records in read(tmp_path / "copy").records.values()] == [2]
