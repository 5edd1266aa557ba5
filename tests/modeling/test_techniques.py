import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchvision.ops import batched_nms

from detr_d2.config.loading import load_config
from detr_d2.modeling.build import build_model
from detr_d2.modeling.techniques.anchor_fitting import best_ious, cluster_shapes, refine_anchors
from detr_d2.modeling.techniques.center_nms import center_nms
from detr_d2.modeling.techniques.small_pools import pool_chain
from tests.tiny import RESNET, detections, sample, tiny_model


@given(
    st.integers(3, 9), st.integers(1, 3), st.integers(0, 4), st.integers(2, 4), st.integers(9, 20)
)
def test_a_chain_of_small_pools_equals_the_large_one(kernel, stride, padding, limit, side):
    pool = nn.MaxPool2d(kernel, stride, min(padding, kernel // 2))
    chain, x = pool_chain(pool, limit), torch.randn(1, 2, side, side + 3) - 2
    assert max(max(link.kernel_size) for link in chain) <= limit
    assert torch.equal(chain(x), pool(x))


def test_the_stem_is_split_too():
    plain, split = tiny_model(), tiny_model({"MODEL.MAX_POOL_KERNEL": 2})
    split.load_state_dict(plain.state_dict())
    assert [m.kernel_size for m in split.modules() if isinstance(m, nn.MaxPool2d)] == [(2, 2)] * 2
    x = torch.randn(1, 3, 67, 90)
    assert torch.equal(split.network.backbone(x)["res5"], plain.network.backbone(x)["res5"])


def test_feature_erasing_zeroes_one_rectangle_for_the_whole_batch_in_training_only():
    settings = {"MODEL.FEATURE_ERASING.PROB": 1, "MODEL.FEATURE_ERASING.SIZE": (0.5, 0.25)}
    backbone, x = tiny_model(settings).network.backbone, torch.randn(3, 3, 256, 256)
    places = set()
    for _ in range(6):
        erased = (backbone(x)["res5"] == 0).all(1)
        assert (erased == erased[0]).all()
        assert (erased[0].any(1).sum(), erased[0].any(0).sum(), erased[0].sum()) == (4, 2, 8)
        places.add(int(erased[0].flatten().byte().argmax()))
    assert len(places) > 1
    assert not (backbone.eval()(x)["res5"] == 0).all(1).any()


def test_center_nms_spares_an_occluded_neighbour_but_not_a_duplicate():
    boxes = [[0, 0, 40, 40], [1, 1, 42, 41], [10, 0, 50, 40], [0, 0, 40, 40]]
    found = detections(boxes, [0.9, 0.8, 0.7, 0.6], [0, 0, 0, 1])
    assert center_nms(found, 0.5, 0.1).scores.tolist() == pytest.approx([0.9, 0.7, 0.6])
    assert center_nms(found, 0.5, 1.0).scores.tolist() == pytest.approx([0.9, 0.6])


@pytest.mark.parametrize("count", [0, 1, 700])
def test_center_nms_at_any_distance_is_ordinary_nms(count):
    corners = torch.rand(count, 2) * 60
    boxes = torch.cat([corners, corners + 10 + torch.rand(count, 2) * 20], 1)
    found = detections(
        boxes.tolist(), torch.rand(count).tolist(), torch.randint(2, (count,)).tolist()
    )
    expected = found.scores[batched_nms(boxes, found.scores, found.pred_classes, 0.5)]
    assert torch.equal(center_nms(found, 0.5, 1.0).scores, expected)


@torch.no_grad()
def test_center_nms_replaces_a_stock_models_own():
    from torchvision.ops import box_iou

    settings = RESNET | {"MODEL.RETINANET.SCORE_THRESH_TEST": 0, "MODEL.RETINANET.NUM_CLASSES": 1}
    overlaps = []
    for enabled in (False, True):
        torch.manual_seed(0)
        cfg = load_config(
            "COCO-Detection/retinanet_R_50_FPN_1x", settings | {"MODEL.PIXEL_STD": [60] * 3}
        )
        cfg.TEST.CENTER_NMS.ENABLED, cfg.TEST.CENTER_NMS.DISTANCE = enabled, 0.02
        cfg.MODEL.ANCHOR_GENERATOR.SIZES = [[24.0]]
        boxes = build_model(cfg).eval()([sample(128, 128, 0)])[0]["instances"].pred_boxes.tensor
        boxes = boxes[(boxes > 0).all(1) & (boxes < 128).all(1)]  # clipping comes after NMS
        overlaps.append(box_iou(boxes, boxes).fill_diagonal_(0).max())
    assert overlaps[0] <= 0.5 < overlaps[1]


def test_anchors_move_only_near_clusters():
    rng = np.random.default_rng(0)
    shapes = np.repeat([[20.0, 80], [150, 150]], 200, axis=0) * rng.uniform(0.95, 1.05, (400, 2))
    assert np.allclose(
        sorted(cluster_shapes(shapes, 2).tolist()), [[20, 80], [150, 150]], rtol=0.03
    )
    sizes, ratios = [[32], [64], [128], [256], [512]], [[0.5, 1.0, 2.0]] * 5
    new_sizes, new_ratios = refine_anchors(shapes, sizes, ratios, 2)
    assert (
        best_ious(shapes, sizes, ratios).mean()
        < 0.7
        < 0.9
        < best_ious(shapes, new_sizes, new_ratios).mean()
    )
    assert [new_sizes[i] for i in (1, 3, 4)] == [[64], [256], [512]]
    assert new_ratios[0][:2] == [0.5, 1.0] and new_ratios[3] == ratios[3]
