"""The exceptions that end a command without a traceback."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class UserError(Exception):
    """Names a cause and its cure. The programs print it alone and exit with status 2."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the work, which was saved first."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_status = 128 + signal_number


@contextmanager
def explaining_lack_of_memory(cure: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:  # on a CPU, torch has no class of its own for it
        text = f"{type(error).__name__} {error}"
        if not any(sign in text for sign in ("MemoryError", "allocate memory", "bad_alloc")):
            raise
        raise UserError(f"The machine ran out of memory. {cure}") from error


def bullet_list(lines: Sequence[object], most: int = 10) -> str:
    """Indented lines for a message, cut short after `most`."""
    shown = [f"\n  - {line}" for line in lines[:most]]
    if len(lines) > most:
        shown.append(f"\n  ... and {len(lines) - most} more")
    return "".join(shown)
