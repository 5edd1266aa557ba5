import shutil

import pytest

from detr_d2.data.scenes import write_scenes
from tests.data.datasets.writers import read
from tests.tiny import edited


@pytest.mark.parametrize("namesakes", [2, 6])
def test_a_path_that_exists_beats_a_namesake_near_the_labels(tmp_path, namesakes):
    write_scenes(tmp_path / "shoot", 6, seed=0, size=(64, 96))
    write_scenes(tmp_path / "later", 6, seed=1, size=(64, 96), labels=False)
    photos, others = (sorted(tmp_path.glob(f"{name}/*.jpg")) for name in ("shoot", "later"))
    for folder in ("work/labels", "work/other"):
        (tmp_path / folder).mkdir(parents=True)
    for photo, other in zip(photos[:namesakes], others, strict=False):
        shutil.copy(other, tmp_path / "work/other" / photo.name)
    labels = tmp_path / "work/labels/annotations.json"
    shutil.copy(tmp_path / "shoot/annotations.json", labels)
    with edited(labels) as content:
        for image in content["images"]:
            image["file_name"] = str(tmp_path / "shoot" / image["file_name"])
    (records,) = read(labels, "boxes").records.values()
    assert [record["file_name"] for record in records] == list(map(str, photos))
