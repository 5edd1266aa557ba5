"""`--output`: names that never collide, one run at a time, and no file lost that is not ours."""

import os
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from detr_d2.data.datasets.locating import fold
from detr_d2.errors import UserError
from detr_d2.files import read_json, remove_partial_files
from detr_d2.inference.video import has_writer_settings, is_drawn_video, is_video
from detr_d2.overwrite_guard import check_outputs, is_own_output
from detr_d2.visualization.drawing import is_drawing

_LOCK = ".detr-d2.lock"
_NAME_LIST = ".detr-d2.json"  # the names that releases up to 0.2.0 have drawn
_MAX_NAME_BYTES = 230  # file systems allow 255, and suffixes are added


def picture_paths(files: Sequence[str], output: Path) -> dict[str, Path]:
    """Each input that is not an earlier run's picture, with the path of its own."""
    inside = os.path.join(output.resolve(), "")
    in_output = {file for file in files if os.path.realpath(file).startswith(inside)}
    files = [file for file in files if file not in in_output]
    is_picture = partial(_is_picture, output)
    if not files or not all(is_own_output(Path(file), is_picture) for file in in_output):
        raise UserError(f"--output {output} holds input files. Choose a folder of its own.")

    root = os.path.commonpath([os.path.dirname(os.path.abspath(file)) for file in files])
    paths, taken = {}, set()
    for file in files:
        name = _shortened(os.path.relpath(file, root))
        suffix = ".mp4" if is_video(file) else ".jpg"
        name += "" if name.lower().endswith(suffix) else suffix
        while fold(name) in taken:
            name += suffix
        taken.add(fold(name))
        paths[file] = output / name
    return paths


@contextmanager
def claiming(
    output: Path, pictures: Collection[Path], input_paths: Iterable[str] = ()
) -> Iterator[None]:
    """Refuses if one of `pictures` would replace a user's file, and keeps other runs out."""
    if output.is_file():
        raise UserError(f"--output {output} is a file. Give a folder.")
    check_outputs(pictures, partial(_is_picture, output), "--output", input_paths)
    output.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(output / _LOCK).acquire(timeout=0)
    except Timeout as error:
        raise UserError(
            f"Another run is writing to {output}. Wait for it, or choose another --output."
        ) from error
    with lock:
        for directory in {path.parent for path in pictures}:
            remove_partial_files(directory, (".jpg", ".mp4"))
        yield


def _shortened(path: str) -> str:
    folder, name = os.path.split(path)
    encoded = os.fsencode(name)
    if len(encoded) > _MAX_NAME_BYTES:
        start = encoded[: _MAX_NAME_BYTES - 9].decode(errors="ignore")
        name = f"{start}-{zlib.crc32(encoded):08x}"
    return os.path.join(folder, name)


def _is_picture(output: Path, path: Path) -> bool:
    if not is_video(path.name):
        return is_drawing(path)
    if is_drawn_video(path):
        return True
    # Videos of releases up to 0.2.0 have no mark, and their name alone may have been reused.
    name = str(path.resolve().relative_to(output.resolve()))
    return name in read_json(output / _NAME_LIST) and has_writer_settings(path)
