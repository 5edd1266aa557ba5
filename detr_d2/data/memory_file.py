"""Memory that forked workers share, without /dev/shm, of which a container has 64 MB."""

import os
import tempfile
from typing import BinaryIO


def memory_file() -> BinaryIO:
    """A file without a name. It is in memory on Linux, and in the page cache elsewhere."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("detr_d2"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)
