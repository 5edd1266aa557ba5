import errno
import multiprocessing
import os
import resource
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from detr_d2.data import dataset_mapper
from detr_d2.data.build import TrainLoader, load_batches
from detr_d2.data.datasets.loading import load_data
from detr_d2.data.memory_file import memory_file
from detr_d2.data.packed_batch import PackedBatch
from detr_d2.data.photo_cache import PhotoCache
from detr_d2.data.scenes import write_small_objects
from detr_d2.data.tile_grid import Tile
from tests.tiny import sample, tiny_config


def numbered(key):
    torch.manual_seed(key)
    return sample(120, 130, 3) | {"key": key}


def test_large_batches_need_neither_shared_memory_nor_many_descriptors(monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("/dev/shm is full")

    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", refuse)
    keys, limits = (
        np.arange(512).reshape(8, 64).tolist(),
        resource.getrlimit(resource.RLIMIT_NOFILE),
    )
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 64, limits[1]))
    try:
        batches = list(load_batches(tiny_config({"DATALOADER.NUM_WORKERS": 2}), numbered, keys))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [[one["key"] for one in batch] for batch in batches] == keys
    for one in (batch[-1] for batch in batches):
        expected = numbered(one["key"])
        assert one["image"].equal(expected["image"])
        assert one["instances"].gt_masks.tensor.equal(expected["instances"].gt_masks.tensor)


def test_without_room_for_semaphores_the_trainer_loads_by_itself(monkeypatch, caplog):
    def refuse():
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(multiprocessing.get_context("fork"), "Lock", refuse)
    cfg = tiny_config({"DATALOADER.NUM_WORKERS": 2})
    assert list(load_batches(cfg, lambda _: os.getpid(), [[0]])) == [[os.getpid()]]
    assert "--shm-size" in caplog.text


@given(st.permutations(range(3)), st.sampled_from([torch.bool, torch.bfloat16, torch.int64]))
def test_tensors_of_any_layout_come_out_as_they_went_in(order, dtype):
    tensor = torch.randint(2, (41, 43, 47)).to(dtype).permute(order)
    batch = [tensor, tensor[::2], tensor[1:], tensor[:0], tensor[:1].expand(40, -1, -1)]
    batch.append(torch.nn.functional.pad(tensor.flatten(), (200_000, 200_000)))
    with memory_file() as file:
        unpacked = PackedBatch.of(batch, file.fileno()).unpack()
    assert all(map(torch.equal, batch, unpacked)) and unpacked[0].stride() == tensor.stride()


@settings(max_examples=30)
@given(st.lists(st.integers(0, 7), max_size=40))
def test_the_cache_gives_each_photo_its_own_pixels_while_it_overwrites_others(keys):
    photos = [np.random.randint(256, size=(4 + 2 * key, 9, 3), dtype=np.uint8) for key in range(8)]
    cache = PhotoCache(capacity=450)  # the last photo does not fit at all
    for key in keys:
        assert np.array_equal(
            cache.read(key, photos[key].copy, Tile(1, 2, 5)), photos[key][2:7, 1:6]
        )


@pytest.mark.parametrize("workers", [0, 2])
def test_each_photo_is_decoded_once_for_tiles_that_mostly_hold_objects(
    tmp_path, monkeypatch, workers
):
    def logged(path, *arguments, **options):
        with open(tmp_path / "log", "a") as log:
            print(path, file=log)
        return read_image(path, *arguments, **options)

    read_image = dataset_mapper.read_image
    monkeypatch.setattr(dataset_mapper, "read_image", logged)
    write_small_objects(tmp_path, 3, 0, (400, 600), objects=2)
    data = load_data([str(tmp_path / "annotations.json")], [], "boxes")
    tiles = {"INPUT.TILES.SIDE": 64, "INPUT.TILES.WHOLE_IMAGES": 0, "SOLVER.MAX_ITER": 25}
    cfg = tiny_config(tiles | {"DATALOADER.NUM_WORKERS": workers})
    loader = TrainLoader(cfg, data.train, data.classes, dataset_mapper.DetrDatasetMapper(cfg))
    batches = list(loader)
    assert list(Counter((tmp_path / "log").read_text().split()).values()) == [1, 1, 1]
    assert 65 < sum(len(one["instances"]) > 0 for batch in batches for one in batch) < 95
    assert next(loader.iterate_from(17))[2]["image"].equal(batches[17][2]["image"])
