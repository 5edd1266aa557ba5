"""The heads that work inside a box: the box refiner and the crop mask head."""

import pytest
import torch
import torch.nn.functional as F
from detectron2.layers import ShapeSpec
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.ops import box_convert

from detr_d2.device import autocast
from detr_d2.modeling.batch import StepTotals, pad_images, sample_shape
from detr_d2.modeling.heads.box_refiner import JITTER, BoxRefiner
from detr_d2.modeling.heads.crop_encoder import CropEncoder
from detr_d2.modeling.heads.crop_mask_head import CropMaskHead
from detr_d2.modeling.jitter import COPIES, jitter_boxes
from detr_d2.modeling.step_context import step_context
from tests.tiny import sample, tiny_model

HEADS = {f"MODEL.DETR.{key}": True for key in ("BOX_REFINER", "CROP_MASK_HEAD")}
HEADS |= {"MODEL.MASK_ON": True, "MODEL.DETR.DROPOUT": 0}
SHAPES = [ShapeSpec(channels=1, stride=stride) for stride in (8, 4)]
SIZE = torch.tensor([[96.0, 64]])
BOX = torch.tensor([[40.0, 12, 80, 44]])


def levels_of(mask):
    """What a backbone would see of one object's mask [H, W]."""
    return [F.avg_pool2d(mask[None, None].float(), 5, shape.stride, 2) for shape in SHAPES]


def fit(head, loss, steps):
    optimizer = torch.optim.Adam(head.parameters(), 5e-3)
    with EventStorage() as storage:
        for storage.iter in range(steps):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
    head.requires_grad_(False)


@settings(max_examples=20)
@given(st.integers(41, 80), st.integers(41, 80))
@torch.no_grad()
def test_crops_lie_where_their_boxes_do_at_any_image_size(height, width):
    encoder = CropEncoder([ShapeSpec(channels=3, stride=s) for s in (16, 8, 4)], 4, 1, ())
    for lateral in encoder.laterals:
        torch.nn.init.dirac_(lateral.weight)
        lateral.bias.zero_()
    # Each pixel holds its image's number and its own centre.
    axes = torch.arange(1.0, 3), torch.arange(height) + 0.5, torch.arange(width) + 0.5
    pixels = torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=1)
    levels = [pixels[:, :, ::stride, ::stride] for stride in encoder.strides]
    features = encoder.fuse(levels, torch.tensor([[width, height], [30, height]]))
    points = torch.tensor([[3.0, 17.25, 31], [0.5, 29.5, height - 0.1]]).expand(2, 2, 3)
    first, second = features.sample(torch.tensor([0, 1]), points)[:, :3]
    number, ys, xs = first / first[0, 0, 0]
    torch.testing.assert_close(xs, points[0, 0].expand(3, 3), atol=1e-3, rtol=0)
    torch.testing.assert_close(ys[:2, 0], points[0, 1, :2], atol=1e-3, rtol=0)
    torch.testing.assert_close(number, torch.ones(3, 3))  # nothing of the next image
    torch.testing.assert_close(second[0, :, :2], 2 * first[0, :, :2])
    assert not second[:, :, 2].any()  # padding


def test_the_refiner_starts_without_effect_and_learns_to_find_edges():
    mask = torch.zeros(64, 96)
    mask[12:44, 40:80] = 1
    refiner, samples = BoxRefiner(SHAPES), [{"instances": Instances((64, 96), gt_boxes=Boxes(BOX))}]
    scale, error = SIZE.repeat(1, 2), torch.tensor([4.0, -3, 5, 4])
    loose = box_convert((BOX + error) / scale, "xyxy", "cxcywh")[None]

    def features():
        return refiner.encoder.fuse(levels_of(mask), SIZE)

    torch.testing.assert_close(refiner.refine(features(), loose), loose)
    fit(refiner, lambda: refiner.sum_losses(features(), jitter_boxes(samples, JITTER)), 60)
    refined = box_convert(refiner.refine(features(), loose)[0], "cxcywh", "xyxy") * scale
    assert ((refined - BOX) / error).abs().max() < 0.5
    refiner.votes.bias[4:] = torch.tensor([99.0, 99, -99, -99])
    assert (refiner.refine(features(), loose)[..., 2:] > 0).all()


def test_the_mask_head_learns_corners_and_draws_them_in_place():
    rows, columns = torch.meshgrid(torch.arange(64), torch.arange(96), indexing="ij")
    triangle = (columns >= 40) & (rows >= 12) & ((columns - 40) / 40 + (rows - 12) / 32 < 1)
    instances = Instances((64, 96), gt_boxes=Boxes(BOX), gt_masks=triangle[None])
    head, first, totals = CropMaskHead(4, SHAPES), torch.tensor([0]), StepTotals.of([(64, 96, 1)])

    def context():
        return head.context(torch.ones(1, 1, 4), levels_of(triangle), BOX[None] + 2, SIZE, SIZE[0])

    fit(head, lambda: sum(head.losses(context(), first, [{"instances": instances}], totals)), 40)
    logits = head(context(), first, first)
    assert logits.shape == (1, 16, 24)
    mask = F.interpolate(logits[None], (64, 96), mode="bilinear")[0, 0] > 0
    assert (mask & triangle).sum() / (mask | triangle).sum() > 0.9


def test_jitter_follows_the_step_and_reaches_every_object_of_a_crowd():
    samples, seen = [sample(64, 64, 40), sample(64, 64, 0), sample(64, 64, 3)], set()
    with EventStorage() as storage:
        for storage.iter in range(20):
            copies = jitter_boxes(samples, 0.1)
            seen |= set(copies.objects[:COPIES].tolist())
        assert torch.equal(jitter_boxes(samples[2:], 0.1).boxes, copies.boxes[-COPIES:])
    assert len(seen) == 40
    assert copies.weights.view(3, COPIES).sum(1).tolist() == [40, 0, 3]
    assert (copies.boxes[:, 2:] > copies.boxes[:, :2]).all()


def test_a_batch_has_the_losses_of_its_parts_with_or_without_objects_and_masks():
    model = tiny_model(HEADS)
    torch.nn.init.normal_(model.network.mask_head.query.weight)
    samples = [sample(64, 96, 3), sample(48, 64, 0), sample(80, 64, 2), sample(64, 64, 5)]
    samples[2]["instances"].remove("gt_masks")
    with step_context(StepTotals.of(list(map(sample_shape, samples)))):
        whole, parts = model(samples), [model([one]) for one in samples]
    for name in ("loss_refine", "loss_mask", "loss_dice"):
        torch.testing.assert_close(whole[name], sum(part[name] for part in parts))
    assert [part["loss_dice"] > 0 for part in parts] == [True, False, False, True]
    assert [part["loss_refine"] > 0 for part in parts] == [True, False, True, True]
    sum(parts[1].values()).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


def test_memory_for_the_backward_pass_hardly_grows_with_the_masks():
    model, kept = tiny_model(HEADS | {"MODEL.DETR.NUM_OBJECT_QUERIES": 100}), []
    for objects in (2, 100):
        kept.append(sizes := [])
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), id):
            model([sample(128, 128, objects)])
    assert sum(kept[1]) < 1.05 * sum(kept[0])


@torch.no_grad()
def test_prediction_refines_boxes_and_puts_masks_in_them_on_a_padded_canvas():
    model = tiny_model(HEADS).eval()
    network, inputs = model.network, pad_images([sample(64, 128, 0)], (128, 128), model.device)
    before = network(*inputs).boxes
    network.box_refiner.votes.bias[4:] = torch.tensor([1.0, 1, -1, -1])
    network.mask_head.coarse.bias.fill_(10)
    output = network(*inputs)
    torch.testing.assert_close(output.boxes, before * torch.tensor([1, 1, 0.85, 0.85]))
    rows, columns = (model.mask_logits(output, 0, torch.tensor([3]), (128, 128))[0] > 0).nonzero().T
    centre = 4 * (torch.stack([columns, rows]).float().mean(1) + 0.5)
    assert (centre - output.boxes[0, 0, 3, :2] * torch.tensor([128, 64])).abs().max() < 2.5


def test_bf16_keeps_the_losses_and_the_refined_boxes_in_fp32():
    model, samples = tiny_model(HEADS), [sample(64, 96, 3)]
    exact = model(samples)
    with autocast(model.device, torch.bfloat16):
        reduced = model(samples)
        assert model.eval().network(samples[0]["image"][None]).boxes.dtype == torch.float32
    for name, value in reduced.items():
        assert value.dtype == torch.float32
        assert value.item() == pytest.approx(exact[name].item(), rel=0.1)
