"""Smaller datasets cut from larger ones."""

from pathlib import Path

from detr_d2.data.datasets.loading import load_data
from detr_d2.files import read_json, write_json


def first_images(labels: Path, path: Path, count: int) -> Path:
    """Writes COCO JSON of the first `count` images to `path`, with links to them beside it."""
    content, records = read_json(labels), load_data([str(labels)], [], "boxes").train
    ids = {image["id"] for image in content["images"][:count]}
    path.parent.mkdir(parents=True, exist_ok=True)
    for index in range(len(ids)):
        photo = Path(records[index]["file_name"])
        if not (link := path.with_name(photo.name)).exists():
            link.symlink_to(photo)
    annotations = [item for item in content["annotations"] if item["image_id"] in ids]
    write_json(path, content | {"images": content["images"][:count], "annotations": annotations})
    return path
