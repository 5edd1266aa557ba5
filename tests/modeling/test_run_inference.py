import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from detr_d2.config.loading import load_config
from detr_d2.modeling import meta_arch
from detr_d2.modeling.build import build_model
from detr_d2.modeling.inference import run_inference
from detr_d2.modeling.rle_masks import RleMasks
from tests.tiny import RESNET, sample, tiny_model

PANOPTIC = {"MODEL.MASK_ON": True, "MODEL.PANOPTIC_ON": True, "MODEL.DETR.PANOPTIC_THRESHOLD": 0.0}
MASK_RCNN = RESNET | {
    "MODEL.PIXEL_STD": [60] * 3,
    "MODEL.FPN.OUT_CHANNELS": 8,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 20,
    "MODEL.ROI_HEADS.NUM_CLASSES": 2,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 16,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 8,
    "TEST.DETECTIONS_PER_IMAGE": 10,
}


@pytest.fixture(params=["detr", "mask_rcnn"])
def model(request):
    if request.param == "detr":
        return tiny_model(PANOPTIC).eval()
    cfg = load_config("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x", MASK_RCNN)
    rcnn = build_model(cfg).eval()
    torch.nn.init.normal_(rcnn.roi_heads.mask_head.predictor.weight, std=10)
    return rcnn


def photo(height, width):
    return {"image": sample(64, 96, 0)["image"], "height": height, "width": width}


@torch.no_grad()
def test_rle_masks_are_the_dense_ones(model):
    samples = [photo(201, 299), {"image": sample(96, 64, 0)["image"]}]
    for one, output in zip(samples, run_inference(model, samples, rle_masks=True), strict=True):
        [plain] = model([one])
        compact, dense = output["instances"], plain["instances"]
        assert torch.equal(compact.pred_boxes.tensor, dense.pred_boxes.tensor)
        assert 0 < dense.pred_masks.float().mean() < 1
        assert (torch.stack(list(compact.pred_masks)) != dense.pred_masks).sum() <= 2  # rounding
        assert set(output) == set(plain) - {"sem_seg"}


def test_no_tensor_is_larger_than_one_map_of_the_photo(model):
    sizes = []

    class RecordSizes(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with RecordSizes():
        [output] = run_inference(model, [photo(2000, 3000)], rle_masks=True)
    assert [rle["size"] for rle in output["instances"].pred_masks.rles] == [[2000, 3000]] * 10
    assert sum(size >= 2000 * 3000 for size in sizes) == ("panoptic_seg" in output)
    assert max(sizes) <= 2000 * 3000


@torch.no_grad()
def test_a_threshold_holds_for_one_call(model):
    samples = [photo(64, 96)]
    scores = model(samples)[0]["instances"].scores
    [some] = run_inference(model, samples, rle_masks=False, threshold=float(scores[3:5].mean()))
    assert torch.equal(some["instances"].scores, scores[:4])
    [none] = run_inference(model, samples, rle_masks=True, threshold=1.0)
    assert none["instances"].pred_masks.rles == []
    assert not none.get("panoptic_seg", (None, []))[1]
    assert model(samples)[0]["instances"].pred_masks.shape == (10, 64, 96)


def test_hooks_and_an_overridden_forward_take_part(model):
    forward, seen = model.forward, []
    model.forward = lambda samples: [{"instances": forward(samples)[0]["instances"][:3]}]
    model.register_forward_hook(lambda *call: seen.append(call[2][0]["instances"].pred_masks))
    [output] = run_inference(model, [photo(100, 150)], rle_masks=True)
    assert isinstance(seen[0], RleMasks) and len(output["instances"]) == 3


@torch.no_grad()
def test_masks_that_a_model_must_have_dense_are_encoded_afterwards():
    model = build_model(load_config("COCO-PanopticSegmentation/panoptic_fpn_R_50_1x", MASK_RCNN))
    samples = [photo(100, 150)]
    [plain], [output] = model.eval()(samples), run_inference(model, samples, rle_masks=True)
    assert set(output) == {"instances", "panoptic_seg"}
    masks = output["instances"].pred_masks
    assert masks.rles == RleMasks.from_dense(plain["instances"].pred_masks).rles and len(masks)


@torch.no_grad()
def test_a_batch_of_mixed_sizes_comes_to_the_host_in_two_copies(monkeypatch):
    model, copies = tiny_model({"MODEL.MASK_ON": True}).eval(), []
    samples = [sample(64, 96, 0), sample(80, 64, 0), sample(64, 96, 0)]
    alone = [model([one])[0]["instances"] for one in samples]
    monkeypatch.setattr(meta_arch, "to_host", lambda parts: copies.append(parts) or parts)
    for output, expected in zip(run_inference(model, samples, rle_masks=False), alone, strict=True):
        torch.testing.assert_close(output["instances"].scores, expected.scores)
        assert output["instances"].pred_masks.shape == expected.pred_masks.shape
    assert len(copies) == 2
