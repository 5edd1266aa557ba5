"""Zips, unpacked once into the user's cache. An entry names a file in one as `export.zip/file`."""

import hashlib
import lzma
import os
import shutil
import tempfile
import zlib
from pathlib import Path
from zipfile import BadZipFile, ZipFile, ZipInfo

from detr_d2.data.datasets.records import printable
from detr_d2.errors import UserError
from detr_d2.progress import tracked

MAX_FILES = 500_000
MAX_BYTES = 50 * 2**30
MAX_RATIO = 100  # of the unpacked size to the zip's own, from ALWAYS_ALLOWED_BYTES on
ALWAYS_ALLOWED_BYTES = 2**30
_UTF8_NAMES = 0x800  # a flag of the zip format


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "detr_d2", "datasets")


def is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def through_zip(path: Path) -> Path:
    """Where a path that may lead into a zip is on disk."""
    archive = next(filter(is_zip, [path, *path.parents]), None)
    return unpack(archive) / path.relative_to(archive) if archive else path


def unpack(path: Path) -> Path:
    try:
        with ZipFile(path) as archive:
            members = [member for member in archive.infolist() if not _is_folder(member)]
            listing = ascii([(m.filename, m.file_size, m.CRC) for m in members])
            folder = cache_folder() / hashlib.sha256(listing.encode()).hexdigest()[:20]
            if not folder.is_dir():
                _extract(archive, members, path, folder)
    except (BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError) as error:
        raise UserError(f"{path} is damaged ({error}). Download it again.") from error
    except RuntimeError as error:
        raise UserError(
            f"{path} has a password or an unusual compression. Unpack it, and give the folder."
        ) from error
    return folder


def _extract(archive: ZipFile, members: list[ZipInfo], path: Path, folder: Path) -> None:
    size = sum(member.file_size for member in members)  # ZipFile reads no more than is declared
    limit = min(MAX_BYTES, max(ALWAYS_ALLOWED_BYTES, MAX_RATIO * path.stat().st_size))
    if size > limit or len(members) > MAX_FILES:
        raise UserError(
            f"{path} unpacks to {size:,} bytes in {len(members):,} files; the limits are "
            f"{limit:,} and {MAX_FILES:,}. If you trust it, unpack it and give the folder."
        )
    names = [_name_parts(member, path) for member in members]
    folder.parent.mkdir(parents=True, exist_ok=True)
    if size > shutil.disk_usage(folder.parent).free:
        raise UserError(f"{folder.parent} has no room for {path}. Set XDG_CACHE_HOME to a folder.")
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
        unpacked = Path(scratch, "files")
        unpacked.mkdir()
        for member, parts in tracked(zip(members, names, strict=True), "Unpacking", len(members)):
            target = unpacked.joinpath(*parts)
            target.parent.mkdir(parents=True, exist_ok=True)
            # A link becomes a plain file, so nothing can be written through one.
            with archive.open(member) as packed, target.open("wb") as file:
                shutil.copyfileobj(packed, file)
        try:
            unpacked.rename(folder)
        except OSError:
            if not folder.is_dir():  # else another process was quicker
                raise


def _is_folder(member: ZipInfo) -> bool:
    return member.filename.endswith(("/", "\\"))


def _name_parts(member: ZipInfo, path: Path) -> list[str]:
    name = member.filename
    if not member.flag_bits & _UTF8_NAMES:  # macOS writes UTF-8 without saying so
        name = os.fsdecode(name.encode("cp437", "replace"))
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
    if ".." in parts or not parts:
        raise UserError(f"{path} holds {printable(name)}, which would lie outside its folder.")
    return parts
