"""Write a DETR as ONNX."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from importlib.util import find_spec
from pathlib import Path

from detr_d2.overwrite_guard import check_outputs


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--weights", required=True, help="a checkpoint, or hf://owner/model")
    add("--output", required=True, type=Path, metavar="FILE.onnx")
    add("--int8", metavar="IMAGES", help="quantise, calibrated on this folder of images")
    add("--symmetric", action="store_true", help="with --int8: the kind that TensorRT takes")
    add("--max-pool-kernel", type=int, metavar="N", help="split larger max-pools, for NPUs")
    add("--one-per-object", action=BooleanOptionalAction, help="as in `predict`")


def run(arguments: Namespace) -> None:
    from detr_d2.export.onnx_model import export_onnx

    if find_spec("onnx"):  # without it, `export_onnx` says what to install
        check_outputs([arguments.output], _is_exported_model, "--output", [arguments.weights])
    options = arguments.int8, arguments.max_pool_kernel, arguments.symmetric
    export_onnx(arguments.weights, arguments.output, *options, arguments.one_per_object)


def _is_exported_model(path: Path) -> bool:
    import onnx

    model = onnx.load(path, format="protobuf", load_external_data=False)
    keys = {entry.key for entry in model.metadata_props}
    return {"class_names", "class_ids", "short_side", "max_long_side"} <= keys
