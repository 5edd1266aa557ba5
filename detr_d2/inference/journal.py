"""`predictions.json`, valid after every image, and the journal that a later run goes on from.

The list grows in place: each image's entries overwrite the closing bracket and add a new one, so a
full disk needs no room for a second copy. Before that, a line of the journal records where the
entries end and the checksum up to there. It tells finished work from a torn write or an edit.
"""

import json
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

from detr_d2.errors import UserError
from detr_d2.files import replacing
from detr_d2.inference.coco_results import Entry
from detr_d2.inference.inputs import file_identity

_OPENING, _CLOSING = b"[", b"\n]\n"
_BLOCK_BYTES = 2**24
_GONE = "gone"


class Step(NamedTuple):
    """A finished image or frame. A video ends with a step without a frame."""

    file: str = ""
    frame: int | None = None
    stamp: str = ""  # the file's size and time
    images: int = 0
    detections: int = 0
    damage: str = ""
    start: int = 0  # the place of its entries in predictions.json
    end: int = len(_OPENING)
    checksum: int = zlib.crc32(_OPENING)


class PredictionJournal:
    """An earlier run's results stay until the first `add`, or with `resume` for good.

    The journal's first line holds the settings, the next ones the steps, and after an orderly end
    the last one holds the number of steps that count.
    """

    def __init__(
        self,
        output: Path,
        settings: dict[str, Any],
        resume: bool,
        is_input: Callable[[str], bool] | None = None,
    ) -> None:
        """To resume, `is_input` must hold for the `file_identity` of every finished file."""
        self.path, self._journal_path = output / "predictions.json", output / ".detr-d2.journal"
        self.settings, self.steps = settings, [Step()]
        self._files: tuple[FileIO, FileIO] | None = None
        self._journal_size = 0
        if os.path.lexists(self.path):
            earlier_settings, earlier_steps = self._read_verified()
            if resume:
                self._check_settings(earlier_settings)
                if is_input:
                    self._check_inputs(earlier_steps, is_input)
                self._go_on_from(earlier_steps)
                self._files = self._open()
        self._resumed = {(step.file, step.frame): step for step in self.steps}

    def is_finished(self, file: str, frame: int | None = None) -> bool:
        """By the run that this one goes on from."""
        return (file_identity(file), frame) in self._resumed

    def finished_entries(self, file: str, frame: int | None) -> list[Entry]:
        return self.entries(self._resumed[file_identity(file), frame])

    def entries(self, step: Step) -> list[Entry]:
        with self.path.open("rb") as listing:
            listing.seek(step.start)
            return json.loads(b"[" + listing.read(step.end - step.start).lstrip(b",") + b"]")

    def add(
        self, file: str, frame: int | None, entries: list[Entry] | None, damage: str = ""
    ) -> None:
        """`entries` is None for the end of a video."""
        listing, journal = self._files = self._files or self._open()
        last = self.steps[-1]
        if not self._is_as_we_left_it():
            raise self._edited()
        text = b"".join(b",\n" + json.dumps(entry).encode() for entry in entries or ())
        text = text.lstrip(b",") if last.end == len(_OPENING) else text
        step = Step(
            file_identity(file),
            frame,
            _stamp(file),
            images=last.images + (entries is not None),
            detections=last.detections + len(entries or ()),
            damage=damage,
            start=last.end,
            end=last.end + len(text),
            checksum=zlib.crc32(text, last.checksum),
        )
        try:
            self._journal_size = _write_at(journal, self._journal_size, _line(step))
            _write_at(listing, last.end, text + _CLOSING)
            self.steps.append(step)
        except BaseException:  # a full disk, or a signal
            _end_list(listing, self.steps[-1].end)
            raise

    def close(self) -> None:
        if self._files:
            listing, journal = self._files
            with listing, journal, suppress(OSError):  # without this line, it reads as if killed
                _write_at(journal, self._journal_size, _line(len(self.steps)))
                journal.truncate()
                os.fsync(listing.fileno())
                os.fsync(journal.fileno())

    def _open(self) -> tuple[FileIO, FileIO]:
        """Cuts both files back to `steps`."""
        if len(self.steps) == 1:
            self.path.unlink(missing_ok=True)
        else:
            with FileIO(self.path, "r+") as listing:
                _end_list(listing, self.steps[-1].end)
        self._journal_path.touch()
        journal = FileIO(self._journal_path, "r+")
        self._journal_size = _write_at(
            journal, 0, b"".join(map(_line, [self.settings, *self.steps]))
        )
        journal.truncate()
        if len(self.steps) == 1:
            with replacing(self.path) as scratch:
                scratch.write_bytes(_OPENING + _CLOSING)
        return FileIO(self.path, "r+"), journal

    def _is_as_we_left_it(self) -> bool:
        assert self._files
        status = self.path.stat()
        is_same_file = os.path.samestat(status, os.fstat(self._files[0].fileno()))
        return is_same_file and status.st_size == self.steps[-1].end + len(_CLOSING)

    def _read_verified(self) -> tuple[dict[str, Any], list[Step]]:
        try:
            *lines, _torn = self._journal_path.read_bytes().split(b"\n")
            settings, *rows = map(json.loads, lines)
            was_killed = not isinstance(rows[-1], int)
            steps = [Step(*row) for row in (rows if was_killed else rows[: rows[-1]])]
            size = self.path.stat().st_size
        except (FileNotFoundError, ValueError, TypeError, IndexError) as error:
            raise self._edited() from error

        with self.path.open("rb") as listing:
            listing.seek(max(0, size - len(_CLOSING)))
            is_closed = listing.read() == _CLOSING
        if was_killed and len(steps) > 1 and size < steps[-1].end + len(_CLOSING):
            steps.pop()  # killed before or while it wrote the last entries
            is_whole = not is_closed or size == steps[-1].end + len(_CLOSING)
        else:
            is_whole = is_closed and size == steps[-1].end + len(_CLOSING)
        if not is_whole or _checksum(self.path, steps[-1].end) != steps[-1].checksum:
            raise self._edited()
        return settings, steps

    def _check_settings(self, settings: dict[str, Any]) -> None:
        if unknown := [name for name in self.settings if name not in settings]:
            raise UserError(
                f"{self.path} was begun by a release that did not record {' or '.join(unknown)}. "
                "Leave out --resume to start again."
            )
        changed = [name for name, value in self.settings.items() if settings[name] != value]
        # The defaults of other options follow from these two, so the user need not have set them.
        if "--weights" in changed:
            changed = ["--weights"]
        elif "--raw-scores" in changed:
            changed = [name for name in changed if name != "--threshold"]
        if changed:
            raise UserError(
                f"{self.path} was begun with another {' and '.join(changed)}. "
                "Give the same options, or leave out --resume to start again."
            )

    def _check_inputs(self, steps: list[Step], is_input: Callable[[str], bool]) -> None:
        for file in dict.fromkeys(step.file for step in steps[1:]):
            if not is_input(file):
                raise UserError(
                    f"{self.path} was begun with another --input, which had {file}. "
                    "Give that --input too, or choose another --output."
                )

    def _go_on_from(self, steps: list[Step]) -> None:
        for step in steps[1:]:
            if _stamp(step.file) not in (step.stamp, _GONE):
                break  # its entries are stale, and the list can only be cut at its end
            self.steps.append(step)

    def _edited(self) -> UserError:
        return UserError(
            f"{self.path} is not as detr-d2 left it, and its changes would be lost. "
            "Move it away, or choose another --output."
        )


def _stamp(file: str) -> str:
    try:
        status = os.stat(file)
    except FileNotFoundError:
        return _GONE
    return f"{status.st_size} {status.st_mtime_ns}"


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _write_at(file: FileIO, position: int, content: bytes) -> int:
    """Returns where it ends. A write to a filling disk is cut short before the next one fails."""
    file.seek(position)
    rest = memoryview(content)
    while rest:
        rest = rest[file.write(rest) :]
    return position + len(content)


def _end_list(listing: FileIO, position: int) -> None:
    listing.truncate(_write_at(listing, position, _CLOSING))


def _checksum(path: Path, length: int) -> int:
    checksum = 0
    with path.open("rb") as file:
        for start in range(0, length, _BLOCK_BYTES):
            checksum = zlib.crc32(file.read(min(_BLOCK_BYTES, length - start)), checksum)
    return checksum
