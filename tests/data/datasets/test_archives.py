import shutil
import zipfile
from pathlib import Path

import pytest

from detr_d2 import UserError
from detr_d2.data.datasets import archives
from detr_d2.data.datasets.discovery import discover
from detr_d2.data.datasets.reading import read_entries
from tests.data.datasets.writers import objects_of, read, write_coco, write_voc, write_yolo


@pytest.mark.parametrize("write", [write_coco, write_voc, write_yolo])
def test_a_zip_is_read_like_its_folder_even_once_the_cache_is_gone(tmp_path, own_cache, write):
    expected = objects_of(read(write(tmp_path / "plain/set")))
    archive = Path(shutil.make_archive(tmp_path / "download/export", "zip", tmp_path / "plain"))
    assert objects_of(read(archive.parent)) == expected
    splits = discover(archive, "boxes").splits
    shutil.rmtree(own_cache)
    assert objects_of(read_entries(splits["train"], splits["val"], "boxes")) == expected
    assert list(archive.parent.iterdir()) == [archive]


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize("name", ["../x.txt", "a\\..\\..\\x.txt"])
def test_nothing_is_written_above_the_zips_folder(tmp_path, own_cache, name):
    with pytest.raises(UserError, match="outside its folder"):
        discover(zipped(tmp_path / "a.zip", {name: "x"}), "boxes")
    assert not list(own_cache.rglob("x.txt"))


def test_an_absolute_name_stays_inside(tmp_path):
    folder = archives.unpack(zipped(tmp_path / "a.zip", {f"{tmp_path}/x.txt": "x"}))
    assert not (tmp_path / "x.txt").exists() and list(folder.rglob("x.txt"))


def test_a_zip_past_the_limit_is_refused_unopened(tmp_path, own_cache, monkeypatch):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 1000)
    with pytest.raises(UserError, match="unpacks to 1,000,000 bytes"):
        discover(zipped(tmp_path / "a.zip", {"zeros.txt": bytes(10**6)}), "boxes")
    assert not list(own_cache.rglob("zeros.txt"))


def test_a_download_that_was_cut_short(tmp_path):
    path = zipped(tmp_path / "a.zip", {"a.txt": "x"})
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(UserError, match="Download it again"):
        discover(path, "boxes")
