from pathlib import Path

from setuptools import find_packages, setup

EXPORT = ["onnx", "onnxruntime", "onnxscript"]
DEVELOPMENT = [
    "pytest",
    "pytest-timeout",
    "pytest-xdist",
    "hypothesis",
    "ruff",
    "mypy",
    "types-PyYAML",
    "timm",
    "supervision",
]

setup(
    name="detr-d2",
    version="0.3.0",
    description="SimCLR pretraining and DETR for Detectron2",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    # .python-version is what we develop on. Most Detectron2 environments have 3.12.
    python_requires=">=3.12",
    packages=[*find_packages(include=["detr_d2*"]), "detr_d2.configs"],
    package_dir={"detr_d2.configs": "configs"},
    package_data={"detr_d2.configs": ["*.yaml"], "detr_d2.visualization": ["*.html"]},
    # PyPI has no official Detectron2: `detr-d2 install-detectron2` installs it.
    install_requires=[
        "av",
        "filelock",
        "hotcoco>=1.3,<2",
        "huggingface_hub",
        "jinja2",
        "lightly>=1.6",
        "lxml>=5",
        "matplotlib",
        "numpy>=2",
        "opencv-python-headless",
        "pillow>=11.3",
        "py-rattler>=0.30",
        "pycocotools",
        "pyyaml",
        "safetensors",
        "scipy",
        "shapely",
        "tabulate",
        "tensorboard",
        "tifffile",
        "torch>=2.10",
        "torchvision",
        "tqdm",
        "transformers>=5",
    ],
    extras_require={"export": EXPORT, "dev": EXPORT + DEVELOPMENT},
    entry_points={"console_scripts": ["detr-d2 = detr_d2.cli.main:main"]},
)
