import json

import cv2
import numpy as np
import pytest
from detectron2.data import transforms as T
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from detr_d2.data import masks
from detr_d2.data.build import TrainLoader
from detr_d2.data.dataset_mapper import DetrDatasetMapper, labelled_sample
from detr_d2.data.datasets.loading import load_data
from detr_d2.data.datasets.records import Category
from detr_d2.data.samplers import Phase, SampleIndex, aspect_groups, detection_sampler
from detr_d2.data.transforms.photometric import (
    StressEdges,
    add_gaussian,
    add_salt_pepper,
    canny_thresholds,
    change_colors,
)
from tests.tiny import tiny_config

SHAPES = [[[30, 20], [150, 30], [40, 130]], [[170, 90], [300, 100], [290, 220], [180, 200]]]


def samples_of(cfg, records):
    classes = [Category(index, str(index)) for index in range(3)]
    return TrainLoader(cfg, records, classes, DetrDatasetMapper(cfg)).sample


@pytest.fixture(scope="module")
def painted(tmp_path_factory):
    """An image whose channel k shows object k, labelled in each form of mask."""
    folder = tmp_path_factory.mktemp("painted")
    polygons = [[np.array(shape, float)] for shape in SHAPES]
    rles = [masks.polygons_to_rle(polygon, 240, 320) for polygon in polygons]
    planes = [masks.decode(rle) for rle in rles]
    image = np.stack([*planes, 0 * planes[0]], -1) * 255
    Image.fromarray(image).save(folder / "a.jpg", quality=100, subsampling=0)
    (folder / "panoptic").mkdir()
    Image.fromarray(masks.ids_to_colors(planes[0] * np.int32(70000) + planes[1])).save(
        folder / "panoptic/a.png"
    )
    boxes = [[*np.min(s, 0).tolist(), *np.ptp(s, 0).tolist()] for s in SHAPES]
    segments = [{"id": i, "category_id": k, "bbox": boxes[k]} for k, i in enumerate([70000, 1])]
    forms = {
        "polygons": [
            {"category_id": k, "segmentation": [np.ravel(s).tolist()]} for k, s in enumerate(SHAPES)
        ],
        "rle": [{"category_id": k, "segmentation": rle} for k, rle in enumerate(rles)],
        "panoptic": [{"file_name": "a.png", "segments_info": segments}],
    }
    records = {}
    for form, annotations in forms.items():
        content = {
            "images": [{"id": 1, "file_name": "a.jpg"}],
            "categories": [{"id": k, "name": str(k)} for k in range(2)],
            "annotations": [item | {"image_id": 1} for item in annotations],
        }
        (folder / f"{form}.json").write_text(json.dumps(content))
        records[form] = load_data([str(folder / f"{form}.json")], [], "masks").train
    return records


@settings(max_examples=200)
@given(
    st.integers(0, 2**31),
    st.sampled_from(["polygons", "rle", "panoptic"]),
    st.fixed_dictionaries(
        {
            "MODEL.MASK_ON": st.booleans(),
            "INPUT.MIN_SIZE_TRAIN": st.sampled_from([(110,), (200, 300)]),
            "INPUT.RANDOM_FLIP": st.sampled_from(["horizontal", "vertical"]),
            "INPUT.ROTATION.PROB": st.sampled_from([0, 1]),
            "INPUT.ROTATION.DEGREES": st.sampled_from([10, 180]),
            "INPUT.NOISE.PROB": st.sampled_from([0, 1]),
            "INPUT.CANNY.LENGTH": st.sampled_from([0, 1]),
            "INPUT.CROP.ENABLED": st.booleans(),
        }
    ),
    st.sampled_from([("absolute_range", (200, 400)), ("relative_range", (0.5, 0.5))]),
)
def test_boxes_and_masks_stay_on_their_objects(painted, seed, form, switches, crop):
    fixed = {"INPUT.CANNY.THRESHOLDS": (40, 100), "INPUT.CANNY.ALPHA": 0.1}
    cfg = tiny_config(switches | fixed | {"INPUT.CROP.TYPE": crop[0], "INPUT.CROP.SIZE": crop[1]})
    sample = samples_of(cfg, painted[form])(SampleIndex(0, 0, seed, seed + 1))
    instances = sample["instances"]
    for label, plane in enumerate(sample["image"][:2].numpy()):
        visible = cv2.medianBlur(np.ascontiguousarray(plane), 3) > 127
        if visible.sum() < 400:
            continue
        (own,) = (instances.gt_classes == label).nonzero()[0].tolist()
        x0, y0, x1, y1 = instances.gt_boxes.tensor[own].round().int().tolist()
        assert visible[y0:y1, x0:x1].sum() > 0.96 * visible.sum()
        if cfg.MODEL.MASK_ON:
            mask = instances.gt_masks.tensor[own].numpy()
            assert (mask & visible).sum() > 0.85 * (mask | visible).sum()
            assert mask[y0 : y0 + 4].any() and mask[:, max(x1 - 4, 0) : x1].any()  # tight


def test_a_crop_keeps_any_remnant_of_an_object(painted):
    corner = T.CropTransform(0, 0, 40, 30)
    instances = labelled_sample(tiny_config(), painted["polygons"][0], [corner])["instances"]
    assert instances.gt_boxes.tensor.tolist() == [[30, 20, 40, 30]]


@settings(max_examples=60)
@given(
    st.integers(0, 2**31),
    st.sampled_from(["polygons", "rle", "panoptic"]),
    st.sampled_from([120, 0.5, 400]),
)
def test_a_tile_keeps_labels_on_their_objects_at_its_own_scale(painted, seed, form, side):
    tiles = {"INPUT.TILES.SIDE": side, "INPUT.TILES.WHOLE_IMAGES": 0, "INPUT.MIN_SIZE_TRAIN": 200}
    cfg = tiny_config(tiles | {"MODEL.MASK_ON": True})
    sample = samples_of(cfg, painted[form])(SampleIndex(0, 0, seed, seed + 1))
    instances = sample["instances"]
    if side == 400:  # the photo does not fill it, and is not stretched to
        assert 120 / 1.31 < instances.image_size[0] < 120 * 1.31
    else:
        assert instances.image_size == (200, 200)
    for label, plane in enumerate(sample["image"][:2].numpy() > 127):
        if plane.sum() > 3000:
            (own,) = (instances.gt_classes == label).nonzero()[0].tolist()
            mask, box = instances.gt_masks.tensor[own].numpy(), instances.gt_boxes.tensor[own]
            assert (mask & plane).sum() > 0.9 * (mask | plane).sum()
            assert (instances.gt_masks[own].get_bounding_boxes().tensor - box).abs().max() < 5


def test_colours_change_as_in_detectron2():
    image = np.random.randint(256, size=(20, 30, 3), dtype=np.uint8)
    inputs, factors = T.AugInput(image), (1.3, 0.7, 1.4)
    changes = T.RandomBrightness, T.RandomContrast, T.RandomSaturation
    T.AugmentationList([change(f, f) for change, f in zip(changes, factors, strict=True)])(inputs)
    assert (
        np.abs(change_colors(image, *factors) - inputs.image.astype(int)).max() <= 5
    )  # it truncates


def test_noise_has_the_stated_strength():
    grey, rng = np.full((200, 200, 3), 128, np.uint8), np.random.default_rng(0)
    assert add_gaussian(grey, 20, rng).std() == pytest.approx(20, rel=0.02)
    specked = add_salt_pepper(grey, 0.1, rng)
    assert [(specked == v).mean() for v in (0, 128, 255)] == pytest.approx(
        [0.05, 0.9, 0.05], abs=0.005
    )


@pytest.mark.parametrize("mode", ["darken", "contrast"])
def test_canny_changes_edge_pixels_only(mode):
    image = np.full((40, 40, 3), 80, np.uint8)
    image[:, 20:] = 160
    thresholds = canny_thresholds([image])
    stressed = StressEdges(mode, 0.5, thresholds).get_transform(image).apply_image(image)
    changed = (stressed != image).any(2)
    assert changed.any(1).all() and set(changed.nonzero()[1]) <= {19, 20}
    if mode == "darken":
        assert (stressed[changed] == image[changed] // 2).all()
    else:
        assert (np.abs(stressed[changed] - 120.0) > 40).all()


def test_canny_ends_at_the_exact_iteration_and_keeps_to_its_subset(scenes):
    records = load_data([str(scenes / "train/annotations.json")], [], "boxes").train
    canny = {
        "INPUT.CANNY.LENGTH": 0.3,
        "INPUT.CANNY.BATCHES": 1,
        "INPUT.CANNY.THRESHOLDS": (20, 50),
    }
    cfg = tiny_config(canny | {"SOLVER.MAX_ITER": 20})
    steps = list(detection_sampler(cfg, records, 1).batches(0, 0, 1))
    assert len({t.image for step in steps[:6] for t in step}) == 4
    assert len({t.image for step in steps[6:] for t in step}) == 12
    stressed, plain = samples_of(cfg, records), samples_of(tiny_config(), records)
    differs = [not stressed(step[0])["image"].equal(plain(step[0])["image"]) for step in steps]
    assert differs == [True] * 6 + [False] * 14


def test_subset_warm_up_then_everything_in_larger_batches_for_any_start_and_ranks(scenes):
    records = load_data([str(scenes / "train/annotations.json")], [], "boxes").train
    subset = {"SOLVER.SUBSET_WARMUP.LENGTH": 0.5, "SOLVER.SUBSET_WARMUP.FRACTION": 0.5}
    cfg = tiny_config(subset | {"SOLVER.MAX_ITER": 18})

    def steps(start, rank=0, ranks=1):
        return list(detection_sampler(cfg, records, 2).batches(start, rank, ranks))

    assert [len(step) for step in steps(0)] == [2] * 9 + [4] * 9
    assert len({t.image for step in steps(0)[:9] for t in step}) == 6
    assert len({t.image for step in steps(9) for t in step}) == 12
    assert steps(7) == steps(0)[7:]
    assert [set(a + b) for a, b in zip(steps(0, 0, 2), steps(0, 1, 2), strict=True)] == list(
        map(set, steps(0))
    )


def test_an_epoch_has_each_image_once_in_batches_of_one_shape():
    sizes = np.array([(640, 480), (480, 640), (640, 360)] * 8)
    phase = Phase(np.arange(24), aspect_groups(sizes), 4, [0])
    batches = [phase.images(step) for step in range(6)]
    assert sorted(np.ravel(batches)) == list(range(24))
    assert all(len({image % 3 for image in batch}) == 1 for batch in batches)
    assert [phase.images(step) for step in range(6, 12)] != batches


@settings(max_examples=40)
@given(st.integers(0, 2**31), st.sampled_from(["polygons", "rle", "panoptic"]))
def test_a_mosaic_keeps_labels_on_their_objects_and_ends_before_the_run_does(painted, seed, form):
    mosaic = {"INPUT.MOSAIC.PROB": 1, "INPUT.MOSAIC.LENGTH": 0.5, "INPUT.MIN_SIZE_TRAIN": 400}
    samples = samples_of(tiny_config(mosaic | {"MODEL.MASK_ON": True}), painted[form])
    sample = samples(SampleIndex(0, 1, seed, 0))
    instances = sample["instances"]
    assert len(instances) > 2 == len(samples(SampleIndex(0, 2, seed, 0))["instances"])
    assert (
        instances.gt_masks.get_bounding_boxes().tensor - instances.gt_boxes.tensor
    ).abs().max() < 5
    for label, mask in zip(instances.gt_classes, instances.gt_masks.tensor, strict=True):
        assert sample["image"][label][mask].float().mean() > 127
