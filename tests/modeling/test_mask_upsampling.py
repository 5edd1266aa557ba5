import pytest
import torch
import torch.nn.functional as F
from detectron2.layers import paste_masks_in_image
from detectron2.structures import Instances
from hypothesis import given
from hypothesis import strategies as st

from detr_d2.modeling.mask_upsampling import paste_rle, upsample_dense, upsample_rle
from detr_d2.modeling.rle_masks import RleMasks

SIDES, CELLS = st.integers(1, 90), st.integers(1, 12)


@given(st.integers(0, 1000), CELLS, CELLS, SIDES, SIDES, st.sampled_from([0, 0.2, 0.5, 0.9, 1]))
def test_solved_runs_are_those_of_interpolate(seed, rows, columns, height, width, threshold):
    logits = 3 * torch.randn(3, rows, columns, generator=torch.manual_seed(seed))
    masks = upsample_rle(logits, (height, width), threshold)
    dense = torch.stack(list(masks))
    enlarged = F.interpolate(logits[:, None], (height, width), mode="bilinear")[:, 0]
    margins = enlarged - torch.tensor(float(threshold)).logit()
    is_clear = margins.abs() > 1e-5  # beyond rounding
    assert torch.equal(dense[is_clear], margins[is_clear] > 0)
    assert masks.rles == RleMasks.from_dense(dense).rles  # no empty runs


def test_a_pixel_right_at_the_threshold_is_outside():
    logits = torch.tensor([[[-1.0], [3], [-1], [0], [0]], [[1], [0], [1], [-3], [1]]])
    for size in [(5, 1), (10, 2), (20, 3)]:
        expected = RleMasks.from_dense(upsample_dense(logits, size, 0.5))
        assert upsample_rle(logits, size, 0.5).rles == expected.rles


@given(st.integers(0, 1000), SIDES, SIDES)
def test_pasted_runs_are_those_of_detectron2(seed, height, width):
    probabilities = torch.rand(4, 7, 7, generator=torch.manual_seed(seed))
    corners = torch.rand(4, 2, 2).sort(1).values * torch.tensor([width, height])
    boxes = torch.cat([corners.flatten(1)[:3], torch.tensor([[0, 0, width, height]])])
    dense = torch.stack(list(paste_rle(probabilities, boxes, (height, width), 0.5)))
    surely, maybe = (
        paste_masks_in_image(probabilities, boxes, (height, width), level)
        for level in (0.5001, 0.4999)
    )
    assert (surely <= dense).all() and (dense <= maybe).all()


def test_rle_masks_are_a_field_of_instances():
    dense = torch.rand(4, 5, 6) > 0.5
    instances = Instances((5, 6), masks=RleMasks.from_dense(dense), dense=dense)
    for item in (2, -1, slice(1, 3), [3, 0], torch.tensor([1, 1, 0]), dense[:, 0, 0]):
        chosen = Instances.cat([instances[item], instances[:0], instances]).to("cpu")
        assert torch.equal(torch.stack(list(chosen.masks)), chosen.dense)
    assert torch.equal(instances.masks[2].dense(0), dense[2])
    with pytest.raises(IndexError):
        instances.masks[4]
