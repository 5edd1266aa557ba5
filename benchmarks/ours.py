"""Our side of the speed comparison, through the interfaces that users call."""

from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import HookBase

from benchmarks.work import Work, images_per_second, now, serve
from detr_d2 import DetrDatasetMapper, DetrTrainer, Predictor, SimCLRTrainer, read_image
from detr_d2.api import make_config
from detr_d2.cli.main import main


def training_settings(work: Work) -> dict[str, Any]:
    return {
        "MODEL.WEIGHTS": work.weights,
        "MODEL.DEVICE": work.device,
        "SOLVER.IMS_PER_BATCH": len(work.batches[0]),
        "SOLVER.MAX_ITER": len(work.batches),
        "SOLVER.AMP.ENABLED": work.variant != "fp32",
        "MODEL.COMPILE": work.variant == "compiled",
        "MODEL.CUDA_GRAPHS": work.variant == "graphs",
        "SOLVER.CHECKPOINT_MINUTES": 0,
        "OUTPUT_DIR": work.scratch,
    }


def detection_settings(work: Work) -> dict[str, Any]:
    return {
        "DATASETS.TRAIN": work.labels,
        "DATASETS.TEST": (),
        "MODEL.MASK_ON": work.task != "boxes",
        "MODEL.PANOPTIC_ON": work.task == "panoptic",
        "INPUT.MOSAIC.PROB": 0,
        "MODEL.RESNETS.RES5_DILATION": 1,  # the peer's network
        "INPUT.MIN_SIZE_TRAIN": tuple(work.sizes),
    }


class _Timed(BaseException):
    """Ends a run before it saves and reports."""


class _Stopwatch(HookBase):
    def __init__(self, work: Work) -> None:
        self.work = work

    def after_step(self) -> None:
        trainer = self.trainer
        if trainer.iter + 1 == self.work.warm_up:
            self.start = now(self.work)
        if trainer.finished:
            steps, seconds = trainer.max_iter - self.work.warm_up, now(self.work) - self.start
            waiting = trainer.storage.history("data_time").avg(steps) * steps / seconds
            raise _Timed({"rate": steps * len(self.work.batches[0]) / seconds, "waiting": waiting})


def _time_steps(work: Work, trainer: Any) -> dict[str, float]:
    trainer.register_hooks([_Stopwatch(work)])
    try:
        trainer.train()
    except _Timed as timed:
        return timed.args[0]
    raise RuntimeError("the run ended before its last step")


def train(work: Work) -> dict[str, float]:
    # The batches are those that the peer gets; only their scales need pinning to the peer's.
    class PinnedScales(DetrTrainer):
        @classmethod
        def build_mapper(cls, cfg: CfgNode, is_train: bool) -> Any:
            mapper = DetrDatasetMapper(cfg.clone())
            mapper.cfg.defrost()

            def pinned(image: dict[str, Any]) -> dict[str, Any]:
                mapper.cfg.INPUT.MIN_SIZE_TRAIN = (work.sizes[image["sample_index"].iteration],)
                return mapper(image)

            return pinned

    settings = training_settings(work) | detection_settings(work)
    return _time_steps(work, PinnedScales(make_config("detr_r50_finetune", settings)))


def simclr(work: Work) -> dict[str, float]:
    settings = training_settings(work) | {"MODEL.WEIGHTS": "", "SIMCLR.INPUT_SIZE": work.sizes[0]}
    return _time_steps(
        work, SimCLRTrainer(make_config("simclr_r50", settings, unlabeled=work.labels))
    )


def precision(work: Work) -> str:
    """A model that was trained here predicts in `auto`. Both sides read published weights."""
    return "fp32" if work.variant == "fp32" else "auto"


def predict(work: Work) -> dict[str, float]:
    predictor = Predictor(
        work.weights,
        threshold=work.threshold,
        size=work.sizes[0],
        device=work.device,
        precision=precision(work),
        overrides={"MODEL.CUDA_GRAPHS": work.variant == "graphs"},
    )
    if not work.variant.endswith(".onnx"):
        return images_per_second(work, map(predictor, work.batches))

    import onnxruntime

    session = onnxruntime.InferenceSession(Path(work.weights, work.variant))
    images = (predictor.prepare(read_image(batch[0]))["image"] for batch in work.batches)
    feeds = ({"images": image.permute(1, 2, 0)[None].numpy()} for image in images)
    return images_per_second(work, (session.run(None, feed) for feed in feeds))


def evaluate(work: Work) -> dict[str, float]:
    settings = {
        "MODEL.WEIGHTS": work.weights,
        "MODEL.DEVICE": work.device,
        "DATASETS.TEST": work.labels,
        "INPUT.MIN_SIZE_TEST": work.sizes[0],
        "TEST.PRECISION": precision(work),
        "OUTPUT_DIR": work.scratch,
    }
    main(["train", "--eval-only", *(str(word) for pair in settings.items() for word in pair)])
    return {}  # the whole process is timed


if __name__ == "__main__":
    serve({"train": train, "simclr": simclr, "predict": predict, "evaluate": evaluate})
