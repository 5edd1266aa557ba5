"""The report's charts, as images that a page holds inline."""

import base64
import io
from collections.abc import Mapping, Sequence
from functools import cache

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from detr_d2.visualization.fonts import DEFAULT_FONT, drawable, drawable_name, fonts_for

Series = Mapping[str, tuple[Sequence[float], Sequence[float]]]  # label -> xs, ys

MOST_CLASSES = 20  # more would not be legible
_as_text = matplotlib.rc_context({"text.parse_math": False, "font.size": 9})  # `$` in a name is a $


@_as_text
def line_chart(
    title: str, series: Series, x_label: str = "step", marked_x: float | None = None
) -> str:
    figure, axes = _figure(title, (4.8, 3.2))
    lines = [
        axes.plot(xs, ys, marker="o" if len(xs) < 15 else "", markersize=3)[0]
        for xs, ys in series.values()
    ]
    if marked_x is not None:
        axes.axvline(marked_x, color="grey", linestyle=":")
    axes.set_xlabel(x_label)
    axes.grid(alpha=0.3)
    labels = [_short(drawable(label, f"line {n}")) for n, label in enumerate(series, 1)]
    axes.legend(lines, labels, fontsize=7, ncols=1 + len(series) // 11)
    return _inline(figure)


@_as_text
def confusion_chart(names: list[str], cells: list[list[int]]) -> str:
    """cells are (true, predicted, count). With many classes, it shows the commonest errors."""
    errors_first = sorted(cells, key=lambda cell: (cell[0] == cell[1], -cell[2]))
    involved = (index for cell in errors_first for index in cell[:2] if index < len(names))
    chosen = list(dict.fromkeys(involved))[:MOST_CLASSES]
    place = {index: position for position, index in enumerate([*sorted(chosen), len(names)])}
    labels = [_short(drawable_name(names[index], index)) for index in sorted(chosen)] + [
        "(nothing)"
    ]
    matrix = np.zeros((len(place), len(place)), int)
    for true, predicted, count in cells:
        if true in place and predicted in place:
            matrix[place[true], place[predicted]] = count

    side = max(3.2, 1.8 + 0.25 * len(place))
    figure, axes = _figure("Confusions", (side + 0.6, side))
    recalls = matrix / matrix.sum(1, keepdims=True).clip(min=1)
    axes.imshow(recalls, cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(labels)), labels, rotation=45, ha="right")
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlabel="predicted", ylabel="labelled")
    for row, column in np.argwhere(matrix).tolist():
        color = "white" if recalls[row, column] > 0.55 else "black"
        axes.text(
            column, row, str(matrix[row, column]), ha="center", va="center", color=color, size=7
        )
    return _inline(figure)


def _short(label: str) -> str:
    return label if len(label) <= 32 else f"{label[:12]}…{label[-19:]}"


@cache
def _family(font_path: str) -> str:
    """matplotlib falls back from font to font only by names that it knows."""
    font_manager.fontManager.addfont(font_path)
    return font_manager.get_font(font_path).family_name


def _figure(title: str, size: tuple[float, float]) -> tuple[Figure, Axes]:
    figure = Figure(size, layout="constrained")
    return figure, figure.add_subplot(title=title)


def _inline(figure: Figure) -> str:
    buffer = io.BytesIO()
    for text in figure.findobj(Text):
        if fonts := fonts_for(text.get_text()):
            text.set_fontfamily([_family(path) for path in dict.fromkeys([DEFAULT_FONT, *fonts])])
    figure.savefig(buffer, format="png", dpi=130)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
