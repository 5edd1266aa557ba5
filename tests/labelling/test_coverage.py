import torch
from hypothesis import given
from hypothesis import strategies as st

from detr_d2.labelling.coverage import Detected, choose, photo_weights

DIM = 256
NONE = torch.empty(0, DIM)


def clusters(*sizes, spread=0.6):
    """Features, and the cluster of each. Within a cluster, cosines are about 0.73."""
    owners = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    centres = torch.randn(len(sizes), DIM)
    return centres[owners] + spread * torch.randn(len(owners), DIM), owners, centres


def test_one_typical_photo_of_each_kind_the_commonest_first():
    features, owners, centres = clusters(10, 1, 20, 15, 1)
    features[25] = centres[2]
    choices = choose(features, NONE, 3)
    assert [int(owners[choice.candidate]) for choice in choices] == [2, 3, 0]
    assert choices[0].candidate == 25
    assert sum(choice.stands_for for choice in choices) == len(features)


def test_what_is_labelled_needs_no_second_photo():
    features, owners, centres = clusters(30, 5, 5)
    assert {int(owners[c.candidate]) for c in choose(features, centres[:1], 2)} == {1, 2}


def test_a_long_video_counts_as_one_photo_and_its_other_frames_come_last():
    photos, _, _ = clusters(4, 4)
    frames, _, _ = clusters(200, spread=0.15)
    choices = choose(torch.cat([photos, frames]), NONE, 11)
    assert {choice.candidate // 4 for choice in choices[:2]} == {0, 1}
    assert sum(choice.candidate >= 8 for choice in choices[:9]) == 1
    assert [choice.is_near_copy for choice in choices] == [False] * 9 + [True] * 2


def test_weights_draw_the_choice():
    features, owners, _ = clusters(10, 10, 10)
    for kind in range(3):
        [choice] = choose(features, NONE, 1, 1 + 2.0 * (owners == kind))
        assert owners[choice.candidate] == kind


def test_doubt_and_rare_classes_weigh_more():
    def found(score, label):
        return Detected(torch.tensor([score]), torch.tensor([label]))

    nothing = Detected(torch.zeros(0), torch.zeros(0).long())
    detections = [nothing, found(0.99, 0), found(0.5, 0), found(0.5, 1)]
    weights = photo_weights(detections, torch.tensor([20, 1]))
    assert weights[0] > 0
    assert (weights.diff() > 0).all()
    assert photo_weights([nothing] * 2, torch.zeros(2)).tolist() == [weights[0]] * 2


@given(st.integers(1, 6), st.integers(0, 3), st.integers(1, 8), st.booleans())
def test_no_photo_is_chosen_twice(total, labelled, count, all_alike):
    features = (torch.ones if all_alike else torch.randn)(total + labelled, DIM)
    indices = [choice.candidate for choice in choose(features[:total], features[total:], count)]
    assert len(indices) == len(set(indices) & set(range(total))) == min(count, total)
