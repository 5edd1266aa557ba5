import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from detr_d2.data.dataset_mapper import DetrDatasetMapper
from detr_d2.data.datasets.loading import Records, load_data
from detr_d2.data.samplers import SampleIndex
from detr_d2.labelling import pseudo_labels as labelling
from detr_d2.labelling.detections import ImageObjects
from detr_d2.labelling.label_spreading import spread_classes
from detr_d2.modeling.build import build_model
from tests.tiny import tiny_config


def per_image(truth, guessed=None):
    """truth [images, objects]. An object looks like its class, under as much noise."""
    prototypes = torch.randn(3, 8, generator=torch.Generator().manual_seed(0))
    features = torch.cat([prototypes[truth], torch.zeros(*truth.shape, 8)], -1)
    features += 0.1 * torch.randn_like(features)
    classes = F.one_hot(truth, 3).float() if guessed is None else 0.2 + 0.4 * F.one_hot(guessed, 3)
    boxes, objectness = torch.zeros(truth.shape[1], 4), torch.linspace(0.95, 0.15, truth.shape[1])
    return [
        ImageObjects(image, (9, 9), boxes, objectness, classes[image], features[image], [])
        for image in range(len(truth))
    ]


def spread(found, known):
    return torch.stack(spread_classes(found, known)).argmax(-1)


def test_wrong_pseudo_labels_are_corrected_by_look_alikes_and_a_rare_class_survives():
    truth = torch.multinomial(torch.tensor([0.8, 0.15, 0.05]), 1200, True).reshape(-1, 4)
    guessed = torch.where(torch.rand(300, 4) < 0.3, truth.flatten().roll(1).reshape(-1, 4), truth)
    labels = spread(per_image(truth[20:], guessed[20:]), per_image(truth[:20]))
    for label in (1, 2):
        assert (guessed[20:][truth[20:] == label] == label).float().mean() < 0.8
        assert (labels[truth[20:] == label] == label).float().mean() > 0.95


def test_an_image_may_mix_classes_although_no_labelled_one_does():
    known = torch.arange(60)[:, None].expand(-1, 3) % 3
    found = (torch.tensor([1, 1, 2]) + torch.arange(60)[:, None]) % 3
    assert torch.equal(spread(per_image(found, found), per_image(known)), found)


def test_objects_are_named_although_the_detector_has_no_idea():
    truth = torch.randint(3, (60, 2))
    found = per_image(truth[10:], torch.zeros_like(truth[10:]))
    assert torch.equal(spread(found, per_image(truth[:10])), truth[10:])


@pytest.mark.parametrize(("expected", "kept"), [(100, 5), (7, 4), (1, 3)])
def test_as_many_objects_are_believed_as_the_labels_suggest_and_all_sure_ones(expected, kept):
    found = per_image(torch.zeros(2, 5, dtype=torch.long))  # three of five score above 0.5
    assert [len(one.features) for one in labelling._surest(found, expected)] == [kept, kept]


@given(st.integers(1, 12), st.integers(1, 3), st.integers(1, 3), st.booleans())
def test_any_few_objects_give_probabilities(images, objects, known, alike):
    found = per_image(torch.randint(2, (images, objects)))
    labelled = per_image(torch.randint(3, (known, 1)))
    for one in (found + labelled) * alike:
        one.features.fill_(1)
    totals = torch.stack(spread_classes(found, labelled)).sum(-1)
    torch.testing.assert_close(totals, torch.ones(images, objects))


def test_pseudo_labels_are_records_that_train_and_a_lost_file_is_skipped(
    scenes, caplog, monkeypatch
):
    cfg = tiny_config({"MODEL.MASK_ON": True, "INPUT.MIN_SIZE_TEST": 48})
    labelled = load_data([str(scenes / "train/annotations.json")], [], "masks").train
    photos = [record | {"annotations": []} for record in labelled][:5]
    photos[1]["file_name"] = "gone.jpg"
    model = build_model(cfg).eval()
    monkeypatch.setattr(labelling, "_FOUND_OBJECTS", 2)

    pseudo_labels = labelling.label_images(cfg, model, labelled, Records(photos), np.arange(4))
    assert {one["file_name"] for one in pseudo_labels} == {
        photos[n]["file_name"] for n in (0, 2, 3)
    }
    assert "gone.jpg" in caplog.text
    cfg.INPUT.RANDOM_FLIP, cfg.INPUT.MIN_SIZE_TRAIN = "none", (96,)
    uncropped = SampleIndex(0, 0, 0, batch_seed=0, pseudo_labelled=True)
    labels = DetrDatasetMapper(cfg)(pseudo_labels[0] | {"sample_index": uncropped})["instances"]
    boxes = torch.tensor([item["bbox"] for item in pseudo_labels[0]["annotations"]])
    torch.testing.assert_close(labels.gt_boxes.tensor, 2 * boxes)
    assert labels.gt_masks.tensor.shape == (len(boxes), 96, 144)

    cfg.SELF_TRAINING.THRESHOLD = 1.0
    assert labelling.label_images(cfg, model, labelled, Records(photos), np.arange(4)) == []


def test_crowded_images_are_surveyed_in_parts_and_all_get_labels(scenes, monkeypatch):
    cfg = tiny_config({"SELF_TRAINING.THRESHOLD": 0})
    labelled = load_data([str(scenes / "train/annotations.json")], [], "boxes").train
    photos = Records([record | {"annotations": []} for record in labelled][:6])
    monkeypatch.setattr(labelling, "_FOUND_OBJECTS", int(2 * labelled.counts.mean()) + 1)
    held, find_objects = [], labelling.find_objects

    def watched(cfg, model, records, images, teacher):
        held.extend([len(images)] * (records is photos))
        return find_objects(cfg, model, records, images, teacher)

    monkeypatch.setattr(labelling, "find_objects", watched)
    pseudo_labels = labelling.label_images(
        cfg, build_model(cfg).eval(), labelled, photos, np.arange(6)
    )
    assert held == [2, 2, 2] and len({one["file_name"] for one in pseudo_labels}) == 6
