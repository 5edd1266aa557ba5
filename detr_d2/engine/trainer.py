"""`DetrTrainer`: trains and evaluates DETR, and Detectron2's own detectors."""

import inspect
import logging
import shlex
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm
from torch import nn

from detr_d2.checkpoint.loading import load_weights
from detr_d2.checkpoint.weights import Weights, described_weights
from detr_d2.config.loading import apply_layer
from detr_d2.config.provenance import with_user_keys
from detr_d2.data.build import Batch, InferenceLoader, Mapper, TrainLoader
from detr_d2.data.dataset_mapper import DetrDatasetMapper
from detr_d2.data.datasets.entries import CHECKED
from detr_d2.data.datasets.loading import Records
from detr_d2.data.datasets.register import CheckedSet, checked_set, standard_dict
from detr_d2.data.images import ranks_sharing_probes
from detr_d2.data.tile_grid import uses_tiles
from detr_d2.data.tile_records import labelled_tiles, unlabeled_tiles
from detr_d2.device import tune_cpu
from detr_d2.engine.base_trainer import BaseTrainer
from detr_d2.engine.classifier_fit import ClassifierFit
from detr_d2.engine.eval_hook import Validation
from detr_d2.engine.novelty_fit import NoveltyFit
from detr_d2.engine.run_folder import RunFolder
from detr_d2.engine.run_outputs import check_inference_outputs
from detr_d2.errors import UserError, explaining_lack_of_memory
from detr_d2.evaluation.evaluator import DetectionEvaluator
from detr_d2.evaluation.run_files import RunFiles
from detr_d2.evaluation.setup_file import write_setup
from detr_d2.evaluation.testing import inference_on_dataset, log_results, write_results
from detr_d2.evaluation.verdict import judge
from detr_d2.files import read_json
from detr_d2.labelling.self_training import SelfTraining
from detr_d2.modeling.build import build_model
from detr_d2.modeling.operating_point import OperatingPoint
from detr_d2.recipe.datasets import test_set
from detr_d2.recipe.resolve import Resolved, as_resolved, resolve, with_output_dir
from detr_d2.visualization.report import write_report

logger = logging.getLogger(__name__)

_TRAINERS: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()  # by model
# Of the models that were loaded to be evaluated. Training chooses one at each evaluation.
_OPERATING_POINTS: weakref.WeakKeyDictionary[nn.Module, OperatingPoint] = (
    weakref.WeakKeyDictionary()
)


class DetrTrainer(BaseTrainer):
    """Use it as Detectron2's `DefaultTrainer`. Each `build_*` method may be overridden alone.

    Example:
        trainer = DetrTrainer(cfg)
        trainer.register_hooks([MyHook()])
        trainer.resume_or_load(resume=False)
        results = trainer.train()
    """

    purpose = "train"
    memory_cure = (
        "Lower INPUT.MIN_SIZE_TRAIN, INPUT.MAX_SIZE_TRAIN or TEST.IMS_PER_BATCH, or raise "
        "SOLVER.ACCUMULATE, which keeps the batch and works with --resume."
    )

    def __init__(self, cfg: CfgNode, overrides: Mapping[str, Any] | None = None) -> None:
        super().__init__(cfg, overrides)
        _TRAINERS[self.model] = _TRAINERS[self.final_model] = weakref.ref(self)

    def _resolve(self, cfg: CfgNode) -> Resolved:
        resolved = super()._resolve(cfg)
        is_chosen = cfg.INPUT.TILES.SIDE < 0 and not self._resumed
        if is_chosen and uses_tiles(resolved.cfg) and not self._loads_tiles(resolved.cfg):
            logger.info("Your own mapper or loader cuts no tiles, so the model sees whole images.")
            apply_layer(cfg := with_user_keys(cfg), {"INPUT.TILES.SIDE": 0})
            return super()._resolve(cfg)
        return resolved

    @classmethod
    def _loads_tiles(cls, cfg: CfgNode) -> bool:
        has_our_loaders = all(
            inspect.getattr_static(cls, name) is vars(DetrTrainer)[name]
            for name in ("build_train_loader", "build_test_loader")
        )
        mappers = (cls.build_mapper(cfg, is_train) for is_train in (True, False))
        return has_our_loaders and all(
            isinstance(one, DetrDatasetMapper) and one.augmentations is None for one in mappers
        )

    @property
    def is_evaluation_due(self) -> bool:
        period = self.cfg.TEST.EVAL_PERIOD if self.cfg.DATASETS.TEST else 0
        return self.finished or bool(period and self.step.completed_steps % period == 0)

    @classmethod
    def build_model(cls, cfg: CfgNode) -> nn.Module:
        return build_model(as_resolved(cfg))

    @classmethod
    def build_mapper(cls, cfg: CfgNode, is_train: bool) -> Mapper:
        """Anything that turns a standard dataset dict into a sample."""
        return DetrDatasetMapper(cfg, is_train)

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Iterable[Batch]:
        """Any iterable of batches will do, but only ours resumes exactly and can self-train."""
        cfg = as_resolved(cfg, "train")
        data = checked_set(cfg.DATASETS.TRAIN[0])
        return TrainLoader(cfg, data.records, data.classes, cls.build_mapper(cfg, True))

    @classmethod
    def build_test_loader(cls, cfg: CfgNode, dataset_name: str) -> Iterable[Batch]:
        cfg = as_resolved(cfg)
        data = test_set(cfg, dataset_name)
        return cls._inference_loader(cfg, data, data.records)

    @classmethod
    def _inference_loader(cls, cfg: CfgNode, data: CheckedSet, records: Records) -> InferenceLoader:
        mapper = cls.build_mapper(cfg, False)
        return InferenceLoader(
            cfg, records, lambda record: mapper(standard_dict(record, data.classes, False))
        )

    @classmethod
    def run_evaluator(
        cls, cfg: CfgNode, model: nn.Module, dataset_name: str, evaluator: DatasetEvaluator
    ) -> dict[str, Any]:
        negatives = None
        if isinstance(evaluator, DetectionEvaluator):
            evaluator.operating_point = _OPERATING_POINTS.get(model)
            if evaluator.dataset.negatives:
                data = evaluator.dataset
                negatives = cls._inference_loader(cfg, data, evaluator.dataset.negatives)
        loader = cls.build_test_loader(cfg, dataset_name)
        return inference_on_dataset(cfg, model, loader, evaluator, negatives)

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> DatasetEvaluator:
        cfg = as_resolved(cfg)
        names = cfg.DATASETS.TEST
        number = names.index(dataset_name) if dataset_name in names else 0
        folder = Path(cfg.OUTPUT_DIR, f"inference_{number + 1}" if number else "inference")
        return DetectionEvaluator(test_set(cfg, dataset_name), folder)

    def build_hooks(self) -> list[HookBase]:
        *hooks, writers = super().build_hooks()
        cfg, train, unlabeled = self.cfg, self.resolved.data.train, self.resolved.unlabeled
        labelled = cache(partial(labelled_tiles, cfg))
        self_training = None
        if unlabeled and train:
            photos = unlabeled_tiles(cfg, unlabeled.records)
            hooks.append(self_training := SelfTraining(cfg, labelled(train), photos))
        if train and not cfg.MODEL.DETR.FROZEN_WEIGHTS:
            if cfg.MODEL.DETR.PROJECTION_DIM or cfg.MODEL.TEACHER.KEEP:
                hooks.append(ClassifierFit(labelled(train), self_training))
            if getattr(getattr(self.model, "network", None), "novelty_filter", None):
                # It comes first, as self-training must find the filter cleared.
                hooks.insert(0, NoveltyFit(labelled(train)))
        if cfg.DATASETS.TEST:
            hooks.append(Validation([checked_set(name) for name in cfg.DATASETS.TEST]))
        return [*hooks, writers]

    @classmethod
    def test(
        cls,
        cfg: CfgNode,
        model: nn.Module,
        evaluators: DatasetEvaluator | Sequence[DatasetEvaluator] | None = None,
    ) -> dict[str, Any]:
        """Results on DATASETS.TEST, by set if there are several. Only the first rank gets them.

        Files go into OUTPUT_DIR or, if that holds a run, into a new folder inside it.
        """
        trainer = _TRAINERS.get(model, lambda: None)()
        if trainer and not (cfg.RESOLVED and cfg.DATASETS == trainer.cfg.DATASETS):
            # Classes and seen images are the model's, whatever it started from.
            cfg = resolve(cfg, "evaluate", described_weights("The model", trainer.describe())).cfg
        cfg = as_resolved(cfg)
        cfg = with_output_dir(cfg, RunFolder(cfg.OUTPUT_DIR).for_evaluation().path)
        names = cfg.DATASETS.TEST
        given = [evaluators] if isinstance(evaluators, DatasetEvaluator) else evaluators
        if given is not None and len(given) != len(names):
            raise UserError(f"There are {len(names)} test sets, but {len(given)} evaluators.")
        evaluators = given or [cls.build_evaluator(cfg, name) for name in names]
        # Training has checked the directory of its own evaluations before its first step.
        if not (trainer and Path(cfg.OUTPUT_DIR) == trainer.folder.latest_evaluation):
            for evaluator in evaluators:
                if isinstance(evaluator, DetectionEvaluator):
                    check_inference_outputs(evaluator.folder)
        results = {}
        for name, evaluator in zip(names, evaluators, strict=True):
            figures = cls.run_evaluator(cfg, model, name, evaluator)
            log_results(name.removesuffix(CHECKED), figures)
            results[name.removesuffix(CHECKED)] = figures
        return next(iter(results.values())) if len(results) == 1 else results

    @classmethod
    def evaluate(cls, cfg: CfgNode, weights: Weights | None = None) -> dict[str, Any]:
        """`--eval-only`: load MODEL.WEIGHTS, test it, and write `results.json`."""
        tune_cpu()
        folder = RunFolder(cfg.OUTPUT_DIR).for_evaluation()
        cure = "Lower TEST.IMS_PER_BATCH or INPUT.MIN_SIZE_TEST."
        with folder.opened(is_training=False), explaining_lack_of_memory(cure):
            with ranks_sharing_probes():
                given, resolved = with_user_keys(cfg), resolve(cfg, "evaluate", weights)
            cfg = with_output_dir(resolved.cfg, folder.path)
            model = cls.build_model(cfg)
            load_weights(model, resolved.sources, resolved.data.classes, complete=True)
            _OPERATING_POINTS[model] = resolved.sources[0].operating_point
            results = write_results(folder.path, cls.test(cfg, model))
            write_setup(folder.path, resolved, given, resolved.sources[0].name)
            logger.info("The results are in %s.", folder.path / "results.json")
            return results

    def finish(self) -> dict[str, Any]:
        if not comm.is_main_process():
            return {}
        self.checkpointer.save("model_final")
        best, results = self.folder.path / "model_best.pth", self.folder.path / "results.json"
        if not any(isinstance(hook, Validation) for hook in self._hooks):
            self.checkpointer.save(best.stem)
        if (self.folder.path / "metrics.json").exists():
            logger.info("The report is %s.", write_report([self.folder.path]))
            if verdict := judge(RunFiles.read(self.folder.path)):
                logger.info("Its verdict:\n%s", verdict)
        logger.info(
            "Done. To use the model:\n  detr-d2 predict --weights %s --input PHOTOS --output found",
            shlex.quote(str(best)),
        )
        return read_json(results) if results.exists() else {}
