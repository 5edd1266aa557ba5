import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask
from transformers import SamConfig, SamImageProcessor, SamModel

from detr_d2.data import masks
from detr_d2.files import read_json
from detr_d2.labelling.sam import Sam, windows
from tests.data.datasets.writers import read
from tests.tiny import TINY, edited, refusal, run

SIDE = 192


@pytest.fixture(scope="module")
def sam(tmp_path_factory):
    """The folder of a tiny random SAM."""
    torch.manual_seed(1)
    encoder = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    encoder |= {"output_channels": 32, "num_pos_feats": 16, "global_attn_indexes": [0]}
    config = SamConfig(
        vision_config=encoder | {"image_size": SIDE, "initializer_range": 0.1},
        prompt_encoder_config={"hidden_size": 32, "image_size": SIDE},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 16, "num_attention_heads": 2},
        initializer_range=0.3,
    )
    SamModel(config).save_pretrained(folder := tmp_path_factory.mktemp("sam"))
    return folder


@pytest.fixture
def boxes(scenes, tmp_path):
    """Three photos, of whose objects only the first has a mask."""
    shutil.copytree(scenes / "val", folder := tmp_path / "boxes")
    with edited(folder / "annotations.json") as content:
        del content["images"][3:]
        ids = [image["id"] for image in content["images"]]
        content["annotations"] = [a for a in content["annotations"] if a["image_id"] in ids]
        for item in content["annotations"][1:]:
            del item["segmentation"]
    return folder


@pytest.fixture
def encodings(monkeypatch):
    """An item for each image that SAM has encoded. Putting `stop` into it ends the next."""
    seen, encode = [], SamModel.get_image_embeddings

    def counted(model, pixels):
        if seen == ["stop", "image"]:
            raise KeyboardInterrupt
        seen.append("image")
        return encode(model, pixels)

    monkeypatch.setattr(SamModel, "get_image_embeddings", counted)
    return seen


def convert(boxes, sam, output):
    return "convert", boxes, "--masks-from-boxes", "--sam", sam, "--output", output


def test_boxes_become_a_mask_dataset_that_says_so(boxes, sam, tmp_path, capsys, encodings):
    training = TINY | {"MODEL.MASK_ON": True, "SOLVER.MAX_ITER": 1, "OUTPUT_DIR": tmp_path / "run"}
    assert "--masks-from-boxes" in refusal(capsys, "train", "--data", boxes, training)
    run(*convert(boxes, sam, output := tmp_path / "masks"))
    assert len(encodings) == 3
    before, after = (read_json(f / "annotations.json") for f in (boxes, output / "train"))
    assert after["annotations"][0]["segmentation"] == before["annotations"][0]["segmentation"]
    assert [a["bbox"] for a in after["annotations"]] == [a["bbox"] for a in before["annotations"]]
    assert (
        f"Model-labelled: {len(after['annotations']) - 1} masks"
        in (output / "README.txt").read_text()
    )
    run("convert", output, "--output", tmp_path / "copy", "--format", "yolo")
    assert (tmp_path / "copy/README.txt").read_text() == (output / "README.txt").read_text()
    capsys.readouterr()
    run("train", "--data", output, training)
    assert "are model-labelled" in capsys.readouterr().out


def test_it_goes_on_but_never_with_a_stale_mask(boxes, sam, tmp_path, encodings):
    run(*convert(boxes, sam, tmp_path / "whole"))
    for output in (tmp_path / "resumed", tmp_path / "moved"):
        encodings[:] = ["stop"]
        with pytest.raises(SystemExit):
            run(*convert(boxes, sam, output))
    encodings.clear()
    run(*convert(boxes, sam, tmp_path / "resumed"))
    assert len(encodings) == 2
    whole, resumed = (tmp_path / name / "train/annotations.json" for name in ("whole", "resumed"))
    assert whole.read_text() == resumed.read_text()
    assert not list((tmp_path / "resumed").glob(".partial*"))
    with edited(boxes / "annotations.json") as content:
        content["annotations"][1]["bbox"][2] -= 3
    run(*convert(boxes, sam, tmp_path / "moved"))
    assert len(encodings) == 2 + 3


def test_a_box_in_which_nothing_is_found_is_its_own_mask(boxes, sam, tmp_path, monkeypatch):
    empty = masks.encode(np.zeros((64, 96)))
    monkeypatch.setattr(Sam, "segment", lambda self, rgb, boxes: [empty] * len(boxes))
    run(*convert(boxes, sam, tmp_path / "masks"), "--format", "labelme")
    [records] = read(tmp_path / "masks", "masks").records.values()
    item = records[-1]["annotations"][0]
    x0, y0, x1, y1 = item["bbox"]
    assert masks.area(item["segmentation"]) == pytest.approx((x1 - x0) * (y1 - y0))


def test_the_masks_are_those_of_transformers_cut_to_the_box(sam):
    rgb = np.random.randint(256, size=(64, 96, 3), dtype=np.uint8)
    boxes = np.array([[10.0, 5, 60, 50], [40, 20, 96, 64]])
    ours = Sam(str(sam), torch.device("cpu")).segment(rgb, boxes)
    sizes = {"size": {"longest_edge": SIDE}, "pad_size": {"height": SIDE, "width": SIDE}}
    inputs = (processor := SamImageProcessor(**sizes))(rgb, return_tensors="pt")
    prompts = torch.tensor(2 * boxes[None]).float()
    logits = SamModel.from_pretrained(sam)(
        inputs.pixel_values, input_boxes=prompts, multimask_output=False
    ).pred_masks
    [theirs] = processor.post_process_masks(
        logits, inputs.original_sizes, inputs.reshaped_input_sizes
    )
    for rle, mask, (x0, y0, x1, y1) in zip(ours, theirs[:, 0], boxes.astype(int), strict=True):
        wanted = masks.encode_patch(mask[y0:y1, x0:x1].numpy(), x0, y0, 64, 96)
        assert 0.1 < masks.area(wanted) / ((x1 - x0) * (y1 - y0)) < 0.9
        assert coco_mask.iou([rle], [wanted], [0]) > 0.95


@given(st.integers(900, 20000), st.integers(900, 20000), st.integers(0, 99))
def test_each_box_lies_whole_in_one_window(height, width, seed):
    random = np.random.default_rng(seed)
    sides = random.integers(1, 600, (30, 2))
    corners = random.integers(0, (width, height) - sides + 1)
    boxes = np.hstack([corners, corners + sides])
    found = list(windows(boxes, height, width, 1024))
    assert sorted(index for _, members in found for index in members) == list(range(30))
    for window, members in found:
        assert (boxes[members, :2] >= window[:2]).all() and (boxes[members, 2:] <= window[2:]).all()
        assert window[2] <= width and window[3] <= height


def test_a_small_object_of_a_large_photo_is_seen_up_close(sam):
    rgb = np.random.randint(256, size=(600, 900, 3), dtype=np.uint8)
    model, box = Sam(str(sam), torch.device("cpu")), np.array([[870.0, 570, 890, 590]])
    [whole] = model.segment(rgb, box)
    [close] = model.segment(rgb[-SIDE:, -SIDE:], box - [900 - SIDE, 600 - SIDE] * 2)
    assert masks.area(whole) == masks.area(close) > 0
    assert np.array_equal(masks.decode(whole)[-SIDE:, -SIDE:], masks.decode(close))


def test_another_kind_of_model_is_refused(boxes, teacher, tmp_path, capsys):
    words = convert(boxes, teacher["MODEL.TEACHER.WEIGHTS"], tmp_path / "masks")
    assert "is dinov2, not sam" in refusal(capsys, *words)


def test_a_config_cannot_name_code(sam, tmp_path):
    shutil.copytree(sam, tmp_path / "sam")
    with edited(tmp_path / "sam/config.json") as content:
        content["vision_config"]["attn_implementation"] = "./no-such-kernel"
    model = Sam(str(tmp_path / "sam"), torch.device("cpu")).model
    assert model.config.vision_config._attn_implementation == "sdpa"
