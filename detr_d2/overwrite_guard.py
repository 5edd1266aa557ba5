"""The check that a writer makes before its work: only its own earlier output may be replaced.

Output is recognised by its content. A list of names would go stale when a file is replaced,
copied or moved.
"""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from detr_d2.errors import UserError

# Whether a file has the content of one kind of output. It may raise on content of another kind.
OutputPredicate = Callable[[Path], bool]


def check_outputs(
    paths: Iterable[Path],
    predicate: OutputPredicate,
    option: str,
    input_paths: Iterable[str] = (),
) -> None:
    """Raises a `UserError` unless each path is unused, or holds output that is not an input.

    Args:
        paths: the files that the command will create or replace.
        predicate: recognises this writer's output. That of another writer is not replaced.
        option: the flag or config key that chose `paths`, for the message.
        input_paths: the files that the command reads, under any name or link.
    """
    paths = list(paths)
    for directory in {path.parent for path in paths}:
        _check_directory(directory, option)
    existing_paths = [path for path in paths if os.path.lexists(path)]
    if not existing_paths:
        return
    input_inodes = set(map(_get_inode, input_paths)) - {None}
    for path in existing_paths:
        if _get_inode(path) in input_inodes:
            raise UserError(f"{path} is an input and would be lost. Choose another {option}.")
        if not is_own_output(path, predicate):
            raise UserError(
                f"{path} is not recognised as earlier output of this command, and would be lost. "
                f"Choose another {option}, or move that file away."
            )


def is_own_output(path: Path, predicate: OutputPredicate) -> bool:
    try:
        return path.is_file() and predicate(path)
    except Exception:  # each parser has its own errors for a file of another kind
        return False


def _check_directory(directory: Path, option: str) -> None:
    ancestor = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    if not ancestor.is_dir():
        raise UserError(f"{option} cannot be written: {ancestor} is a file, not a directory.")
    if not os.access(ancestor, os.W_OK | os.X_OK):
        raise UserError(f"{option} cannot be written: {ancestor} is read-only.")


def _get_inode(path: str | Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino
