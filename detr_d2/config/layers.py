"""Finds a config file and its `_BASE_` files, and reads them without running code."""

import filecmp
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import detectron2
import yaml

from detr_d2.errors import UserError, bullet_list
from detr_d2.files import read_yaml

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a checkout.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
STOCK = Path(detectron2.__file__).parent / "model_zoo" / "configs"
RECIPES = """base base_detr detr_r50 detr_r50_dc5 detr_r101 detr_r101_dc5 detr_r50_masks
    detr_r50_panoptic detr_r50_finetune detr_r50_masks_finetune detr_r50_panoptic_finetune
    detr_r50_all_tricks detr_r50_teacher_finetune detr_r50_small_finetune simclr_r50
    simclr_r50_adapt simclr_r50_distill""".split()
_OCTAVES = re.compile(r"\[\[x,x\*2\*\*\(1\.0/3\),x\*2\*\*\(2\.0/3\)\]forxin\[(\d+(?:,\d+)*)\]\]")


class _ConfigLoader(yaml.SafeLoader):
    """Also knows the one Python expression in Detectron2's own files: RetinaNet's anchor sizes."""

    def anchor_octaves(self, node: Any) -> list[list[float]]:
        match = _OCTAVES.fullmatch(
            "".join(map(str, self.construct_sequence(node))).replace(" ", "")
        )
        if not match:
            raise yaml.YAMLError("Python expressions are not run. Write out the value.")
        return [[int(size) * 2 ** (i / 3) for i in range(3)] for size in match[1].split(",")]


_ConfigLoader.add_constructor(
    "tag:yaml.org,2002:python/object/apply:eval", _ConfigLoader.anchor_octaves
)


def find_config(name: str, beside: Path = Path()) -> Path:
    """A path, or the name of one of this package's or Detectron2's configs."""
    stem = name.removeprefix("configs/").removesuffix(".yaml")
    for path in (beside / name, SHIPPED / f"{stem}.yaml", STOCK / f"{stem}.yaml"):
        if path.is_file():
            return path
    names = sorted(path.stem for path in SHIPPED.glob("*.yaml") if not path.stem.startswith("base"))
    raise UserError(f"There is no config {name!r}. Give a path, or one of:{bullet_list(names, 30)}")


def read_layers(path: Path, children: tuple[Path, ...] = ()) -> list[tuple[Path, dict[str, Any]]]:
    """The dotted values of a file's bases, and then its own."""
    if path.resolve() in children:
        raise UserError(f"{path} is its own _BASE_.")
    content = read_yaml(path, _ConfigLoader)
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no config keys.")
    values = dict(flatten(content))
    if base := values.pop("_BASE_", None):
        base_path = find_config(str(base), path.parent)
        return [*read_layers(base_path, (*children, path.resolve())), (path, values)]
    return [(path, values)]


def is_recipe(path: Path) -> bool:
    """Whether the file's values are defaults. Those of any other file are explicit."""
    if path.resolve().is_relative_to(STOCK.resolve()):
        return True
    # Compared by content, as a script may name a checkout's file while a wheel is installed.
    return path.stem in RECIPES and filecmp.cmp(path, SHIPPED / f"{path.stem}.yaml", shallow=False)


def flatten(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
