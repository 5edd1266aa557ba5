"""Progress of long work: a bar on a terminal, and otherwise a line in the log now and then."""

import logging
import time
from collections.abc import Iterable, Iterator

from detectron2.utils import comm
from tqdm import tqdm

logger = logging.getLogger(__name__)

LINE_SECONDS = 20


def progress_bar(title: str, total: int | None, done: int = 0, unit: str = "it") -> tqdm:
    """Shown by the first rank, and only on a terminal."""
    hidden = None if comm.is_main_process() else True
    return tqdm(desc=title, total=total, initial=done, unit=unit, leave=False, disable=hidden)


def tracked[T](items: Iterable[T], title: str, total: int | None, unit: str = "it") -> Iterator[T]:
    start = last_line = time.monotonic()
    with progress_bar(title, total, unit=unit) as bar:
        for done, item in enumerate(items, 1):
            yield item
            bar.update()
            if bar.disable and (now := time.monotonic()) - last_line > LINE_SECONDS:
                last_line = now
                line = tqdm.format_meter(done, total, now - start, 0, title, unit=unit)
                logger.info("%s", line)
