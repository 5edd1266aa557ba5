"""SimCLR pretraining and DETR for Detectron2."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detr_d2.api import Run, evaluate, pretrain, train
    from detr_d2.config.keys import add_detr_config
    from detr_d2.data.dataset_mapper import DetrDatasetMapper
    from detr_d2.data.datasets.register import register_dataset
    from detr_d2.data.images import read_image
    from detr_d2.engine.trainer import DetrTrainer
    from detr_d2.errors import UserError
    from detr_d2.inference.predictor import Predictor
    from detr_d2.modeling.step_context import get_step_context
    from detr_d2.pretraining.trainer import SimCLRTrainer

__version__ = "0.3.0"
__all__ = [
    "DetrDatasetMapper",
    "DetrTrainer",
    "Predictor",
    "Run",
    "SimCLRTrainer",
    "UserError",
    "add_detr_config",
    "evaluate",
    "get_step_context",
    "pretrain",
    "read_image",
    "register_dataset",
    "train",
]

_MODULES = {
    "DetrDatasetMapper": "data.dataset_mapper",
    "DetrTrainer": "engine.trainer",
    "Predictor": "inference.predictor",
    "SimCLRTrainer": "pretraining.trainer",
    "UserError": "errors",
    "add_detr_config": "config.keys",
    "get_step_context": "modeling.step_context",
    "read_image": "data.images",
    "register_dataset": "data.datasets.register",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `detr-d2 --help` does not wait for torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "add_detr_config":
        # Whoever adds the keys goes on to build these meta-architectures by name.
        import_module("detr_d2.modeling.meta_arch")
        import_module("detr_d2.pretraining.simclr")
    return getattr(import_module(f"detr_d2.{_MODULES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
