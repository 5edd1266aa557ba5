"""Working ahead and in batches, on as many photos as their pixels leave room for."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future

MAX_PIXELS_HELD = 32_000_000  # by each stage; a larger photo goes through alone


def batches[T](items: Iterable[T], most: int, pixels: Callable[[T], int]) -> Iterator[list[T]]:
    batch: list[T] = []
    for item in items:
        batch.append(item)
        if len(batch) == most or sum(map(pixels, batch)) > MAX_PIXELS_HELD:
            yield batch
            batch = []
    if batch:
        yield batch


def map_ahead[T, R](
    pool: Executor,
    function: Callable[[T], R],
    items: Iterable[T],
    most: int,
    pixels: Callable[[T], int],
) -> Iterator[R]:
    """`pool.map`, which would take in all items at once, kept to a few."""
    pending: deque[tuple[Future[R], int]] = deque()
    for item in items:
        pending.append((pool.submit(function, item), pixels(item)))
        while len(pending) > most or sum(held for _, held in pending) > MAX_PIXELS_HELD:
            yield pending.popleft()[0].result()
    while pending:
        yield pending.popleft()[0].result()
