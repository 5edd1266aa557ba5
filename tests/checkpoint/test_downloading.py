"""Downloads, from servers that the tests start on the loopback interface."""

import hashlib
import json
import socket
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote

import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import save

from detr_d2 import UserError
from detr_d2.checkpoint import downloading
from detr_d2.checkpoint.teacher import read_hub_config
from detr_d2.checkpoint.weights import read_weights

RESNET = json.dumps({"model_type": "resnet", "downsample_in_bottleneck": True}).encode()


def weights_of(value):
    return save({"value": torch.tensor([value])})


def value_in(name):
    return read_weights(name).tensors["value"].item()


class FileHandler(BaseHTTPRequestHandler):
    """Answers with the headers that the hub's client needs."""

    def do_GET(self):
        path = unquote(self.path)
        self.server.requests.append(path)
        body, commit = self.server.files.get(path, b""), self.server.commit
        if commit in path:
            body = self.server.files.get(path.replace(commit, self.server.revision), b"")
        status, error_code = self.server.error or (200 if body else 404, "")
        self.send_response(status)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        if status != 200 and self.server.names_errors:
            self.send_header("X-Error-Code", error_code or "EntryNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """serve(files) starts a server, which is also the hub. With None it never answers."""
    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path / "urls"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)

    def start(files):
        server = servers.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), FileHandler))
        server.files, server.requests, server.names_errors = files, [], True
        server.revision, server.commit, server.error = "main", "a" * 40, None
        server.url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        if files is not None:
            Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            servers.callback(server.shutdown)
        return server

    with ExitStack() as servers:
        yield start


def test_one_path_on_two_hosts_is_two_files(serve, caplog):
    servers = [serve({"/model.safetensors": weights_of(value)}) for value in (1, 2)]
    assert [value_in(f"{server.url}/model.safetensors") for server in servers * 2] == [1, 2, 1, 2]
    assert [len(server.requests) for server in servers] == [1, 1]
    assert "telemetry" not in caplog.text


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        ("o/m", "main"),
        ("o/m/model.safetensors", "main"),
        ("o/m@v2", "v2"),
        ("o/m@refs/pr/3/model.safetensors", "refs/pr/3"),
        ("o/m@v2/large/model.safetensors", "v2/large"),
    ],
)
def test_hub_names_bring_their_config_and_are_downloaded_once(serve, monkeypatch, name, folder):
    files = {"model.safetensors": weights_of(7), "config.json": RESNET}
    server = serve({f"/o/m/resolve/{folder}/{file}": body for file, body in files.items()})
    server.revision = folder.removesuffix("/large")
    assert read_weights(f"hf://{name}").facts == {"MODEL.RESNETS.STRIDE_IN_1X1": True}
    server.requests.clear()
    assert value_in(f"hf://{name}") == 7
    assert server.requests == [f"/o/m/resolve/{folder}/model.safetensors"]  # to see if it changed
    server.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert value_in(f"hf://{name}") == 7
    assert not server.requests


def serve_model(serve, files):
    return serve({f"/o/m/resolve/main/{file}": body for file, body in files.items()})


def test_a_cached_model_follows_a_push_and_outlives_the_hub(serve):
    server = serve_model(serve, {"model.safetensors": weights_of(1), "config.json": RESNET})
    assert value_in("hf://o/m") == 1
    server.commit, server.files["/o/m/resolve/main/model.safetensors"] = "b" * 40, weights_of(2)
    assert value_in("hf://o/m") == 2
    server.shutdown()
    server.server_close()
    assert value_in("hf://o/m") == 2


def test_pixel_statistics_are_never_silently_skipped(serve, monkeypatch):
    preprocessor = json.dumps({"image_mean": [0.2] * 3, "image_std": [0.4] * 3}).encode()
    files = {"model.safetensors": weights_of(1), "config.json": RESNET}
    serve_model(serve, files | {"preprocessor_config.json": preprocessor})
    for file in files:  # as transformers' `from_pretrained` fills the cache
        hf_hub_download("o/m", file)
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(UserError, match=r"preprocessor_config\.json is not"):
            read_weights("hf://o/m")
        assert read_hub_config("hf://o/m")["model_type"] == "resnet"  # a teacher needs none
    assert read_weights("hf://o/m").guesses["MODEL.PIXEL_MEAN"] == pytest.approx([51] * 3)


def test_offline_mode_without_a_cache_is_named(serve, monkeypatch):
    server = serve_model(serve, {"model.safetensors": weights_of(1)})
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE"):
        read_weights("hf://o/m")
    assert not server.requests


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ((401, "GatedRepo"), "gated"),
        ((403, "GatedRepo"), "gated"),
        ((401, "RepoNotFound"), "private"),
    ],
)
def test_a_gated_or_private_repository_says_to_log_in(serve, error, message):
    serve({}).error = error
    with pytest.raises(UserError, match=f"{message}.*hf auth login"):
        read_weights("hf://o/m")


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_hub_file_needs_no_config_but_must_exist(serve, is_mirror):
    serve({"/o/m/resolve/main/other.safetensors": weights_of(7)}).names_errors = not is_mirror
    assert value_in("hf://o/m/other.safetensors") == 7
    for name, cause in [("hf://o/m", "has no model.safetensors"), ("hf://m", "hf://owner/model")]:
        with pytest.raises(UserError, match=cause):
            read_weights(name)


def test_a_server_that_never_answers_is_given_up(serve, monkeypatch):
    monkeypatch.setattr(downloading, "_TIMEOUT", 0.2)
    server = serve(None)
    for name in ("hf://o/m", f"{server.url}/model.pth"):
        with pytest.raises(UserError, match=r"cannot be downloaded.*timed out"):
            read_weights(name)
    assert socket.getdefaulttimeout() is None
