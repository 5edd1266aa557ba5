"""The contact sheet of a round. It is a page, as a tool would open a picture as one more photo."""

from collections.abc import Sequence
from pathlib import Path

import jinja2
import numpy as np
from PIL import Image

from detr_d2.data.datasets.records import Category, Record
from detr_d2.data.images import read_image, thumbnail_uri
from detr_d2.files import write_text
from detr_d2.visualization.drawing import draw_objects

SHEET = "selection.html"
_SIDE = 360
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Photos to label</title>
<style>
  body { font: 14px/1.4 system-ui, sans-serif; margin: 2em; }
  main { display: grid; grid-template-columns: repeat(auto-fill, minmax(260px, 1fr)); gap: 18px; }
  figure { margin: 0; overflow-wrap: anywhere; }
  img { width: 100%; height: 220px; object-fit: contain; background: #f3f4f6; }
</style>
<h1>{{ cells | length }} photos to label, the most useful first</h1>
<main>
{% for picture, path, reason in cells %}
<figure>
<img src="{{ picture }}" alt="">
<figcaption><b title="{{ path }}">{{ loop.index }}. {{ path.name }}</b><br>{{ reason }}</figcaption>
</figure>
{% endfor %}
</main>
</html>
"""


def write_sheet(
    folder: Path, photos: Sequence[Record], reasons: Sequence[str], classes: Sequence[Category]
) -> None:
    cells = [
        (_thumbnail(photo, classes), Path(photo["file_name"]), reason)
        for photo, reason in zip(photos, reasons, strict=True)
    ]
    write_text(folder / SHEET, jinja2.Template(_PAGE, autoescape=True).render(cells=cells))


def _thumbnail(photo: Record, classes: Sequence[Category]) -> str:
    small = Image.fromarray(read_image(photo["file_name"], shrink_to=_SIDE))
    small.thumbnail((_SIDE, _SIDE))
    scale = small.width / photo["width"]
    boxes = [[scale * value for value in item["bbox"]] for item in photo["annotations"]]
    labels = [item["category_id"] for item in photo["annotations"]]
    drawn = draw_objects(np.array(small), boxes, labels, [classes[label].name for label in labels])
    return thumbnail_uri(np.asarray(drawn), _SIDE)
