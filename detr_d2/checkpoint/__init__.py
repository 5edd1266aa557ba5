"""Reading weights of any supported origin, and writing ours."""

from detectron2.utils.file_io import PathManager
from iopath.common.file_io import g_pathmgr

# iopath's telemetry is broken, and prints a traceback. Its global manager makes the cache's folder.
PathManager.set_logging(False)
g_pathmgr.set_logging(False)
