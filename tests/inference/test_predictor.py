import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

from detr_d2 import Predictor, UserError
from detr_d2.data.images import read_image
from detr_d2.files import read_json
from tests.tiny import ROOT, refusal, run


@pytest.fixture
def photo(scenes):
    return min(scenes.glob("val/*.jpg"))


def boxes_of(output):
    return output["instances"].pred_boxes.tensor


def test_every_kind_of_input_alone_or_in_a_batch_gives_the_same(trained, photo, tmp_path):
    predictor = Predictor(trained("masks") / "model_final.pth", threshold=0, device="cpu")
    assert predictor.class_names == ["disc", "square", "triangle"]
    alone, rgb, exif = predictor(photo), read_image(photo), Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(rgb)).save(tmp_path / "turned.png", exif=exif)
    other = Image.new("L", (50, 170))
    batch = predictor([str(photo), other, rgb, Image.open(tmp_path / "turned.png")], "RGB")
    assert batch.pop(1)["instances"].pred_masks.shape == (10, 170, 50)
    for output in (*batch, predictor(rgb[:, :, ::-1], "BGR"), predictor(tmp_path / "turned.png")):
        torch.testing.assert_close(boxes_of(output), boxes_of(alone), atol=1e-3, rtol=0)
    assert not torch.allclose(boxes_of(predictor(rgb, "BGR")), boxes_of(alone), atol=1e-3, rtol=0)
    with pytest.raises(UserError, match="channel_order"):
        predictor(rgb)


def test_the_default_threshold_is_the_one_found_on_validation(trained):
    threshold = read_json(trained("boxes") / "inference/analysis.json")["threshold"]
    assert Predictor(trained("boxes") / "model_final.pth").threshold == threshold != 0.5


def most_overlap(output):
    return float(box_iou(boxes_of(output), boxes_of(output)).triu(1).max())


def test_an_object_is_shown_once_and_a_threshold_of_0_gives_the_whole_ranking(trained, photo):
    weights = trained("boxes") / "model_final.pth"
    everything = Predictor(weights, threshold=1e-6, one_per_object=False)(photo)
    predictor = Predictor(weights, threshold=1e-6)
    assert most_overlap(predictor(photo)) <= 0.5 < most_overlap(everything)
    assert torch.equal(boxes_of(predictor(photo))[0], boxes_of(everything)[0])
    ranking = predictor(photo, threshold=0)
    assert sorted(boxes_of(ranking).tolist()) == sorted(boxes_of(everything).tolist())
    default = Predictor(weights)
    is_shown = ranking["instances"].scores >= default.threshold
    assert torch.equal(boxes_of(ranking)[is_shown], boxes_of(default(photo)))


def test_scores_are_calibrated_and_evaluation_keeps_raw_scores(trained, scenes, photo):
    weights = trained("boxes") / "model_best.pth"
    raw = Predictor(weights, threshold=0, calibrated=False)(photo)["instances"].scores
    ranking = read_json(trained("boxes") / "inference/coco_instances_results.json")
    assert raw.tolist() == pytest.approx([entry["score"] for entry in ranking[:10]], abs=1e-4)

    analysis = read_json(trained("boxes") / "inference/analysis.json")
    photos = list(scenes.glob("val/*.jpg"))
    scores = torch.cat([one["instances"].scores for one in Predictor(weights)(photos)])
    assert len(scores) == analysis["right"] + analysis["wrong"]
    assert scores.min() >= analysis["threshold"]
    precision = analysis["right"] / len(scores)
    assert float(scores.mean()) == pytest.approx(precision, abs=0.1)
    assert float(raw[:3].mean()) != pytest.approx(precision, abs=0.1)


def test_a_checkpoint_of_format_1_keeps_its_duplicates_unless_asked():
    files = ROOT / "tests/checkpoint/format1"
    photo = min(files.glob("data/*.jpg"))
    counts = [
        len(
            Predictor(files / "boxes.pth", threshold=1e-6, one_per_object=asked)(photo)["instances"]
        )
        for asked in (None, False, True)
    ]
    assert counts[0] == counts[1] > counts[2]


def test_the_threshold_applies_to_panoptic_segments(trained, photo):
    weights = trained("panoptic") / "model_final.pth"
    assert Predictor(weights)(photo)["panoptic_seg"][1]
    assert not Predictor(weights, threshold=0.999)(photo)["panoptic_seg"][1]


def test_the_printed_anchors_are_overrides_that_work(scenes, capsys):
    import shlex

    from detr_d2.config.loading import load_config, pair_up

    run("anchors", scenes)
    lines = capsys.readouterr().out.splitlines()
    assert float(lines[3].split()[1]) > float(lines[2].split()[1])
    cfg = load_config("COCO-Detection/faster_rcnn_R_50_FPN_1x", pair_up(shlex.split(lines[-1])))
    assert np.shape(cfg.MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS) == (5, 3)
    assert "no anchors" in refusal(capsys, "anchors", scenes, "--config-file", "detr_r50")


@pytest.mark.parametrize("tile", [None, 48])
def test_a_threshold_for_one_call(trained, photo, tile):
    predictor = Predictor(trained("masks") / "model_final.pth", threshold=0, tile=tile)
    scores = predictor(photo)["instances"].scores
    threshold = float(scores[:3].mean())
    fewer = predictor(photo, threshold=threshold)["instances"]
    assert 0 < len(fewer) < len(scores) and torch.equal(fewer.scores, scores[scores >= threshold])
    assert len(predictor(photo)["instances"]) == len(scores)
    with pytest.raises(UserError, match="from 0 to 1"):
        predictor(photo, threshold=50)


def test_deep_pixels_reach_the_model_alike_in_every_form(trained, photo, tmp_path):
    overrides = {"INPUT.PIXEL_RANGE": (1000.0, 2020.0)}
    predictor = Predictor(trained("boxes") / "model_final.pth", threshold=0, overrides=overrides)
    rgb = read_image(photo) // 2  # its own levels would stretch it
    deep, path = rgb.astype(np.uint16) * 4 + 1000, tmp_path / "deep.png"
    cv2.imwrite(str(path), deep[:, :, ::-1])
    for image in (path, Image.open(path), deep, deep.astype(np.float32)):
        assert torch.equal(boxes_of(predictor(image, "RGB")), boxes_of(predictor(rgb, "RGB")))
    assert np.array_equal(predictor.read(Image.fromarray(deep[:, :, 0]))[:, :, 0], rgb[:, :, 0])


def test_a_folder_gives_an_output_for_each_readable_file(trained, photo, tmp_path, capsys):
    predictor = Predictor(trained("boxes") / "model_final.pth", threshold=0)
    capsys.readouterr()
    for name in ("a.jpg", "c.jpg"):
        shutil.copy(photo, tmp_path / name)
    (tmp_path / "b.jpg").write_text("no image")
    with pytest.warns(UserWarning, match="b.jpg"):
        outputs = predictor(tmp_path)
    assert [Path(output["file_name"]).name for output in outputs] == ["a.jpg", "c.jpg"]
    assert len(list(predictor.stream(str(photo)))) == 1
    with pytest.raises(UserError, match=r"b\.jpg"):
        predictor(tmp_path / "b.jpg")
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("task", ["masks", "panoptic"])
def test_draw_gives_the_picture_of_the_command(trained, photo, tmp_path, task):
    weights = trained(task) / "model_final.pth"
    run("predict", "--weights", weights, "--input", photo, "--output", tmp_path, "--threshold", 0)
    predictor, rgb = Predictor(weights, threshold=0), read_image(photo)
    picture = predictor.draw(predictor(photo))
    picture.save(tmp_path / "ours.jpg", quality=90)
    assert np.array_equal(read_image(tmp_path / "ours.jpg"), read_image(tmp_path / photo.name))
    assert not np.array_equal(picture, rgb)
    assert predictor.draw(predictor(rgb, "RGB"), rgb[:, :, ::-1], "BGR") == picture
    with pytest.raises(UserError, match="draw\\(output, image\\)"):
        predictor.draw(predictor(rgb, "RGB"))
