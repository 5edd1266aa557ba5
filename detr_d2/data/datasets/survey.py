"""The one place where label files are recognised: for `--data`, and for an entry read later."""

import codecs
import re
from dataclasses import replace
from pathlib import Path

from detr_d2.data.datasets.formats import FORMATS
from detr_d2.data.datasets.image_finder import ImageFinder
from detr_d2.data.datasets.locating import absolute, dataset_root, fold
from detr_d2.data.datasets.records import Findings, Split
from detr_d2.data.datasets.sources import Format, Source, Tree
from detr_d2.data.images import SUFFIXES, walk

READABLE = ", ".join(dict.fromkeys(format.title for format in FORMATS.values()))
_LABEL_SUFFIXES = (
    *{suffix for format in FORMATS.values() for suffix in format.suffixes},
    *(".ndjson", ".geojson", ".parquet", ".arrow", ".tfrecord", ".record", ".mat", ".odgt"),
    *(".xlsx", ".xls", ".ods", ".pkl", ".npy", ".npz", ".h5"),
    *(".zip", ".tar", ".gz", ".tgz", ".7z", ".rar"),
)
_NOT_LABELS = re.compile(
    r"readme|licen[cs]e|requirements|label_config|.*\.ya?ml$"
    r"|(classes|labels|labelmap|(class_|label_)?names|class_list)\.txt$"
)
_SAMPLE_BYTES = 2**23  # from each end of a large file


def survey(given: Path, root: Path | None = None) -> tuple[list[Source], Tree]:
    """The sources in a folder or file. What no format takes stays in `Tree.unclaimed`."""
    root = root or dataset_root(given)
    given = absolute(given)
    files = list(walk(given, SUFFIXES + _LABEL_SUFFIXES)) if given.is_dir() else [str(given)]
    images = [file for file in files if file.lower().endswith(SUFFIXES)]
    others = [Path(file) for file in files if not file.lower().endswith(SUFFIXES)]
    owners = {file: _recognise(file) for file in others}
    candidates = {
        file: owner
        for file, owner in owners.items()
        if owner or not _NOT_LABELS.match(fold(file.name))
    }
    tree = Tree(given if given.is_dir() else given.parent, root, images, candidates)
    sources: list[Source] = []
    for format in FORMATS.values():
        own = [file for file, owner in tree.unclaimed.items() if owner is format]
        found = format.group(format, own, tree)
        tree.claim(file for source in found for file in source.files)
        tree.labelled += [source.files[0] for source in found]
        sources += found
    return sources, tree


def _recognise(file: Path) -> Format | None:
    formats = [format for format in FORMATS.values() if file.suffix.lower() in format.suffixes]
    if not formats or not file.is_file():
        return None
    with file.open("rb") as stream:
        content = stream.read(min(size := file.stat().st_size, _SAMPLE_BYTES))
        stream.seek(max(size - _SAMPLE_BYTES, len(content)))
        content += stream.read()
    # Text in another encoding is recognised too, so that reading it can say what is wrong.
    content = content.replace(b"\0", b"").lstrip(codecs.BOM_UTF8 + codecs.BOM_UTF16)
    return next((format for format in formats if format.recognise(file, content)), None)


def read_source(source: Source, finder: ImageFinder, findings: Findings) -> Split:
    """Records with the paths of their images, not yet validated."""
    split = source.format.read(source, findings)
    split = replace(split, unreadable=split.unreadable + source.unreadable)
    if source.format.names_images:
        finder.locate(split, source.path, source.root, findings)
    return split
