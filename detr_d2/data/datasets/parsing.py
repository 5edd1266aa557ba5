"""Label files as text, JSON, YAML and XML, with messages that name the file and the cure."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

import yaml
from lxml import etree

from detr_d2.errors import UserError
from detr_d2.files import read_yaml

MAX_LABEL_BYTES = 2 * 2**30
# A comma before three digits may group thousands, unless what precedes it is 0 or too long.
_GROUPED = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_JSON_CELL = re.compile(r'\[?\{["}]')


def read_text(path: Path) -> str:
    try:
        text = _read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise _not_utf8(path) from error
    if "\0" in text[:4]:
        raise _not_utf8(path)
    return text


def read_lines(path: Path) -> list[str]:
    return [line.strip(" \t\xa0\ufeff\x1a") for line in read_text(path).splitlines()]


def parse_json(path: Path) -> Any:
    try:
        return json.loads(_read_bytes(path))
    except UnicodeDecodeError as error:
        raise _not_utf8(path) from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} cannot be read as JSON: {error}") from error


def parse_json_or_csv(path: Path) -> Any:
    """VIA and Label Studio also export their JSON in the cells of a table: a dict a row."""
    if path.suffix.lower() != ".csv":
        return parse_json(path)
    try:
        return [
            {key: json.loads(cell) if _JSON_CELL.match(cell) else cell for key, cell in row.items()}
            for row in csv.DictReader(io.StringIO(read_text(path), newline=""), restval="")
        ]
    except (csv.Error, ValueError, RecursionError) as error:
        raise UserError(f"{path} cannot be read ({error}). Export it as JSON.") from error


def parse_yaml(path: Path) -> Any:
    """Every value is text, so that a class called `no` stays one."""
    try:
        return read_yaml(path, yaml.BaseLoader)
    except UserError as error:
        if isinstance(error.__cause__, yaml.reader.ReaderError):
            raise _not_utf8(path) from error
        raise


def parse_xml(path: Path) -> Any:
    """The root element, decoded as the file declares."""
    parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True)
    try:
        root = etree.fromstring(_read_bytes(path).lstrip(), parser)
    except etree.XMLSyntaxError as error:
        if re.search("encoding|UTF-8", error.msg):
            raise _not_utf8(path) from error
        raise UserError(f"{path} is not well-formed XML ({error.msg})") from error
    declarations = root.getroottree().docinfo.internalDTD
    if declarations is not None and declarations.entities():
        raise UserError(f"{path} declares XML entities, which are never expanded")
    return root


def to_number(value: Any) -> float:
    """Also with a decimal comma."""
    if isinstance(value, str) and _GROUPED.fullmatch(value.strip()):
        raise ValueError(f"the comma in {value} may or may not group thousands. Use a point")
    try:
        return float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError):
        raise ValueError(f"{value!r} is not a number") from None


def to_size(width: Any, height: Any) -> tuple[int, int]:
    """A side that is not given is 0."""
    across, down = (round(to_number(str(side or "").strip() or 0)) for side in (width, height))
    return across, down


def _read_bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_LABEL_BYTES:
        raise UserError(f"{path} is larger than {MAX_LABEL_BYTES / 2**30:g} GiB. Split it up.")
    return path.read_bytes()


def _not_utf8(path: Path) -> UserError:
    return UserError(f"{path} is not UTF-8 text. Open it in an editor and save it as UTF-8.")
