import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detr_d2
from detr_d2.data import masks
from detr_d2.data.datasets.loading import load_data
from detr_d2.data.datasets.register import checked_sets
from detr_d2.data.images import read_image
from detr_d2.evaluation import testing
from detr_d2.evaluation.evaluator import DetectionEvaluator
from detr_d2.evaluation.metrics import average_precision, match_detections, panoptic_quality
from detr_d2.files import read_json
from detr_d2.visualization.report import write_report
from tests.tiny import ROOT, TINY, detections, edited, run

SHARED = ROOT.parent / "shared/data"


def score(path, task, folder, predict, operating_point=None):
    data = load_data([], [str(path)], task)
    records = data.tests[str(path)]
    evaluator = DetectionEvaluator(checked_sets(data, [])[str(path)], folder)
    evaluator.operating_point = operating_point
    for index, record in enumerate(records):
        evaluator.process([{"index": index}], [predict(record, data.classes)])
    return evaluator.evaluate()


def the_truth(record, classes):
    pairs = zip(record["annotations"], masks.record_rles(record), strict=True)
    things = [
        (a, rle) for a, rle in pairs if classes[a["category_id"]].is_thing and not a["iscrowd"]
    ]
    found = detections(
        [a["bbox"] for a, _ in things], [1.0] * len(things), [a["category_id"] for a, _ in things]
    )
    found.pred_masks = torch.tensor(np.stack([masks.decode(rle) for _, rle in things])).bool()
    if "pan_seg_file_name" not in record:
        return {"instances": found}
    ids = torch.tensor(masks.colors_to_ids(masks.read_segment_colors(record)))
    segments = [
        {"id": a["segment_id"], "category_id": a["category_id"], "area": int(a["area"])}
        for a in record["annotations"]
        if not a["iscrowd"]
    ]
    return {"instances": found, "panoptic_seg": (ids, segments)}


def test_the_truth_scores_100_and_is_written_in_cocos_formats(scenes, tmp_path):
    results = score(scenes / "val/panoptic.json", "panoptic", tmp_path, the_truth)
    assert (results["bbox"]["AP"], results["segm"]["AP"]) == pytest.approx((100, 100))
    assert list(results["panoptic_seg"].values()) == pytest.approx([100] * 9)
    written = read_json(tmp_path / "panoptic_predictions.json")["annotations"][0]
    given = read_json(scenes / "val/panoptic.json")["annotations"][0]
    assert [s["category_id"] for s in written["segments_info"]] == [
        s["category_id"] for s in given["segments_info"]
    ]
    pictures = (
        folder / given["file_name"]
        for folder in (tmp_path / "panoptic_predictions", scenes / "val/panoptic")
    )
    assert np.array_equal(*map(read_image, pictures))


def test_ap_is_pycocotools(scenes, tmp_path):
    shutil.copytree(scenes / "train", tmp_path / "train")
    path, rng = tmp_path / "train/annotations.json", np.random.default_rng(0)
    content = read_json(path)
    content["annotations"][3]["iscrowd"] = 1
    path.write_text(json.dumps(content | {"info": {}}))

    def noisy(record, classes):
        found = the_truth(record, classes)["instances"]
        found = found[torch.arange(len(found)).repeat(2)]
        found.pred_boxes.tensor += torch.tensor(rng.normal(0, 1.5, (len(found), 4)))
        found.pred_masks = found.pred_masks.roll(int(rng.integers(4)), 1)
        found.scores = torch.rand(len(found))
        return {"instances": found}

    results, truth = score(path, "masks", tmp_path, noisy), COCO(path)
    for kind in ("bbox", "segm"):
        oracle = COCOeval(truth, truth.loadRes(str(tmp_path / "coco_instances_results.json")), kind)
        oracle.evaluate()
        oracle.accumulate()
        oracle.summarize()
        assert 0.1 < oracle.stats[0] < 0.9
        assert [results[kind][key] for key in ("AP", "AP50", "AP75")] == pytest.approx(
            100 * oracle.stats[:3]
        )


def test_more_than_100_objects_do_not_cap_ap():
    objects = [
        {
            "id": n + 1,
            "image_id": 0,
            "category_id": 0,
            "bbox": [5 * n, 0, 4, 4],
            "area": 16,
            "iscrowd": 0,
        }
        for n in range(150)
    ]
    truth = {
        "images": [{"id": 0, "width": 800, "height": 9}],
        "categories": [{"id": 0, "name": "a"}],
    }
    matching = match_detections(
        truth | {"annotations": objects}, [o | {"score": 1} for o in objects], "bbox"
    )
    assert average_precision(matching, ["a"])["AP"] == pytest.approx(100)


def test_pq_forgives_void_and_crowds():
    def segment(number, category, start, end, crowd=0):
        mask = np.zeros((1, 100), bool)
        mask[:, start:end] = True
        entry = {"id": number, "image_id": 0, "category_id": category, "iscrowd": crowd}
        return entry | {"area": end - start, "segmentation": masks.encode(mask)}

    truth = {
        "images": [{"id": 0, "width": 100, "height": 1}],
        "categories": [
            {"id": 0, "name": "thing", "isthing": 1},
            {"id": 1, "name": "stuff", "isthing": 0},
        ],
        "annotations": [
            segment(1, 0, 0, 20),
            segment(2, 0, 20, 40, crowd=1),
            segment(3, 1, 40, 60),
        ],
    }
    # 3/4 of the thing; one on the crowd; the stuff, spilling into void; one on void alone
    found = [
        segment(1, 0, 0, 15),
        segment(2, 0, 20, 35),
        segment(3, 1, 40, 80),
        segment(4, 0, 85, 95),
    ]
    quality = panoptic_quality(truth, found)
    assert (quality["PQ_th"], quality["PQ_st"], quality["RQ"]) == pytest.approx((75, 100, 100))


@pytest.mark.skipif(not (SHARED / "pq_example").exists(), reason="needs the COCO panoptic sample")
def test_pq_is_panopticapis(tmp_path):
    predictions = {
        a["image_id"]: a for a in read_json(SHARED / "pq_example/prediction.json")["annotations"]
    }

    def perturbed(record, classes):
        entry, index_of = predictions[record["image_id"]], {c.id: i for i, c in enumerate(classes)}
        ids = masks.colors_to_ids(read_image(SHARED / "pq_example/prediction" / entry["file_name"]))
        segments = [
            s | {"category_id": index_of[s["category_id"]], "area": int((ids == s["id"]).sum())}
            for s in entry["segments_info"]
        ]
        return the_truth(record, classes) | {"panoptic_seg": (torch.tensor(ids), segments)}

    path = SHARED / "coco_panoptic/annotations/panoptic_val2017.json"
    quality = score(path, "panoptic", tmp_path, perturbed)["panoptic_seg"]
    expected = read_json(SHARED / "pq_example/expected.json")
    for group, suffix in [("All", ""), ("Things", "_th"), ("Stuff", "_st")]:
        for measure in ("pq", "sq", "rq"):
            assert quality[measure.upper() + suffix] / 100 == pytest.approx(
                expected[group][measure], abs=1e-6
            )


def test_a_report_is_self_contained_and_keeps_names_as_text(scenes, trained, tmp_path):
    name = '<script>$\\frac{$"&'
    shutil.copytree(scenes, tmp_path / "data")
    for path in tmp_path.glob("data/*/annotations.json"):
        content = read_json(path)
        content["categories"][0]["name"] = name
        photo = path.with_name(content["images"][0]["file_name"])
        content["images"][0]["file_name"] = photo.rename(photo.with_name('"><script>.jpg')).name
        path.write_text(json.dumps(content))
    run(
        "train",
        "--data",
        tmp_path / "data",
        TINY,
        {"SOLVER.LOSS_WATCH.ENABLED": True},
        OUTPUT_DIR=tmp_path / "run",
    )

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(write_report([tmp_path / "run", trained("masks")]).read_text())
    links = [
        value
        for _, attributes in tags
        for key, value in attributes.items()
        if key in ("src", "href")
    ]
    assert len(links) > 8 and all(link.startswith("data:image/") for link in links)
    assert "script" not in dict(tags) and name in texts
    assert any("Suspected label errors" in text for text in texts) and "segm" in "".join(texts)


def test_masks_are_scored_as_rle_and_as_they_would_be_whole(trained, scenes, tmp_path, monkeypatch):
    weights, infer, kinds = trained("masks") / "model_best.pth", testing.run_inference, []
    compact = detr_d2.evaluate(weights, scenes, output=tmp_path / "rle")

    def dense(model, batch, rle_masks):
        kinds.append(rle_masks)
        return infer(model, batch, rle_masks=False)

    monkeypatch.setattr(testing, "run_inference", dense)
    assert detr_d2.evaluate(weights, scenes, output=tmp_path / "dense") == compact
    files = [tmp_path / name / "inference/coco_instances_results.json" for name in ("rle", "dense")]
    assert set(kinds) == {True} and read_json(files[0]) == read_json(files[1])


def test_a_class_that_validation_lacks_keeps_its_id_and_its_false_alarms(trained, scenes, tmp_path):
    shutil.copytree(scenes / "val", tmp_path / "val")
    found = read_json(trained("boxes") / "inference/coco_instances_results.json")
    surest = max(found, key=lambda entry: entry["score"])["category_id"]
    with edited(tmp_path / "val/annotations.json") as content:
        content["categories"] = [c for c in content["categories"] if c["id"] != surest]
        content["annotations"] = [a for a in content["annotations"] if a["category_id"] != surest]
    detr_d2.evaluate(trained("boxes") / "model_best.pth", tmp_path / "val", output=tmp_path)
    assert read_json(tmp_path / "inference/coco_instances_results.json") == found
    whole, lacking = (
        read_json(folder / "inference/analysis.json") for folder in (trained("boxes"), tmp_path)
    )
    # At the model's own threshold, that class's ten objects are now false alarms.
    assert (lacking["right"], lacking["wrong"]) == (whole["right"] - 10, whole["wrong"] + 10)


def test_the_standard_error_is_the_spread_between_samples_of_images():
    def figures(rng):
        box = {"category_id": 0, "bbox": [0, 0, 9, 9], "area": 81, "iscrowd": 0, "score": 1}
        objects = [box | {"id": n + 1, "image_id": n} for n in range(40)]
        images = [{"id": n, "width": 9, "height": 9} for n in range(40)]
        truth = {"images": images, "categories": [{"id": 0, "name": "a"}], "annotations": objects}
        found = [item for item in objects if rng.random() < 0.6]
        return average_precision(match_detections(truth, found, "bbox"), ["a"])

    samples = [figures(np.random.default_rng(seed)) for seed in range(60)]
    spread = np.std([one["AP"] for one in samples])
    assert np.mean([one["AP_stderr"] for one in samples]) == pytest.approx(spread, rel=0.25)
