"""Where this package's messages go. It lends its own handlers, and touches nobody else's."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from detectron2.utils import comm
from tqdm import tqdm

_LOGGER = logging.getLogger("detr_d2")
_FORMAT = logging.Formatter("[%(asctime)s] %(message)s", "%m-%d %H:%M:%S")


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if comm.is_main_process():
            with suppress(OSError):  # the terminal may have hung up, and the run must still save
                tqdm.write(self.format(record), sys.stdout)  # above any progress bar
                sys.stdout.flush()


class _ToParent(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logging.root.callHandlers(record)


@contextmanager
def _attached(handler: logging.Handler, timestamps: bool = True) -> Iterator[None]:
    level, propagate, handlers = _LOGGER.level, _LOGGER.propagate, [handler]
    if not _LOGGER.isEnabledFor(logging.INFO):
        # The caller's handlers go on getting only what they asked for.
        if propagate and not isinstance(handler, _Console):
            handlers.append(_ToParent(_LOGGER.getEffectiveLevel()))
        _LOGGER.setLevel(logging.INFO)
        _LOGGER.propagate = False
    handler.setFormatter(_FORMAT if timestamps else None)
    for lent in handlers:
        _LOGGER.addHandler(lent)
    try:
        yield
    finally:
        for lent in handlers:
            _LOGGER.removeHandler(lent)
            lent.close()
        _LOGGER.setLevel(level)
        _LOGGER.propagate = propagate


@contextmanager
def logging_to_console(timestamps: bool = True) -> Iterator[None]:
    with _attached(_Console(), timestamps):
        yield


@contextmanager
def logging_to_file(path: Path) -> Iterator[None]:
    """Only the first rank writes."""
    handler: logging.Handler = logging.NullHandler()
    if comm.is_main_process():
        handler = logging.FileHandler(path, encoding="utf-8", errors="replace")
    with _attached(handler):
        yield
