"""From `--input` to files."""

import glob
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from detr_d2.data.datasets.records import Record
from detr_d2.data.images import SUFFIXES, probe, walk, walk_folders
from detr_d2.data.unlabeled import read_photos
from detr_d2.errors import UserError, bullet_list
from detr_d2.inference.video import VIDEO_SUFFIXES, is_video

logger = logging.getLogger(__name__)

_ANY_SUFFIX = ("",)


class Inputs(NamedTuple):
    files: list[str]
    of_other_kinds: list[str]  # in the same folders, but neither images nor videos


def find_inputs(patterns: Sequence[str], videos: bool = True) -> Inputs:
    """The files that paths, folders and globs stand for, each once."""
    suffixes = SUFFIXES + VIDEO_SUFFIXES if videos else SUFFIXES
    files: dict[str, str] = {}
    others: dict[str, str] = {}
    for pattern in patterns:
        matches = [pattern] if os.path.exists(pattern) else sorted(_glob(pattern))
        is_found = False
        for match in matches:
            for file in walk(Path(match), _ANY_SUFFIX) if os.path.isdir(match) else [match]:
                is_input = file == pattern or file.lower().endswith(suffixes)
                (files if is_input else others).setdefault(file_identity(file), file)
                is_found |= is_input
        if not is_found:
            raise UserError(f"{pattern} matches no image{' or video' if videos else ''}.")
    return Inputs(list(files.values()), [others[key] for key in others if key not in files])


def build_input_filter(patterns: Sequence[str], files: Iterable[str]) -> Callable[[str], bool]:
    """Whether a `file_identity` is of one of `files`, or of a deleted file that was among them."""
    identities = set(map(file_identity, files))
    directories = set(map(os.path.dirname, identities))
    roots = tuple(os.path.join(os.path.realpath(pattern), "") for pattern in patterns)

    def is_input(identity: str) -> bool:
        if os.path.exists(identity):
            return identity in identities
        return os.path.dirname(identity) in directories or identity.startswith(roots)

    return is_input


def exceeds_limit(error: UserError) -> bool:
    """Whether reading or preparing an image failed on a limit of ours, though it is undamaged.

    Every other error of `read_image` is raised from that of a decoder.
    """
    return error.__cause__ is None or isinstance(error.__cause__, Image.DecompressionBombError)


def refuse_oversized(messages: Sequence[str], consequence: str) -> None:
    if messages:
        raise UserError(
            f"{len(messages)} images exceed a limit. {consequence}{bullet_list(messages)}"
        )


def read_input_photos(patterns: Sequence[str], skip_oversized: bool = False) -> list[Record]:
    """For a dataset, which cannot hold videos. Those in folders are counted and passed over."""
    inputs = find_inputs(patterns)
    videos = list(filter(is_video, inputs.files))
    photos = [file for file in inputs.files if not is_video(file)]
    cure = "Labelling tools take images, so save its frames first, with ffmpeg say."
    if refused := [video for video in videos if video in patterns or not photos]:
        raise UserError(f"{refused[0]} is a video. {cure}")
    if videos:
        logger.warning("Leaving out %d videos, such as %s. %s", len(videos), videos[0], cure)
    records, non_photos = read_photos(photos)
    if not skip_oversized:
        readable = {*non_photos, *(record["file_name"] for record in records)}
        messages = _find_limit_errors([photo for photo in photos if photo not in readable])
        refuse_oversized(messages, "The dataset would lack them, so it is not written:")
    if not records:
        raise UserError("None of the input files could be read.")
    return records


def _find_limit_errors(files: Sequence[str]) -> list[str]:
    messages = []
    for file in files:
        try:
            probe(file)
        except UserError as error:
            if exceeds_limit(error):
                messages.append(str(error))
    return messages


def file_identity(file: str) -> str:
    """The same for every way to a file's folder. A link to a file is a file of its own."""
    folder, name = os.path.split(file)
    return os.path.join(os.path.realpath(folder), name)


def _glob(pattern: str) -> Iterator[str]:
    """Python's own `**` would go round a loop of links dozens of times."""
    parts = Path(pattern).parts
    if "**" not in parts:
        yield from glob.glob(pattern)
        return
    place = parts.index("**")
    for root in glob.glob(str(Path(*parts[:place]))):
        if place == len(parts) - 1:
            yield root
            continue
        for folder, _ in walk_folders(Path(root)):
            yield from _glob(str(Path(glob.escape(folder), *parts[place + 1 :])))
