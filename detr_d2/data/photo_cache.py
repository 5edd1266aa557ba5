"""Decoded photos that all of a loader's workers share, so that many crops cost one decoding."""

import fcntl
import mmap
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from detr_d2.data.memory_file import memory_file
from detr_d2.data.tile_grid import Tile

CACHE_BYTES = 600_000_000  # holds the largest photo that can be read; taken only as it fills
_ENTRIES = 2**16


class PhotoCache:
    """A ring in which the newest photo overwrites the oldest."""

    def __init__(self, capacity: int = CACHE_BYTES) -> None:
        # Locks on a file's bytes, unlike semaphores, end with a worker that is killed.
        self._locks = memory_file()
        weakref.finalize(self, self._locks.close)
        self._ring = np.frombuffer(mmap.mmap(-1, capacity), np.uint8)
        numbers = np.frombuffer(mmap.mmap(-1, 8 * (1 + 4 * _ENTRIES)), np.int64)
        self._written = numbers[:1]  # bytes, since the start
        self._entries = numbers[1:].reshape(_ENTRIES, 4)  # key, start, height, width

    def serving[K, T](self, load: Callable[[K], T]) -> Callable[[K], T]:
        """`load`, within which `read_part` uses this cache."""

        def cached_load(key: K) -> T:
            token = _CURRENT.set(self)
            try:
                return load(key)
            finally:
                _CURRENT.reset(token)

        return cached_load

    def read(self, key: int, decode: Callable[[], np.ndarray], tile: Tile | None) -> np.ndarray:
        entry = self._entries[key % _ENTRIES]
        with self._locked(1 + key % _ENTRIES):  # whoever wants the same photo waits for it
            with self._locked(0):
                stored_key, start, height, width = entry.tolist()
                if height and stored_key == key and self._written[0] - start <= len(self._ring):
                    return _part(self._photo_at(start, height, width), tile).copy()
            photo = decode()
            if photo.size <= len(self._ring):
                with self._locked(0):
                    entry[:] = key, self._append(photo), *photo.shape[:2]
        return _part(photo, tile)

    def _append(self, photo: np.ndarray) -> int:
        start = int(self._written[0])
        room = len(self._ring) - start % len(self._ring)
        if photo.size > room:
            start += room
        self._written[0] = start + photo.size
        self._photo_at(start, *photo.shape[:2])[:] = photo
        return start

    def _photo_at(self, start: int, height: int, width: int) -> np.ndarray:
        return self._ring[start % len(self._ring) :][: height * width * 3].reshape(height, width, 3)

    @contextmanager
    def _locked(self, byte: int) -> Iterator[None]:
        fcntl.lockf(self._locks, fcntl.LOCK_EX, 1, byte)
        try:
            yield
        finally:
            fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, byte)


_CURRENT: ContextVar[PhotoCache | None] = ContextVar("photo_cache", default=None)


def read_part(name: Hashable, decode: Callable[[], np.ndarray], tile: Tile | None) -> np.ndarray:
    """`decode()`, uint8 [H, W, 3], or a tile of it. The loader's cache may have it under `name`."""
    if cache := _CURRENT.get():
        return cache.read(hash(name), decode, tile)
    return _part(decode(), tile)


def _part(photo: np.ndarray, tile: Tile | None) -> np.ndarray:
    return tile.cut(photo) if tile else photo
