import pytest
import torch

from detr_d2.modeling.heads.region_classifier import RegionClassifier, embedding_scale
from detr_d2.modeling.heads.region_head import pool_boxes


def examples(labels, box_noise, context):
    """labels [images, objects] -> embeddings, labels and images, each flat."""
    prototypes = torch.eye(8)[labels]
    boxes = 5 + prototypes + box_noise * torch.randn_like(prototypes)
    embeddings = torch.cat([boxes, context[:, None].expand_as(boxes)], dim=2)
    images = torch.arange(len(labels)).repeat_interleave(labels.shape[1])
    return embeddings.flatten(0, 1), labels.flatten(), images


def test_it_changes_nothing_until_fitted_and_never_whether_there_is_an_object():
    labels = torch.randint(3, (40, 2))
    embeddings, labels, images = examples(labels, 0.1, torch.randn(40, 8))
    classifier, logits = RegionClassifier(8, 3), torch.randn(80, 4)
    torch.testing.assert_close(classifier(logits, embeddings), logits)

    seen = embeddings[:40], labels[:40], images[:40]
    classifier.fit(*seen, embedding_scale(*seen))
    revised = classifier(logits, embeddings)
    assert torch.equal(revised[40:, :-1].argmax(1), labels[40:])
    torch.testing.assert_close(revised.softmax(1)[:, -1], logits.softmax(1)[:, -1])


def test_the_class_head_decides_where_the_embeddings_cannot():
    labels = torch.arange(30) % 3
    alike = torch.ones(30, 16), labels, torch.arange(30)
    classifier = RegionClassifier(8, 3)
    classifier.fit(*alike, embedding_scale(*alike))
    assert torch.equal(classifier.classify(torch.eye(3)[labels], alike[0]).argmax(1), labels)


@pytest.mark.parametrize("mixed", [False, True])
def test_the_whole_image_counts_only_where_it_tells_a_boxs_class(mixed):
    labels = torch.randint(3, (100, 4)) if mixed else torch.randint(3, (100, 1)).expand(-1, 4)
    context = torch.randn(100, 8) if mixed else torch.eye(8)[labels[:, 0]]
    scale = embedding_scale(*examples(labels, 0.4, context))
    assert scale[:8].all() and scale[8:].any() != mixed


def test_pooling_is_the_mean_of_the_cells_in_a_box():
    level = torch.randn(1, 5, 4, 8)
    pooled = pool_boxes(level, torch.tensor([[[0.75, 0.25, 0.5, 0.5]]]))
    torch.testing.assert_close(pooled[0], level[:, :, :2, 4:].mean((2, 3)))
