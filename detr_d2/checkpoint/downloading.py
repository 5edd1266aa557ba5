"""From a path, URL or `hf://` name to a local file."""

import hashlib
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from detectron2.utils.file_io import PathManager
from iopath.common.file_io import get_cache_dir

from detr_d2.errors import UserError
from detr_d2.files import read_json

HUB_CONFIGS = ("config.json", "preprocessor_config.json")  # they lie beside weights of these kinds:
HUB_SUFFIXES = (".safetensors", ".bin")
_HUB_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_HUB_NAME = re.compile(r"hf://([^/@]+/[^/@]+)(?:@(refs/pr/\d+|[^/]+))?(?:/(.*))?")
_LOG_IN = "log in with `hf auth login` or HF_TOKEN"
_TIMEOUT = 25  # seconds of silence after which a server is given up


def local_file(name: str, needs_preprocessor: bool = True) -> Path:
    """Weights from the hub have the `HUB_CONFIGS` of their commit beside them.

    `needs_preprocessor` is False for a model that does not use its pixel statistics.
    """
    if "://" in name:
        try:
            return (
                _from_hub(name, needs_preprocessor) if name.startswith("hf://") else _from_url(name)
            )
        except UserError:
            raise
        except Exception as error:  # each library and protocol has errors of its own
            reason = str(error).strip().partition("\n")[0]
            raise UserError(
                f"{name} cannot be downloaded ({reason}). "
                "Check the name and the network, or give a local file."
            ) from error
    path = Path(name).expanduser()
    for candidate in (path, *(path / file for file in _HUB_WEIGHTS)):
        if candidate.is_file():
            return candidate
    raise UserError(f"There is no weights file {name}. Give a file or an hf://owner/model name.")


def _from_url(url: str) -> Path:
    options = {}
    if url.startswith(("http://", "https://", "ftp://")):  # iopath's cache ignores the host
        digest = hashlib.sha256(url.encode()).hexdigest()[:16]
        options["cache_dir"] = str(Path(get_cache_dir(), digest))
    usual_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_TIMEOUT)  # iopath takes none, and would wait for ever
    try:
        return Path(PathManager.get_local_path(url, **options))
    finally:
        socket.setdefaulttimeout(usual_timeout)


def _from_hub(name: str, needs_preprocessor: bool) -> Path:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    if not (match := _HUB_NAME.fullmatch(name)):
        raise ValueError("a name is hf://owner/model, then optionally @revision and /file")
    repository, revision = match[1], unquote(match[2] or "main")
    try:
        file, path = _download_weights(
            repository, [match[3]] if match[3] else _HUB_WEIGHTS, revision
        )
        if file.suffix in HUB_SUFFIXES:
            commit = path.parents[len(file.parts) - 1].name  # snapshots/<commit>/<file>
            config_file, preprocessor_file = (str(file.with_name(one)) for one in HUB_CONFIGS)
            config_path = _download_config(name, repository, config_file, commit)
            # timm keeps its pixel statistics in config.json.
            is_timm = config_path and "pretrained_cfg" in read_json(config_path)
            if needs_preprocessor and not is_timm:
                _download_config(name, repository, preprocessor_file, commit)
    except GatedRepoError as error:
        raise UserError(
            f"{name} is a gated repository. Request access on its page, and {_LOG_IN}."
        ) from error
    except RepositoryNotFoundError as error:
        raise UserError(
            f"{name} does not exist, or is private. Check the name, or {_LOG_IN}."
        ) from error
    return path


def _download_weights(
    repository: str, candidates: Sequence[str], revision: str
) -> tuple[PurePosixPath, Path]:
    """The first of the candidate files that exists, and its path in the cache."""
    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError

    cached = [
        file
        for file in candidates
        if isinstance(hub.try_to_load_from_cache(repository, file, revision=revision), str)
    ]
    if not cached:
        # A download retries a silent hub for many minutes, so it is asked once. Any answer does.
        with suppress(HfHubHTTPError):
            url = hub.hf_hub_url(repository, candidates[0], revision=revision)
            hub.get_hf_file_metadata(url, timeout=_TIMEOUT)
    for file in dict.fromkeys([*cached, *candidates]):  # offline, only a cached one can succeed
        if path := _download_if_exists(repository, file, revision):
            return PurePosixPath(file), path
    raise FileNotFoundError(f"{repository} has no {' or '.join(candidates)}")


def _download_config(name: str, repository: str, file: str, commit: str) -> Path | None:
    """None only if the commit is known to lack the file, as defaults then take its place."""
    from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache
    from huggingface_hub.errors import LocalEntryNotFoundError

    if try_to_load_from_cache(repository, file, revision=commit) is _CACHED_NO_EXIST:
        return None
    try:
        return _download_if_exists(repository, file, commit)
    except LocalEntryNotFoundError as error:
        raise UserError(
            f"The weights of {name} are cached, but {file} is not, and the hub is offline or "
            "unreachable. Run once with the network, or give a local directory."
        ) from error


def _download_if_exists(repository: str, file: str, revision: str) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except LocalEntryNotFoundError as error:  # a failed connection, or a mirror's bare 404
        response = getattr(error.__cause__, "response", None)
        if response is not None and response.status_code == 404:
            return None
        raise
    except EntryNotFoundError:
        return None
