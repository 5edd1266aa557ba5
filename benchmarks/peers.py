"""The peers' side: transformers' DETR, and Lightly's transform and loss in a plain loop.

The variant `best` adds bf16, channels-last and a fused optimizer; `compiled` also compiles.
"""

import contextlib
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch.utils.data import DataLoader

from benchmarks.work import Work, images_per_second, serve


def _tuned(work: Work, model: Any) -> Any:
    model = model.to(work.device)
    if work.variant:
        model = model.to(memory_format=torch.channels_last)
    if work.variant == "compiled":
        model.compile()
    return model


def _autocast(work: Work) -> torch.autocast:
    return torch.autocast(work.device, torch.bfloat16, enabled=bool(work.variant))


def _loader(work: Work, load: Any) -> Any:
    workers = 0 if work.device == "cpu" else min(12, (os.cpu_count() or 2) - 1)
    steps = range(len(work.batches))
    return DataLoader(steps, None, collate_fn=load, num_workers=workers, pin_memory=workers > 0)


def _detr(work: Work, **options: Any) -> tuple[Any, Any]:
    import transformers

    kind = "DetrForObjectDetection" if work.task == "boxes" else "DetrForSegmentation"
    model = getattr(transformers, kind).from_pretrained(work.weights, **options)
    return _tuned(work, model), transformers.DetrImageProcessor()


def _pixels(work: Work, processor: Any, step: int) -> tuple[Any, list[Image.Image]]:
    images = [Image.open(path).convert("RGB") for path in work.batches[step]]
    size = {"shortest_edge": work.sizes[step], "longest_edge": 1333}
    return processor(images=images, size=size, return_tensors="pt"), images


def _labels(work: Work, content: Any, path: str, size: tuple[int, int]) -> dict[str, Any]:
    image = next(i for i in content["images"] if i["file_name"] == Path(path).name)
    objects = [a for a in content["annotations"] if a["image_id"] == image["id"]]
    if work.task == "panoptic":
        png = Path(work.labels).with_suffix("") / objects[0]["file_name"]
        ids, objects = np.array(Image.open(png)) @ [1, 256, 256**2], objects[0]["segments_info"]
    objects = [item for item in objects if not item["iscrowd"]]
    boxes = torch.tensor([item["bbox"] for item in objects]).reshape(-1, 4).float()
    boxes[:, :2] += boxes[:, 2:] / 2
    labels = {
        "class_labels": torch.tensor([item["category_id"] for item in objects], dtype=torch.long),
        "boxes": boxes / torch.tensor([image["width"], image["height"]] * 2),
    }
    if work.task != "boxes":
        coco = COCO()
        coco.imgs = {image["id"]: image}
        masks = torch.zeros(len(objects), 1, image["height"], image["width"], dtype=torch.uint8)
        for mask, item in zip(masks, objects, strict=True):
            mask[0] = torch.tensor(
                ids == item["id"] if work.task == "panoptic" else coco.annToMask(item)
            )
        labels["masks"] = F.interpolate(masks, size)[:, 0]
    return labels


def train(work: Work) -> dict[str, float]:
    model, processor = _detr(work, auxiliary_loss=True, dropout=0.0)
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-5, fused=bool(work.variant) or None)
    content = json.loads(Path(work.labels).read_bytes())

    def load(step: int) -> Any:
        inputs = _pixels(work, processor, step)[0]
        sizes = [(int(m[:, 0].sum()), int(m[0].sum())) for m in inputs["pixel_mask"]]
        pairs = zip(work.batches[step], sizes, strict=True)
        return dict(inputs), [_labels(work, content, path, size) for path, size in pairs]

    def steps() -> Iterator[None]:
        for inputs, labels in _loader(work, load):
            inputs, *labels = (
                {k: v.to(work.device) for k, v in d.items()} for d in (inputs, *labels)
            )
            with _autocast(work):
                loss = model(**inputs, labels=labels).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 0.1)
            optimizer.step()
            optimizer.zero_grad()
            yield

    return images_per_second(work, steps())


@torch.inference_mode()
def _detections(work: Work, threshold: float) -> Iterator[list[dict[str, Any]]]:
    model, processor = _detr(work)
    for step in range(len(work.batches)):
        inputs, images = _pixels(work, processor, step)
        with _autocast(work):
            outputs = model(**inputs.to(work.device))
        sizes = [image.size[::-1] for image in images]
        found = processor.post_process_object_detection(outputs, threshold, sizes)
        for index, one in enumerate(found if work.task != "boxes" else ()):
            kept = outputs.logits[index].softmax(-1)[:, :-1].amax(-1) > threshold
            logits = outputs.pred_masks[index, kept, None].float()
            one["masks"] = F.interpolate(logits, sizes[index], mode="bilinear")[:, 0] > 0
        yield found


def predict(work: Work) -> dict[str, float]:
    return images_per_second(work, _detections(work, work.threshold))


def evaluate(work: Work) -> dict[str, float]:
    truth, results = COCO(work.labels), []
    truth.dataset.setdefault("info", {})
    ids = {image["file_name"]: image["id"] for image in truth.imgs.values()}
    for (path,), (found,) in zip(work.batches, _detections(work, 0.0), strict=True):
        for index, (x0, y0, x1, y1) in enumerate(found["boxes"].tolist()):
            entry = {"image_id": ids[Path(path).name], "bbox": [x0, y0, x1 - x0, y1 - y0]}
            entry |= {
                "score": float(found["scores"][index]),
                "category_id": int(found["labels"][index]),
            }
            if "masks" in found:
                mask = np.asfortranarray(found["masks"][index].cpu().numpy(), np.uint8)
                entry["segmentation"] = coco_mask.encode(mask)
            results.append(entry)
    for kind in ("bbox",) if work.task == "boxes" else ("bbox", "segm"):
        with contextlib.redirect_stdout(io.StringIO()):
            evaluation = COCOeval(truth, truth.loadRes(results), kind)
            evaluation.evaluate()
            evaluation.accumulate()
    return {}


def simclr(work: Work) -> dict[str, float]:
    import torchvision
    from lightly.loss import NTXentLoss
    from lightly.models.modules import SimCLRProjectionHead
    from lightly.transforms import SimCLRTransform
    from lightly.utils.lars import LARS

    resnet = torchvision.models.resnet50()
    resnet.fc = SimCLRProjectionHead()
    model, criterion, transform = (
        _tuned(work, resnet),
        NTXentLoss(0.1),
        SimCLRTransform(work.sizes[0]),
    )
    optimizer = LARS(model.parameters(), lr=0.3, momentum=0.9, weight_decay=1e-6)

    def load(step: int) -> list[torch.Tensor]:
        pairs = [transform(Image.open(path).convert("RGB")) for path in work.batches[step]]
        return [torch.stack(views) for views in zip(*pairs, strict=True)]

    def steps() -> Iterator[None]:
        for views in _loader(work, load):
            with _autocast(work):
                loss = criterion(
                    *(model(view.to(work.device, non_blocking=True)) for view in views)
                )
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield

    return images_per_second(work, steps())


if __name__ == "__main__":
    serve({"train": train, "simclr": simclr, "predict": predict, "evaluate": evaluate})
