import copy

import pytest
import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops

from detr_d2 import UserError
from detr_d2.device import autocast
from detr_d2.modeling import mask_upsampling
from detr_d2.modeling.batch import pad_images
from detr_d2.modeling.boxes import box_cxcywh_to_xyxy, generalized_box_iou
from detr_d2.modeling.class_terms import IouAwareTerms, SoftmaxTerms
from detr_d2.modeling.folding import FoldedConv2d
from detr_d2.modeling.heads.region_head import RegionHead
from detr_d2.modeling.panoptic import merge_masks, semantic_map
from detr_d2.modeling.transformer import TransformerDecoderLayer, TransformerEncoderLayer
from tests.tiny import sample, tiny_model

MASKS = {"MODEL.MASK_ON": True, "MODEL.DETR.DROPOUT": 0}
MASKS |= {"MODEL.DETR.MASK_BOX_PRIOR": True, "MODEL.DETR.REGION_HEAD": True}


@given(st.integers(0, 1000))
def test_giou_is_torchvisions(seed):
    first, second = box_cxcywh_to_xyxy(
        torch.rand(2, 5, 4, generator=torch.manual_seed(seed)) + 0.01
    )
    expected = ops.generalized_box_iou(first, second)
    torch.testing.assert_close(generalized_box_iou(first[:, None], second), expected)


@pytest.mark.parametrize("pre_norm", [False, True])
@torch.no_grad()
def test_layers_without_positions_are_torchs(pre_norm):
    from detr_d2.checkpoint.convert.names import translate

    x, memory = torch.randn(2, 5, 16), torch.randn(2, 7, 16)
    options = {"dropout": 0.0, "batch_first": True, "norm_first": pre_norm}
    for side, kind, own, inputs, own_inputs in [
        (
            "encoder",
            torch.nn.TransformerEncoderLayer,
            TransformerEncoderLayer,
            [x],
            [x, 0 * x, None],
        ),
        (
            "decoder",
            torch.nn.TransformerDecoderLayer,
            TransformerDecoderLayer,
            [x, memory],
            [x, 0 * x, memory, memory, None],
        ),
    ]:
        theirs, ours = kind(16, 4, 32, **options), own(16, 4, 32, 0.0, pre_norm)
        for parameter in theirs.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
        official = theirs.state_dict(prefix=f"transformer.{side}.layers.0.")
        ours.load_state_dict({k.split(".", 4)[4]: v for k, v in translate(official).items()})
        torch.testing.assert_close(ours(*own_inputs), theirs(*inputs))


@pytest.mark.parametrize("class_loss", ["softmax", "iou_aware"])
def test_an_empty_batch_gives_every_parameter_a_finite_gradient(class_loss):
    model = tiny_model(MASKS | {"MODEL.DETR.CLASS_LOSS": class_loss})
    sum(model([sample(64, 64, 0), sample(48, 80, 0)]).values()).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


def test_iou_aware_loss_is_least_at_a_score_that_follows_the_iou():
    margins = torch.linspace(-4, 6, 200)
    logits = torch.stack([margins, 0 * margins], -1)[None, None].requires_grad_()
    labels = torch.zeros(1, 1, 200, dtype=torch.long)
    for iou in (0.3, 0.9):
        losses = IouAwareTerms().losses(logits, labels, torch.full((1, 1, 200), iou))
        slopes = torch.autograd.grad(losses.sum(), logits)[0][0, 0, :, 0]
        assert margins[(slopes < 0).sum()].sigmoid() == pytest.approx(iou, abs=0.02)


def test_more_objects_than_queries_is_an_error():
    with pytest.raises(UserError, match="NUM_OBJECT_QUERIES"):
        tiny_model()([sample(64, 64, 11)])


def test_non_finite_outputs_give_a_non_finite_loss_in_training_and_a_message_after():
    model = tiny_model()
    model.network.query_embed.weight.data[0] = torch.nan
    assert not sum(model([sample(64, 64, 2)]).values()).isfinite()
    with pytest.raises(UserError, match="not finite"):
        model.eval()([sample(64, 64, 0)])


def test_bf16_keeps_boxes_and_losses_in_fp32_and_near_the_exact_ones():
    model, samples = tiny_model(MASKS), [sample(64, 96, 3), sample(80, 64, 1)]
    exact = model(samples)
    with autocast(model.device, torch.bfloat16):
        reduced = model(samples)
        assert model.network(samples[0]["image"][None]).boxes.dtype == torch.float32
    for name, value in reduced.items():
        assert value.dtype == torch.float32
        assert value.item() == pytest.approx(exact[name].item(), rel=0.1)


@torch.no_grad()
def test_masks_do_not_depend_on_the_batch_the_threshold_or_the_chunks(monkeypatch):
    model = tiny_model(MASKS).eval()
    samples = [sample(64, 96, 0) | {"height": 130, "width": 190}, sample(128, 64, 0)]
    together = model(samples)[0]["instances"]
    assert together.pred_masks.shape == (10, 130, 190)
    assert 0 < together.pred_masks.float().mean() < 1
    model.score_threshold = float(together.scores[4])
    monkeypatch.setitem(mask_upsampling._CHUNK_PIXELS, "cpu", 1)
    alone = model(samples[:1])[0]["instances"]
    assert torch.equal(alone.pred_boxes.tensor, together.pred_boxes.tensor[:5])
    assert (alone.pred_masks != together.pred_masks[:5]).float().mean() < 1e-4


def test_a_frozen_detector_is_in_eval_mode_and_keeps_no_gradients():
    model = tiny_model({"MODEL.MASK_ON": True, "MODEL.DETR.FROZEN_WEIGHTS": "given"}).train()
    samples = [sample(64, 64, 2)]
    losses = model(samples)
    assert losses["loss_ce"] == model(samples)["loss_ce"]  # no dropout
    assert not losses["loss_ce"].requires_grad
    sum(losses.values()).backward()
    assert {n.split(".")[1] for n, p in model.named_parameters() if p.grad is not None} == {
        "mask_head"
    }


def test_dc5_dilates_as_the_official_model():
    backbone = tiny_model({"MODEL.RESNETS.RES5_DILATION": 2}).network.backbone
    assert [block.conv2.dilation[0] for block in backbone.res5] == [1, 2, 2]
    assert backbone(torch.zeros(1, 3, 64, 64))["res5"].shape[2:] == (4, 4)


def test_another_backbone():
    levels = ["res2", "res3", "res4", "res5"]
    model = tiny_model(
        MASKS
        | {
            "MODEL.BACKBONE.NAME": "build_resnet_fpn_backbone",
            "MODEL.RESNETS.OUT_FEATURES": levels,
            "MODEL.FPN.IN_FEATURES": levels,
            "MODEL.FPN.OUT_CHANNELS": 16,
            "MODEL.DETR.IN_FEATURE": "p5",
        }
    )
    assert sum(model([sample(70, 90, 2), sample(50, 101, 1)]).values()).isfinite()
    assert model.eval()([sample(70, 90, 0)])[0]["instances"].pred_masks.shape == (10, 70, 90)


def test_folding_changes_no_output_or_gradient_and_never_goes_stale():
    plain = Conv2d(3, 4, 3, bias=False, norm=FrozenBatchNorm2d(4))
    for buffer in plain.norm.buffers():
        buffer.uniform_(0.5, 2)
    folded, x = FoldedConv2d(copy.deepcopy(plain)), torch.randn(2, 3, 8, 8)
    for conv in (plain, folded):
        conv(x).square().mean().backward()
    torch.testing.assert_close(folded.weight.grad, plain.weight.grad)
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(folded(x), plain(x))
            for conv in (plain, folded):
                torch._foreach_lerp_([conv.weight.detach()], [conv.weight * 2], 0.5)
        folded.bake()
        torch.testing.assert_close(folded(x), plain(x))


def test_panoptic_merging_joins_stuff_keeps_things_apart_and_drops_specks():
    logits = torch.full((5, 8, 8), -5.0)
    logits[0, :4, :4] = logits[1, :4, 4:] = logits[2, 4:, :4] = logits[3, 4:, 4:] = 5
    logits[4, 0, 0] = 9
    labels, scores = torch.tensor([0, 0, 1, 1, 0]), torch.linspace(0.9, 0.5, 5)
    ids, segments = merge_masks(logits, labels, scores, [True, False], (8, 8), (16, 16), 5)
    found = [(s["category_id"], s["isthing"], s["area"]) for s in segments]
    assert found == [(0, True, 64), (0, True, 64), (1, False, 128)]
    assert semantic_map(ids, segments, 2).argmax(0)[:, 0].tolist() == [0] * 8 + [1] * 8
    ids, segments = merge_masks(logits[:0], labels[:0], scores[:0], [True], (8, 8), (4, 4), 5)
    assert not segments and not ids.any()


@torch.no_grad()
def test_the_region_head_reads_only_what_is_inside_each_box():
    head, level = RegionHead([2], 1), torch.zeros(1, 2, 4, 8)
    level[0, 0, :, :4] = level[0, 1, :, 4:] = 1  # one feature on the left, the other on the right
    boxes = torch.tensor([[[[0.25, 0.5, 0.5, 1], [0.8, 0.1, 0.01, 0.01], [0.5, 0.5, 0.5, 0.5]]]])
    assert not head([level], boxes).any()
    head.weight[0, 0] = 5
    expected = torch.tensor([[1.0, 0], [-1, 0], [0, 0]])
    torch.testing.assert_close(head([level], boxes)[0, 0], expected, atol=1e-3, rtol=0)


@torch.no_grad()
def test_in_a_padded_batch_the_mask_head_gets_boxes_on_the_image_not_the_canvas():
    model = tiny_model(MASKS)
    output = model.network(*pad_images([sample(32, 128, 0)], (128, 128), model.device))
    expected = output.boxes[-1] * torch.tensor([1, 0.25, 1, 0.25])
    torch.testing.assert_close(output.masks.boxes, expected)


def test_a_clear_objects_second_class_outranks_an_empty_query_unless_the_loss_is_the_papers():
    logits = torch.tensor([[0.01, 0.02, 0.97], [0.3, 0.6, 0.1]]).log()
    for terms, queries, labels, scores in [
        (IouAwareTerms(), [1, 1], [1, 0], [0.6, 0.3]),
        (SoftmaxTerms(0.1), [1, 0], [1, 1], [0.6, 0.02]),
    ]:
        ranking = terms.rank(logits)
        assert (ranking.queries.tolist(), ranking.labels.tolist()) == (queries, labels)
        assert ranking.scores.tolist() == pytest.approx(scores)
