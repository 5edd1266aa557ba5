"""The base of further heads, which learn and predict something more about each object."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from detectron2.config import CfgNode
from detectron2.structures import Instances
from detectron2.utils.registry import Registry
from torch import Tensor, nn

from detr_d2.errors import UserError
from detr_d2.modeling.batch import Sample
from detr_d2.modeling.network import NetworkOutput

QUERY_HEAD_REGISTRY = Registry("QUERY_HEAD")


class QueryHead(nn.Module, ABC):
    """Register a subclass that takes the config, and name it in MODEL.DETR.QUERY_HEADS.

    The head is saved with the model, and starts fresh from weights that lack it. The decoder's
    embeddings of the N objects are `output.states[-1, images, queries]`, [N, D].
    """

    @abstractmethod
    def losses(
        self, output: NetworkOutput, images: Tensor, queries: Tensor, samples: Sequence[Sample]
    ) -> dict[str, Tensor]:
        """images and queries [N] are the matches of all the samples' instances, in their order."""

    @abstractmethod
    def predict(
        self, output: NetworkOutput, images: Tensor, queries: Tensor, instances: Instances
    ) -> None:
        """Add fields to the N detections of one image."""


def add_query_heads(network: nn.Module, cfg: CfgNode) -> None:
    for name in cfg.MODEL.DETR.QUERY_HEADS:
        if name not in QUERY_HEAD_REGISTRY:
            raise UserError(
                f"The head {name} is not registered. Import the module that defines it."
            )
        network.add_module(name, QUERY_HEAD_REGISTRY.get(name)(cfg))
