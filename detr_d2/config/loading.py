"""Builds a config from files and `KEY VALUE` overrides, with forgiving types."""

import ast
import difflib
import os
from collections.abc import Mapping, Sequence
from typing import Any

from detectron2.config import CfgNode

from detr_d2.config.assignments import BOOKKEEPING_KEYS, get_explicit_values, set_explicit_keys
from detr_d2.config.keys import default_config
from detr_d2.config.layers import find_config, flatten, is_recipe, read_layers
from detr_d2.errors import UserError

SPLITS = ("train", "val", "test")


def load_config(
    config_file: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
) -> CfgNode:
    cfg = default_config()
    for path, values in read_layers(find_config(os.fspath(config_file))):
        own_keys = [key for key in values if _is_own_key(cfg, key)]
        try:
            add_keys(cfg, {key: values[key] for key in own_keys})
            apply_layer(cfg, values, by_user=not is_recipe(path))
        except UserError as error:
            raise UserError(f"In the config {path}: {error}") from error
    apply_layer(cfg, overrides or {})
    return cfg


def apply_layer(cfg: CfgNode, values: Mapping[str, Any], by_user: bool = True) -> None:
    """Set one file's values, or the overrides, and withdraw the earlier ones that they replace."""
    values = {key: value for key, value in values.items() if key not in BOOKKEEPING_KEYS}
    solver, given = cfg.SOLVER, set(get_explicit_values(cfg))
    old_length, old_steps = solver.MAX_ITER, solver.STEPS
    update(cfg, values)
    if "SOLVER.EPOCHS" in values and "SOLVER.MAX_ITER" not in values and solver.EPOCHS:
        solver.MAX_ITER = 0
    # Steps that were written for another length keep their place in the run.
    were_tied = old_length and ("SOLVER.STEPS" not in given or "SOLVER.MAX_ITER" in given)
    if were_tied and old_length != solver.MAX_ITER and "SOLVER.STEPS" not in values:
        solver.STEPS = tuple(s if s < 1 else s / old_length for s in old_steps if s < old_length)
    if "DATASETS.SOURCES" in values and cfg.DATASETS.SOURCES:
        # Earlier entries give way, unless the user's choose among this data or only add a test set.
        keys = {"DATASETS.TRAIN", "DATASETS.TEST"} - values.keys()
        names_other_data = "DATASETS.TRAIN" in keys & given and set(cfg.DATASETS.TRAIN) - set(
            SPLITS
        )
        replaced = keys if names_other_data else keys - given
        if "DATASETS.TRAIN" in keys and not cfg.DATASETS.TRAIN:
            replaced.add("DATASETS.TRAIN")
        update(cfg, dict.fromkeys(replaced, ()))
        given -= replaced
    set_explicit_keys(cfg, given | values.keys() if by_user else given - values.keys())


def pair_up(words: Sequence[str]) -> dict[str, Any]:
    if len(words) % 2:
        raise UserError(f"Overrides come as KEY VALUE pairs, but got: {' '.join(words)}")
    return dict(zip(words[::2], words[1::2], strict=True))


def lookup(cfg: CfgNode, key: str) -> Any:
    value = cfg
    for part in key.split("."):
        value = value[part]
    return value


def update(cfg: CfgNode, values: Mapping[str, Any]) -> None:
    """Set dotted keys, converting each value to the type that its key has."""
    current = dict(flatten(cfg))
    for key, value in values.items():
        if key not in current:
            near = difflib.get_close_matches(key.upper(), current, n=1)
            hint = f" Did you mean {near[0]}?" if near else ""
            raise UserError(f"There is no config key {key}.{hint}")
        parent, _, leaf = key.rpartition(".")
        (lookup(cfg, parent) if parent else cfg)[leaf] = _convert(key, value, current[key])


def add_keys(cfg: CfgNode, values: Mapping[str, Any]) -> None:
    """Create those dotted keys that the config lacks."""
    for key, value in values.items():
        *sections, leaf = key.split(".")
        node = cfg
        for section in sections:
            node = node.setdefault(section, CfgNode())
        if isinstance(node, CfgNode):
            node.setdefault(leaf, value)


def _is_own_key(cfg: CfgNode, key: str) -> bool:
    """Whether a key is in a section that the user added, rather than a slip of the pen."""
    node = cfg
    for section in key.split(".")[:-1]:
        if not isinstance(node, CfgNode):
            break
        if section not in node:
            return not difflib.get_close_matches(section.upper(), node, cutoff=0.75)
        node = node[section]
    return False


def _convert(key: str, value: Any, current: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's numbers
    if isinstance(current, str):
        return "" if value is None or value in ('""', "''") else str(value)
    if isinstance(value, str):
        is_name = key.startswith("DATASETS.") and not value.lstrip().startswith(
            ("(", "[", "'", '"')
        )
        value = value if is_name and isinstance(current, tuple) else _literal(value)
    if isinstance(current, tuple | list):
        items = list(value) if isinstance(value, tuple | list) else [] if value == "" else [value]
        if key.startswith("DATASETS.") and "PROPOSAL" not in key:
            return tuple(map(str, items))
        if not current or isinstance(current[0], str) or not any(isinstance(i, str) for i in items):
            return type(current)(items)
    elif current is None or type(value) is type(current):
        return value
    elif isinstance(value, int | float) and (
        isinstance(current, float) or (value % 1 == 0 and type(current)(value) == value)
    ):
        return type(current)(value)
    raise UserError(f"{key} takes a value like {current!r}, not {value!r}.")


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.capitalize() if text.lower() in ("true", "false") else text)
    except (ValueError, SyntaxError, TypeError):
        return text
