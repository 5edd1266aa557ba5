"""The model's classes: from the config or, where that leaves them open, from its datasets."""

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, Metadata, MetadataCatalog

_WRAPPER_CLASSES = 80  # the official wrapper's default


def read_is_thing(cfg: CfgNode) -> list[bool]:
    """For each class, whether it is a thing or stuff."""
    count, stuff = cfg.MODEL.DETR.NUM_CLASSES, set(cfg.MODEL.DETR.STUFF_CLASSES)
    if not count or (cfg.MODEL.PANOPTIC_ON and not stuff):
        metadata = _find_metadata(cfg)
        count = count or _count_classes(metadata) or _WRAPPER_CLASSES
        if not stuff and count == _count_classes(metadata):  # otherwise its indices are not ours
            stuff = _indices(metadata, "stuff") - _indices(metadata, "thing")
    return [index not in stuff for index in range(count)]


def _find_metadata(cfg: CfgNode) -> Metadata:
    for name in (*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST):
        metadata = MetadataCatalog.get(name)
        if not _count_classes(metadata) and name in DatasetCatalog:
            DatasetCatalog.get(name)  # `register_coco_instances` names its classes on loading
        if _count_classes(metadata):
            return metadata
    return Metadata()


def _count_classes(metadata: Metadata) -> int:
    """A panoptic dataset lists things and stuff together, under either name."""
    is_panoptic = bool(_indices(metadata, "stuff"))
    stuff_classes = metadata.get("stuff_classes", []) if is_panoptic else []
    return max(len(metadata.get("thing_classes", [])), len(stuff_classes))


def _indices(metadata: Metadata, kind: str) -> set[int]:
    return set(metadata.get(f"{kind}_dataset_id_to_contiguous_id", {}).values())
