import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from detr_d2.modeling.batch import Targets
from detr_d2.modeling.class_terms import IouAwareTerms
from detr_d2.modeling.matcher import HungarianMatcher, LossWeights


@settings(max_examples=30)
@given(st.lists(st.integers(0, 8), min_size=1, max_size=4))
def test_a_crowd_takes_the_last_layers_matches_and_other_images_keep_their_own(counts):
    torch.manual_seed(0)
    shape = len(counts), max(counts)
    targets = Targets(counts, torch.randint(2, shape), torch.rand(*shape, 4))
    logits, boxes = torch.randn(3, len(counts), 9, 3), torch.rand(3, len(counts), 9, 4)
    exact, quick = (
        HungarianMatcher(IouAwareTerms(), LossWeights(1, 5, 2, 1, 1), size)(logits, boxes, targets)
        for size in (0, 4)
    )
    for own, matches in zip(exact.split(counts, 1), quick.split(counts, 1), strict=True):
        assert torch.equal(matches, own[-1].expand(3, -1) if own.shape[1] > 4 else own)
