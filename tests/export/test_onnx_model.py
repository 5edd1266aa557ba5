import json
import re
from itertools import groupby

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from detr_d2 import Predictor, evaluate
from detr_d2.data.images import read_image
from detr_d2.export import onnx_model as export
from detr_d2.export.quantisation import open_exact_session
from detr_d2.files import read_json
from detr_d2.modeling.calibration import Calibration
from tests.tiny import ROOT, refusal, run

FORMAT_1 = ROOT / "tests/checkpoint/format1"


@pytest.fixture
def photo(scenes):
    return min(scenes.glob("val/*.jpg"))


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    """A folder with a panoptic model for 12-bit images, deep.pth, and its export, detr.onnx."""
    folder = tmp_path_factory.mktemp("exported")
    checkpoint = torch.load(trained("panoptic") / "model_final.pth", weights_only=True)
    checkpoint["detr_d2"]["config"]["INPUT.PIXEL_RANGE"] = [0.0, 4095.0]
    torch.save(checkpoint, folder / "deep.pth")
    paths = ["--weights", folder / "deep.pth", "--output", folder / "detr.onnx"]
    run("export", *paths, "--max-pool-kernel", 2)
    return folder


def with_boxes_for_stuff(weights):
    """As the graph has them."""
    predictor = Predictor(weights, threshold=0, device="cpu")
    predictor.model.is_thing = [True] * len(predictor.classes)
    return predictor


def checked_outputs(path, weights, photo, tolerance, open_session=onnxruntime.InferenceSession):
    session = open_session(path)
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"])[0] == "disc"
    assert b"detr_d2/modeling" not in path.read_bytes()
    outputs = session.run(None, {"images": np.stack([read_image(photo)] * 2)})
    found = with_boxes_for_stuff(weights)(photo)["instances"]
    gaps = np.abs(outputs[2][1][:, None] - found.pred_boxes.tensor[:5].numpy()).max(2)
    assert gaps.min(0).max() < tolerance
    return outputs


def test_export_agrees_with_the_predictor(exported, photo):
    *_, masks = checked_outputs(exported / "detr.onnx", exported / "deep.pth", photo, 0.01)
    nodes = onnx.load(exported / "detr.onnx").graph.node
    pools = [node for node in nodes if node.op_type == "MaxPool"]
    kernels = [a.ints for node in pools for a in node.attribute if a.name == "kernel_shape"]
    assert kernels == [[2, 2], [2, 2]] and masks.shape == (2, 10, 16, 24)
    assert not any(node.op_type == "QuantizeLinear" for node in nodes)


@pytest.mark.parametrize("symmetric", [False, True])
def test_int8_stays_close_and_suits_its_target(trained, photo, tmp_path, symmetric):
    weights, path = trained("boxes") / "model_final.pth", tmp_path / "detr.onnx"
    flags = ["--int8", photo.parent, *["--symmetric"] * symmetric]
    run("export", "--weights", weights, "--output", path, *flags)
    # The symmetric file is for TensorRT, whose sums never saturate. The other must suit any CPU.
    open_session = open_exact_session if symmetric else onnxruntime.InferenceSession
    checked_outputs(path, weights, photo, 3, open_session)
    model = onnx.load(path)
    assert {opset.version for opset in model.opset_import if not opset.domain} == {18}
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    nodes = [node for node in model.graph.node if node.op_type == "DequantizeLinear"]
    kernels = [values[node.input[0]] for node in nodes if np.ndim(values.get(node.input[0])) > 1]
    assert {kernel.ndim for kernel in kernels} == {2, 4}  # of linear layers and convolutions
    assert max(np.abs(kernel).max() for kernel in kernels) == (127 if symmetric else 64)
    zero_points = [values[node.input[2]] for node in nodes]
    assert all(zero.dtype == np.int8 and not zero.any() for zero in zero_points) == symmetric


@pytest.mark.parametrize("is_trained_here", [True, False])
def test_evaluation_the_predictor_and_the_graph_rank_alike(
    trained, scenes, tmp_path, is_trained_here
):
    """Export itself checks that the file agrees with `Deployed`."""
    weights, data = trained("boxes") / "model_final.pth", scenes
    if not is_trained_here:
        weights, data = FORMAT_1 / "boxes.pth", FORMAT_1 / "data"
    evaluate(weights, data, output=tmp_path)
    entries = read_json(tmp_path / "inference/coco_instances_results.json")
    predictor, unranked = (Predictor(weights, threshold=0, one_per_object=x) for x in (None, False))
    assert (predictor.calibration != Calibration()) == is_trained_here
    labels = max(data.rglob("annotations.json"))
    paths = {one["id"]: labels.with_name(one["file_name"]) for one in read_json(labels)["images"]}
    has_demoted = False
    for image_id, group in groupby(entries, lambda entry: entry["image_id"]):
        sample = predictor.prepare(read_image(paths[image_id]))
        pixels = sample["image"].permute(1, 2, 0)[None]
        found, raw = (one.run([sample])[0]["instances"] for one in (predictor, unranked))
        has_demoted |= not torch.equal(found.scores, raw.scores)
        evaluated = predictor.calibration(torch.tensor([entry["score"] for entry in group]))
        torch.testing.assert_close(evaluated, found.scores, atol=1e-4, rtol=0)
        scores, classes, boxes = (values[0] for values in export.Deployed(predictor)(pixels))
        boxes = boxes * sample["height"] / pixels.shape[1]
        expected = found.scores, found.pred_classes, found.pred_boxes.tensor
        torch.testing.assert_close((scores, classes, boxes), expected, atol=1e-3, rtol=0)
    assert has_demoted == is_trained_here


def test_an_export_that_disagrees_is_not_kept(trained, tmp_path, capsys, monkeypatch):
    trace = export._trace

    def trace_then_drift(deployed, path):
        trace(deployed, path)
        deployed.network.bbox_embed.layers[2].bias += 0.5

    monkeypatch.setattr(export, "_trace", trace_then_drift)
    command = [
        "export",
        "--weights",
        trained("boxes") / "model_final.pth",
        "--output",
        tmp_path / "a.onnx",
    ]
    assert "differs from PyTorch" in refusal(capsys, *command)
    assert not list(tmp_path.iterdir())


def test_the_documented_example_sees_what_the_predictor_sees(exported, photo, monkeypatch):
    monkeypatch.chdir(exported)
    bgra = cv2.cvtColor(cv2.resize(cv2.imread(str(photo)), (201, 128)), cv2.COLOR_BGR2BGRA)
    deep = bgra.astype(np.uint16) * 16
    deep[:, :195, 3], deep[:, 195:, 3] = 65535, 0
    cv2.imwrite("photo.png", deep)

    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/prediction.md").read_text(), re.S)
    names = {}
    exec(next(code for code in examples if "onnxruntime" in code), names)
    predictor = with_boxes_for_stuff("deep.pth")
    seen = predictor.prepare(predictor.read("photo.png"))["image"].permute(1, 2, 0)
    assert np.array_equal(names["image"], seen) and names["meta"]["pixel_range"] == [0, 4095]
    found = predictor("photo.png")["instances"]
    assert np.abs(names["boxes"][0] - found.pred_boxes.tensor[0].numpy()).max(1).min() < 0.05
