"""Writing files so that a crash leaves the old one whole, and reading YAML as data only."""

import hashlib
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from detr_d2.errors import UserError

MAX_YAML_ALIASES = 32  # nested aliases multiply: a few dozen more can stand for gigabytes


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write to. It becomes `path` only once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A name of its own for each writer, short enough for any file system. Writers read the suffix.
    scratch = path.with_name(f".partial-{path.stem[:40]}-{secrets.token_hex(4)}{path.suffix[:12]}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def remove_partial_files(directory: Path, suffixes: tuple[str, ...] = ("",)) -> None:
    """Deletes the scratch files of `replacing` that a killed process has left."""
    for path in directory.glob(f".partial-*-{'[0-9a-f]' * 8}*"):
        if path.name.endswith(suffixes) and path.is_file():
            path.unlink()


def compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: object, indent: int | None = None) -> None:
    write_text(path, json.dumps(value, indent=indent))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} cannot be read as JSON: {error}") from error


def read_yaml(path: Path, loader: type[yaml.SafeLoader] | type[yaml.BaseLoader]) -> Any:
    try:
        content = path.read_bytes()
        aliases = sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(content))
        if aliases > MAX_YAML_ALIASES:
            raise UserError(f"{path} has {aliases} aliases; the limit is {MAX_YAML_ALIASES}.")
        return yaml.load(content, loader)
    except (OSError, ValueError, yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} cannot be read as plain YAML: {error}") from error
