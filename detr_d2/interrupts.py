"""Ctrl-C, SIGTERM and SIGHUP, put off until the work can be saved."""

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from detectron2.utils import comm

from detr_d2.errors import Interrupted

STOP_SIGNALS = [signal.Signals[n] for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]
_received: list[int] = []


def pending_signal() -> int:
    """The signal that this process has put off, or 0."""
    return _received[0] if _received else 0


def heeded_signals() -> list[signal.Signals]:
    """Under nohup, a hang-up stays ignored."""
    return [n for n in STOP_SIGNALS if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]


@contextmanager
def deferring_signals() -> Iterator[None]:
    earlier = {}
    if threading.current_thread() is threading.main_thread():
        earlier = {number: signal.signal(number, _note) for number in heeded_signals()}
    try:
        yield
    finally:
        _received.clear()
        for number, handler in earlier.items():
            signal.signal(number, handler)


def interruptible[T](items: Iterable[T]) -> Iterator[T]:
    """For a loop that every rank runs: a signal ends it, and then all raise `Interrupted`."""
    for item in items:
        if pending_signal():
            break
        yield item
    if number := max(comm.all_gather(pending_signal())):
        raise Interrupted(number)


def _note(number: int, _: object) -> None:
    if number == signal.SIGINT and number in _received:
        raise KeyboardInterrupt  # a second Ctrl-C does not wait
    _received.append(int(number))
