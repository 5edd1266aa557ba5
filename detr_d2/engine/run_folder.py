"""OUTPUT_DIR: whose it is, its config, and the checkpoints to resume from."""

import logging
import os
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.utils import comm
from filelock import FileLock, Timeout

from detr_d2.checkpoint import format1
from detr_d2.checkpoint.weights import Weights, read_weights
from detr_d2.engine.run_outputs import (
    check_evaluation_outputs,
    check_model_outputs,
    check_training_outputs,
)
from detr_d2.errors import UserError
from detr_d2.files import remove_partial_files, replacing, write_text
from detr_d2.logs import logging_to_file

logger = logging.getLogger(__name__)


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.latest_evaluation = self.path / "latest"  # the best one's files are in `path` itself

    @contextmanager
    def opened(self, is_training: bool = True) -> Iterator[None]:
        """Refuses to replace the user's files, keeps other runs out, and logs into the folder."""
        if is_training:
            check_training_outputs(self.path, has_checkpoints=bool(self.checkpoints()))
        else:
            check_evaluation_outputs(self.path)
        log_name = "log.txt" if is_training else "log_eval.txt"
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                if comm.is_main_process():
                    stack.enter_context(FileLock(self.path / ".lock", timeout=0))
                stack.enter_context(logging_to_file(self.path / log_name))
            except Timeout as error:
                raise UserError(
                    f"Another run is using {self.path}. Choose another OUTPUT_DIR."
                ) from error
            except OSError as error:
                raise UserError(f"OUTPUT_DIR {self.path} cannot be written: {error}") from error
            yield

    def for_evaluation(self) -> "RunFolder":
        """This folder or, if it belongs to a training run, a new one inside it."""
        folder = self.path
        if (self.path / "config.yaml").exists() or (self.path / "log.txt").exists():
            names = (f"evaluation-{n}" if n > 1 else "evaluation" for n in count(1))
            folder = next(self.path / name for name in names if not (self.path / name).exists())
        return RunFolder(comm.all_gather(folder)[0])

    def checkpoints(self) -> list[Path]:
        return sorted(self.path.glob(f"model_{'[0-9]' * 7}.pth"))

    def mark_latest(self, keep: int) -> None:
        *_, latest = paths = self.checkpoints()
        write_text(self.path / "last_checkpoint", latest.name)  # for Detectron2's own tools
        for path in paths[:-keep]:
            path.unlink()

    def read_latest_checkpoint(self) -> Weights | None:
        """The newest one that is whole. Damaged ones are set aside, so that they are not pruned."""
        weights, damaged = None, []
        for path in reversed(self.checkpoints()):
            if _is_whole(path):
                weights = read_weights(str(path))
                break
            damaged.append(path)
        if len(set(comm.all_gather(weights and Path(weights.name).name))) > 1:
            raise UserError(f"The machines see different checkpoints in {self.path}. Share it.")
        if weights is None:
            if damaged:
                raise UserError(f"{damaged[0]} is damaged, and there is no earlier checkpoint.")
            return None
        if weights.training is None:
            raise UserError(f"{weights.name} has no training state. Use it as MODEL.WEIGHTS.")
        check_model_outputs(self.path, weights.facts["MODEL.META_ARCHITECTURE"] == "SimCLR")
        for path in damaged if comm.is_main_process() else ():
            logger.warning("%s is damaged. Going back to %s.", path, weights.name)
            path.replace(path.with_suffix(".damaged"))
        if weights.description["format_version"] == 1:
            weights.training = format1.upgraded_training(weights.training)
        return weights

    def check_usable(self, resume: bool) -> None:
        """Refuses a folder whose models would be overwritten by a run that starts at step 1."""
        models = sorted(path.name for path in self.path.glob("[!.]*.pth"))
        if models and not resume:
            raise UserError(
                f"{self.path} holds another run ({', '.join(models[:4])}). "
                "Continue it with --resume, or choose another OUTPUT_DIR."
            )
        if models and not self.checkpoints():
            raise UserError(
                f"{self.path} has another run's {models[-1]} but no checkpoint to resume from. "
                "Give it as MODEL.WEIGHTS, with another OUTPUT_DIR."
            )

    def begin(self, cfg: CfgNode, resumed: bool) -> None:
        """Writes the config. What an earlier attempt left is kept under numbered names."""
        comm.synchronize()
        if not comm.is_main_process():
            return
        path, text = self.path / "config.yaml", cfg.dump()
        stale = [] if resumed else ["metrics.json", "results.json", "suspected_labels.json"]
        if resumed and not cfg.DATASETS.TEST and (self.path / "results.json").exists():
            stale += ["results.json", "inference"]  # they describe an earlier model_best.pth
        if path.exists() and path.read_text(encoding="utf-8") != text:
            stale.append(path.name)
        for old in filter(Path.exists, map(self.path.joinpath, stale)):
            names = (old.with_suffix(f".{number}{old.suffix}") for number in count(1))
            old.rename(next(name for name in names if not name.exists()))
        write_text(path, text)
        remove_partial_files(self.path)

    def keep_latest_evaluation(self) -> None:
        """Its files become the run's own."""
        for source in filter(Path.is_file, self.latest_evaluation.rglob("*")):
            with replacing(self.path / source.relative_to(self.latest_evaluation)) as scratch:
                shutil.copyfile(source, scratch)


def _is_whole(path: Path) -> bool:
    """torch writes a zip file, and does not compare its checksums when it reads one."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, EOFError, NotImplementedError, ValueError):
        return False
