"""Repackage the Python files of conda-forge's Detectron2 for pip.

Its compiled module is tied to one Python and one torch. The rest runs on any.
"""

import asyncio
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from detr_d2.errors import UserError

_PYPROJECT = """
[build-system]
requires = ["setuptools>=77"]
build-backend = "setuptools.build_meta"

[project]
name = "detectron2"
version = "0.6+python"
license = "Apache-2.0"
dependencies = [
    "cloudpickle", "fvcore>=0.1.5,<0.1.6", "hydra-core>=1.1", "iopath>=0.1.7", "matplotlib",
    "omegaconf>=2.1", "pillow", "pycocotools", "tabulate", "tensorboard", "termcolor", "tqdm",
    "yacs",
]

[tool.setuptools]
packages.find.include = ["detectron2*"]
package-data."*" = ["*.yaml"]
"""

_IMPORT_FVCORE = """
from unittest import mock as _mock

with _mock.patch("torch.jit.script", lambda function: function, create=True):
    import fvcore.nn as _
"""

# File, the text to find, and its replacement.
_PATCHES = [
    # COCOEvaluator's default mode is a C++ port of pycocotools, which gives the same figures.
    (
        "evaluation/coco_evaluation.py",
        "from detectron2.evaluation.fast_eval_api import COCOeval_opt",
        "from pycocotools.cocoeval import COCOeval as COCOeval_opt",
    ),
    # torch 2.16 has no `torch.jit.script`. Detectron2 and fvcore call it when they are imported, on
    # code that computes the same without it.
    ("modeling/box_regression.py", "@torch.jit.script\n", ""),
    ("__init__.py", "setup_environment()\n", f"setup_environment()\n{_IMPORT_FVCORE}"),
    # setuptools 82 removed pkg_resources.
    ("model_zoo/model_zoo.py", "import pkg_resources", "import importlib.resources"),
    (
        "model_zoo/model_zoo.py",
        'pkg_resources.resource_filename(\n        "detectron2.model_zoo",',
        'os.path.join(\n        importlib.resources.files("detectron2.model_zoo"),',
    ),
]


def install_detectron2() -> None:
    """Install into the running interpreter's environment, unless that has a Detectron2."""
    if (installed := find_spec("detectron2")) and installed.origin:
        print(f"Detectron2 is installed already, and is left as it is: {installed.origin}")
        return
    with TemporaryDirectory() as scratch:
        extracted, project = Path(scratch, "extracted"), Path(scratch, "project")
        asyncio.run(_download_package(extracted))
        write_project(extracted, project)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", str(project)]
        if status := subprocess.run(pip).returncode:
            raise UserError(f"`pip install` of Detectron2 exited with status {status}; see above.")
    print("Installed Detectron2 0.6, without its compiled operators.")


def write_project(extracted: Path, project: Path) -> None:
    """Turn the extracted conda package into a source tree that pip can install."""
    package = project / "detectron2"
    source = next(extracted.glob("lib/python*/site-packages/detectron2"))
    shutil.copytree(source, package, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    shutil.copy(extracted / "info/licenses/LICENSE", project)
    shutil.copy(Path(__file__).with_name("absent_operators.py"), package / "_C.py")
    (project / "pyproject.toml").write_text(_PYPROJECT)
    for name, old, new in _PATCHES:
        path = package / name
        path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")


async def _download_package(destination: Path) -> None:
    import rattler
    from rattler.package_streaming import download_and_extract

    try:
        # The Python files are the same on every platform.
        channels = await rattler.Gateway().query(
            ["conda-forge"], ["linux-64"], ["detectron2 ==0.6 cpu*"], recursive=False
        )
        builds = [record for channel in channels for record in channel]
        newest = max(builds, key=lambda record: record.build_number)
        await download_and_extract(rattler.Client(), newest.url, destination, newest.sha256)
    except Exception as error:  # rattler's errors have no common base class
        raise UserError(f"Cannot download Detectron2 from conda-forge: {error}") from error
