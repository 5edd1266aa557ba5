import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from detr_d2.modeling.duplicates import DuplicateLimits


def strips(*starts):
    return torch.tensor([[start, 0, start + 100, 10] for start in starts], dtype=torch.float32)


def kept(limits, boxes, labels):
    scores = torch.linspace(1, 0.1, len(boxes))
    return limits.keep(boxes, scores, torch.as_tensor(labels)).tolist()


def test_an_object_is_shown_once_whatever_its_classes():
    limits = DuplicateLimits.fit([(strips(0, 90), torch.tensor([0, 1]))])
    assert kept(limits, strips(0, 0, 20, 60), [0, 1, 0, 0]) == [0, 3]


def test_overlaps_that_the_labels_have_are_kept():
    crowd = DuplicateLimits.fit([(strips(0, 20), torch.tensor([0, 0]))])
    assert kept(crowd, strips(0, 20, 2), [0, 0, 0]) == [0, 1]
    two_names = DuplicateLimits.fit([(strips(0, 0), torch.tensor([0, 1]))])
    assert kept(two_names, strips(0, 0, 20), [0, 1, 0]) == [0, 1]


def test_one_box_labelled_twice_changes_nothing():
    images = [(strips(0, 200), torch.tensor([0, 0]))] * 200 + [(strips(0, 0), torch.tensor([0, 0]))]
    assert DuplicateLimits.fit(images) == pytest.approx((0.5, 0.5))


@given(
    st.lists(st.tuples(st.integers(0, 150), st.integers(0, 1)), min_size=1, max_size=9),
    st.sampled_from([0.51, 0.71, 1.0]),
)
def test_the_exported_form_keeps_the_same(detections, any_class):
    starts, labels = zip(*detections, strict=True)
    limits, boxes = DuplicateLimits(0.51, any_class), strips(*starts)
    mask = limits.keep_mask(boxes[None], torch.tensor([labels]))[0]
    assert mask.nonzero()[:, 0].tolist() == kept(limits, boxes, labels)
