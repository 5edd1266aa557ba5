"""Records which keys of a config were assigned, so that explicit values differ from defaults.

Defaults are the values of `get_cfg`, of `add_detr_config`, and of the shipped and stock files.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from detr_d2.config.layers import is_recipe, read_layers
from detr_d2.errors import UserError

BOOKKEEPING_KEYS = ("USER_KEYS", "RESOLVED")


class RecordingCfgNode(CfgNode):
    """A `CfgNode` that knows its leaves' defaults, and which leaves were assigned since."""

    @cached_property
    def default_values(self) -> dict[str, Any]:
        return {}

    @cached_property
    def assigned_names(self) -> set[str]:
        return set()

    def __setitem__(self, name: str, value: Any) -> None:
        _start_recording(value)  # yacs merges only sections that have their parent's class
        self.assigned_names.add(name)
        super().__setitem__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        # The default protocol of `clone` and pickle would assign every item.
        return _restore_node, (dict(self), vars(self))

    def merge_from_file(self, cfg_filename: str, *args: Any, **kwargs: Any) -> None:
        super().merge_from_file(cfg_filename, *args, **kwargs)
        recipe_values: dict[str, Any] = {}
        explicit_keys = set(get_explicit_values(self))
        with suppress(UserError):  # a URL or a Python expression: all merged values stay explicit
            for path, values in read_layers(Path(cfg_filename)):
                if is_recipe(path):
                    recipe_values |= values
                    explicit_keys -= values.keys()
                else:
                    explicit_keys |= values.keys()
        set_default_values(self, recipe_values)
        set_explicit_keys(self, explicit_keys)


def get_explicit_values(cfg: CfgNode) -> dict[str, Any]:
    """By dotted key. All values of a node that does not record assignments are explicit."""
    return {key: node[name] for key, node, name in _iterate_leaves(cfg) if _is_explicit(node, name)}


def get_default_values(cfg: CfgNode) -> dict[str, Any]:
    """By dotted key, including the defaults that explicit values have replaced."""
    return {
        key: node.default_values[name]
        for key, node, name in _iterate_leaves(cfg)
        if name in getattr(node, "default_values", ())
    }


def set_default_values(cfg: CfgNode, values: Mapping[str, Any]) -> None:
    """Record `values` as the defaults of their keys. The current values do not change."""
    _start_recording(cfg)
    for key, node, name in _iterate_leaves(cfg):
        if key in values and isinstance(node, RecordingCfgNode):
            node.default_values[name] = deepcopy(values[key])
            node.assigned_names.discard(name)


def set_explicit_keys(cfg: CfgNode, keys: Collection[str]) -> None:
    """Mark `keys` as explicit. The current values of all other keys become their defaults."""
    leaves = list(_iterate_leaves(cfg))
    set_default_values(cfg, {key: node[name] for key, node, name in leaves if key not in keys})
    for key, node, name in leaves:
        if key in keys:
            node[name] = node[name]  # records the assignment
    cfg["USER_KEYS"] = tuple(sorted(keys))


def _is_explicit(node: CfgNode, name: str) -> bool:
    if name not in getattr(node, "default_values", ()) or name in node.assigned_names:
        return True
    return bool(node[name] != node.default_values[name])  # `dict.update` or `list.append`


def _iterate_leaves(node: CfgNode, prefix: str = "") -> Iterator[tuple[str, CfgNode, str]]:
    """Yields each leaf's dotted key, parent node and name in that node."""
    for name, value in node.items():
        if isinstance(value, Mapping):
            yield from _iterate_leaves(value, f"{prefix}{name}.")
        elif f"{prefix}{name}" not in BOOKKEEPING_KEYS:
            yield f"{prefix}{name}", node, name


def _start_recording(value: Any) -> None:
    """Changes the class in place, since the caller of `add_detr_config` keeps its own object."""
    if isinstance(value, CfgNode):
        object.__setattr__(value, "__class__", RecordingCfgNode)
        for child in value.values():
            _start_recording(child)


def _restore_node(items: dict[str, Any], attributes: dict[str, Any]) -> RecordingCfgNode:
    node = RecordingCfgNode()
    node.update(items)
    node.__dict__.update(attributes)
    return node
