"""`detr-d2 explain`: the paper's attention pictures.

Hooks compute the weights from the inputs of the last layers, so prediction itself is untouched.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor
from tqdm import tqdm

from detr_d2.errors import UserError
from detr_d2.inference.close_up import close_up
from detr_d2.inference.inputs import exceeds_limit, find_inputs, refuse_oversized
from detr_d2.inference.output_folder import claiming, picture_paths
from detr_d2.inference.predictor import Predictor
from detr_d2.modeling.attention import Attention
from detr_d2.modeling.batch import Sample
from detr_d2.progress import tracked
from detr_d2.visualization.drawing import contact_sheet, draw_objects, save_picture
from detr_d2.visualization.fonts import drawable_name

MOST_PANELS, PANEL_SIDE = 12, 480


def attention_maps(predictor: Predictor, sample: Sample) -> tuple[Any, Tensor | None, Tensor]:
    """The detections, the encoder's attention [h, w, h, w] and each detection's [N, h, w]."""
    network = predictor.detr("Explaining").network
    seen: dict[str, Any] = {}

    def record(name: str, attention: Any) -> Any:
        def hook(module: Attention, inputs: tuple[Any, ...]) -> None:
            query, key, _, attn_mask = inputs
            seen[name] = module.weights(query, key, attn_mask)[0].mean(0).float().cpu()

        return attention.register_forward_pre_hook(hook)

    hooks = [
        network.input_proj.register_forward_hook(lambda _, __, x: seen.update(cells=x.shape[2:])),
        record("decoder", network.transformer.decoder[-1].cross_attn),
        *(record("encoder", layer.self_attn) for layer in network.transformer.encoder[-1:]),
    ]
    try:
        (output,) = predictor.run([sample], rle_masks=True)
    finally:
        for hook in hooks:
            hook.remove()
    found, cells = output["instances"].to("cpu"), seen["cells"]
    encoder = seen["encoder"].reshape(*cells, *cells) if "encoder" in seen else None
    return found, encoder, seen["decoder"][found.pred_queries].reshape(-1, *cells)


def explain_files(
    predictor: Predictor,
    patterns: Sequence[str],
    output: Path,
    points: Sequence[Sequence[int]] | None,
) -> None:
    predictor.detr("Explaining")
    files = picture_paths(find_inputs(patterns, videos=False).files, output)
    sheets = {
        (file, part): path.with_suffix(f".{part}.jpg")
        for file, path in files.items()
        for part in ("encoder", "decoder")
    }
    skipped, oversized = 0, []
    with claiming(output, sheets.values(), files):
        for file in tracked(files, "Explaining", len(files), "image"):
            rgb = None
            try:
                rgb = predictor.read(file)
                panels_by_part = _panels(predictor, rgb, points)
            except UserError as error:
                if rgb is None and exceeds_limit(error):
                    oversized.append(str(error))
                tqdm.write(f"Skipped {file}: {error}", sys.stderr)
                skipped += 1
                continue
            for part, panels in panels_by_part.items():
                if panels:
                    save_picture(contact_sheet(panels, 3, PANEL_SIDE), sheets[file, part])
    if skipped == len(files):
        raise UserError("None of the input files could be explained.")
    note = f"; {skipped} files skipped" if skipped else ""
    print(f"Attention pictures of {len(files) - skipped} images are in {output}{note}.")
    refuse_oversized(oversized, "They have no attention pictures:")


def _panels(
    predictor: Predictor, rgb: np.ndarray, points: Sequence[Sequence[float]] | None
) -> dict[str, list[Image.Image]]:
    height, width = rgb.shape[:2]
    for x, y in points or ():
        if not (0 <= x < width and 0 <= y < height):
            raise UserError(f"--point {x} {y} lies outside its {width}x{height} pixels")
    sample, tile = close_up(predictor, rgb, points[0] if points else None)
    rgb, height, width = tile.cut(rgb), sample["height"], sample["width"]
    points = [(x - tile.left, y - tile.top) for x, y in points or ()]
    if not all(0 <= x < width and 0 <= y < height for x, y in points):
        raise UserError("the model sees one tile at a time, and these points lie too far apart")
    found, encoder, decoder = attention_maps(predictor, sample)
    found, decoder = found[:MOST_PANELS], decoder[:MOST_PANELS]
    scale = PANEL_SIDE / max(height, width)
    panel_size = max(1, round(width * scale)), max(1, round(height * scale))
    photo = Image.fromarray(rgb).resize(panel_size)

    panels: dict[str, list[Image.Image]] = {"encoder": [], "decoder": []}
    boxes, labels = (found.pred_boxes.tensor * scale).tolist(), found.pred_classes.tolist()
    for weights, box, label in zip(decoder, boxes, labels, strict=True):
        category = predictor.classes[label]
        name = drawable_name(category.name, category.id)
        heatmap = np.asarray(_heatmap(photo, weights))
        panels["decoder"].append(draw_objects(heatmap, [box], [label], [name]))
    if encoder is not None:
        rows, columns = encoder.shape[:2]
        cell_height, cell_width = height / rows, width / columns
        # A box's centre may lie beside its object; where its query looks hardest does not.
        peaks = (divmod(int(weights.argmax()), columns) for weights in decoder)
        on_objects = [((x + 0.5) * cell_width, (y + 0.5) * cell_height) for y, x in peaks]
        for x, y in points or on_objects or [(width // 2, height // 2)]:
            row, column = int(y / cell_height), int(x / cell_width)
            panel = _heatmap(
                photo, encoder[:, :, row, column]
            )  # what attends to it, as in the paper
            ImageDraw.Draw(panel).circle((x * scale, y * scale), 5, fill="red", outline="white")
            panels["encoder"].append(panel)
    return panels


def _heatmap(photo: Image.Image, weights: Tensor) -> Image.Image:
    normalized = Image.fromarray((weights / weights.max()).numpy())
    enlarged = np.asarray(normalized.resize(photo.size, Image.Resampling.BILINEAR))
    colors = matplotlib.colormaps["inferno"](enlarged, bytes=True)[:, :, :3]
    return Image.blend(photo, Image.fromarray(colors), 0.7)
