"""Ranks, played by threads, share the decoding of images."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from detr_d2.data import images
from tests.data.datasets.writers import write_files


class Ranks:
    """What the probes use of Detectron2's `comm`, and of `socket`."""

    def __init__(self, hosts):
        self.hosts, self.own, self.sent = hosts, threading.local(), {}
        self.barrier = threading.Barrier(len(hosts), timeout=20)

    def get_world_size(self):
        return len(self.hosts)

    def get_rank(self):
        return self.own.rank

    def gethostname(self):
        return self.hosts[self.own.rank]

    def all_gather(self, value):
        self.sent[self.own.rank] = value
        self.barrier.wait()
        gathered = [self.sent[rank] for rank in range(len(self.hosts))]
        self.barrier.wait()
        return gathered


@pytest.mark.parametrize(
    ("hosts", "starts", "block", "decodings"),
    [
        ("aaa", [0, 0, 0], images.ranks_sharing_probes, 5),
        ("aba", [0, 0, 0], images.ranks_sharing_probes, 10),
        ("aaa", [0, 4, 4], images.ranks_sharing_probes, 6),
        ("aaa", [0, 0, 0], nullcontext, 15),
    ],
)
def test_a_machine_decodes_each_image_once(tmp_path, monkeypatch, hosts, starts, block, decodings):
    write_files(tmp_path, {f"{n}.png": b"?" if n == 2 else None for n in range(5)})
    paths = list(images.walk(tmp_path))
    expected = list(map(repr, images.probe_all(paths)))
    ranks, decoded, probe = Ranks(hosts), [], images.probe
    monkeypatch.setattr(images, "comm", ranks)
    monkeypatch.setattr(images, "socket", ranks)
    monkeypatch.setattr(images, "probe", lambda path: decoded.append(path) or probe(path))

    def as_rank(rank):
        ranks.own.rank = rank
        with block():
            return list(map(repr, images.probe_all(paths[starts[rank] :])))

    with ThreadPoolExecutor(len(hosts)) as pool:
        assert list(pool.map(as_rank, range(len(hosts)))) == [expected[n:] for n in starts]
    assert len(decoded) == decodings
