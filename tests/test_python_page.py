"""Runs the examples of docs/python.md as they are written, on tiny models."""

import re
import shutil
import sys
from types import SimpleNamespace

import cv2
from detectron2.config import CfgNode

from detr_d2 import api
from detr_d2.config.loading import update
from detr_d2.data.scenes import write_scenes
from tests.tiny import ROOT, SIMCLR, TINY


def test_the_examples_run(scenes, trained, tmp_path, monkeypatch, capsys):
    start = trained("boxes") / "model_final.pth"
    shutil.copytree(scenes, tmp_path / "my_dataset")
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    write_scenes(tmp_path / "my_dataset/test", 4, seed=3, size=(64, 96), layout=197)
    write_scenes(tmp_path / "photos", 8, seed=4, size=(64, 96), labels=False)
    shutil.copy(min(scenes.glob("val/*.jpg")), tmp_path / "photo.jpg")
    monkeypatch.chdir(tmp_path)

    load, merge, logged = api.load_config, CfgNode.merge_from_file, []
    detector = TINY | {"MODEL.BASE_WEIGHTS": start}

    def load_tiny(name):
        return load(name, SIMCLR | {"MODEL.WEIGHTS": start} if "simclr" in name else detector)

    frames = iter([(True, cv2.imread("photo.jpg")), (False, None)])
    mlflow = SimpleNamespace(log_metrics=lambda values, step: logged.append(values))
    monkeypatch.setattr(api, "load_config", load_tiny)
    monkeypatch.setattr(CfgNode, "merge_from_file", lambda c, f: (merge(c, f), update(c, detector)))
    monkeypatch.setattr(cv2, "VideoCapture", lambda _: SimpleNamespace(read=frames.__next__))
    monkeypatch.setitem(sys.modules, "mlflow", mlflow)

    names = {}
    capsys.readouterr()
    for example in re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/python.md").read_text()):
        exec(example, names)
    assert names["run"].results["bbox"]["AP50"] > 10 and names["results"]["bbox"]["AP50"] > 10
    assert len(names["detections"]) == len(names["found"]) > 0
    assert (names["picture"] != names["rgb"]).any() and (tmp_path / "latest.jpg").exists()
    assert "bbox/AP" in logged[-1] and len(capsys.readouterr().out.splitlines()) == 2 + 4
