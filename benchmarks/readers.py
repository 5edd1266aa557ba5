"""Time and memory of finding and reading labels, at a usual size and at ten times that.

    python -m benchmarks.readers [--images 500] [--formats coco voc]

Images are links to one tiny file, so that the labels are what is measured.
"""

import argparse
import json
import os
import shutil
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from tabulate import tabulate

from detr_d2.data.datasets.discovery import discover
from detr_d2.data.datasets.reading import read_entries
from detr_d2.data.datasets.records import Annotation, Category, new_record
from detr_d2.data.datasets.writing import WRITABLE, write_dataset

SIDE = 64
BOXES = [(8 * n, 8, 8 * n + 6, 40) for n in range(7)]  # as many as a COCO image has
Writer = Callable[[Path, Path, list[str]], None]  # folder, image, stems


def by_our_writer(name: str, folder: Path, image: Path, stems: list[str]) -> None:
    objects = [Annotation(bbox=list(box), category_id=0, iscrowd=0) for box in BOXES]
    records = [new_record(str(image), stem, objects, (SIDE, SIDE)) for stem in stems]
    write_dataset(folder, name, [Category(0, "bar")], {"train": records})


def link_images(folder: Path, image: Path, stems: list[str]) -> None:
    (folder / "images").mkdir(parents=True)
    for stem in stems:
        os.link(image, folder / "images" / f"{stem}.png")


def file_an_image(suffix: str, text: str, folder: Path, image: Path, stems: list[str]) -> None:
    link_images(folder, image, stems)
    (folder / "labels").mkdir()
    for stem in stems:
        (folder / "labels" / f"{stem}{suffix}").write_text(text)


def one_file(
    name: str, frame: str, glue: str, part: str, folder: Path, image: Path, stems: list[str]
) -> None:
    """The names have a stale prefix, which makes finding the images the slow way."""
    link_images(folder, image, stems)
    parts = (part.replace("NAME", f"C:/old/{stem}.png") for stem in stems)
    (folder / name).write_text(frame.replace("PARTS", glue.join(parts)))


def png_masks(folder: Path, image: Path, stems: list[str]) -> None:
    link_images(folder, image, stems)
    ids = np.zeros((SIDE, SIDE), np.uint8)
    for number, (x0, y0, x1, y1) in enumerate(BOXES, 1):
        ids[y0:y1, x0:x1] = number
    (folder / "masks").mkdir()
    for stem in stems:
        Image.fromarray(ids).save(folder / "masks" / f"{stem}.png")


def zipped(folder: Path, image: Path, stems: list[str]) -> None:
    plain = folder.with_name("plain")
    WRITERS["voc"](plain, image, stems)
    shutil.make_archive(str(folder / "export"), "zip", plain)


def each_box(template: str) -> str:
    return "".join(template.format(*box) for box in BOXES)


VOC_OBJECT = (
    "<object><name>bar</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    "</bndbox></object>"
)
CVAT_BOXES = each_box('<box label="bar" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>')
SIZED = [{"x": x0, "y": y0, "width": x1 - x0, "height": y1 - y0} for x0, y0, x1, y1 in BOXES]
VIA_IMAGE = {
    "filename": "NAME",
    "regions": [{"shape_attributes": {"name": "rect", **box}} for box in SIZED],
}
HUB_ROW = {"file_name": "NAME", "objects": {"bbox": [list(box.values()) for box in SIZED]}}
WRITERS: dict[str, Writer] = {
    **{name: partial(by_our_writer, name) for name in WRITABLE},
    "voc": partial(file_an_image, ".xml", f"<annotation>{each_box(VOC_OBJECT)}</annotation>"),
    "darknet": partial(file_an_image, ".txt", "".join(f"0 .{n + 1} .5 .1 .5\n" for n in range(7))),
    "kitti": partial(file_an_image, ".txt", each_box("bar 0 0 0 {} {} {} {} 1 1 1 0 0 9 0\n")),
    "via": partial(one_file, "via.json", "[PARTS]", ",", json.dumps(VIA_IMAGE)),
    "cvat": partial(
        one_file,
        "cvat.xml",
        "<annotations>PARTS</annotations>",
        "",
        f'<image name="NAME">{CVAT_BOXES}</image>',
    ),
    "csv": partial(one_file, "boxes.csv", "PARTS", "", each_box("NAME,{},{},{},{},bar\n")),
    "huggingface": partial(one_file, "metadata.jsonl", "PARTS", "\n", json.dumps(HUB_ROW)),
    "masks": png_masks,
    "zip": zipped,
}


def read(folder: Path, images: int) -> None:
    reading = read_entries(discover(folder, "boxes").splits["train"], [], "boxes")
    [records] = reading.records.values()
    assert sum(len(record["annotations"]) for record in records) == images * len(BOXES)


def measure(write: Writer, images: int) -> tuple[float, float]:
    """CPU seconds, and the peak of Python's own allocations in MB."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        image, folder = Path(scratch, "image.png"), Path(scratch, "data")
        Image.new("RGB", (SIDE, SIDE)).save(image)
        write(folder, image, [f"{number:06d}" for number in range(images)])
        start = time.process_time()
        read(folder, images)
        seconds = time.process_time() - start
        tracemalloc.start()  # it slows reading, hence the second pass
        read(folder, images)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return seconds, peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=500)
    parser.add_argument("--formats", nargs="+", choices=WRITERS, default=list(WRITERS))
    arguments = parser.parse_args()
    sizes = arguments.images, 10 * arguments.images
    rows = []
    for name in arguments.formats:
        seconds, megabytes = zip(*(measure(WRITERS[name], size) for size in sizes), strict=True)
        rows.append([name, *seconds, *megabytes])
    headers = ["Format", *(f"{unit}, {size:,}" for unit in ("CPU s", "MB") for size in sizes)]
    print(tabulate(rows, headers, "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
