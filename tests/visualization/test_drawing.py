import warnings

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from hypothesis import given
from hypothesis.extra.numpy import arrays

from detr_d2.data.masks import encode
from detr_d2.visualization import fonts
from detr_d2.visualization.charts import confusion_chart, line_chart
from detr_d2.visualization.drawing import class_color, draw_entries, draw_objects

WHITE = np.full((400, 400, 3), 255, np.uint8)


@pytest.fixture
def cat_font(tmp_path, monkeypatch):
    """The one installed font: it has nothing but 猫, as a filled square."""
    pen, builder, path = TTGlyphPen(None), FontBuilder(1000), str(tmp_path / "cat.ttf")
    pen.moveTo((0, 0))
    for point in ((0, 800), (800, 800), (800, 0)):
        pen.lineTo(point)
    pen.closePath()
    glyphs = {".notdef": TTGlyphPen(None).glyph(), "cat": pen.glyph()}
    builder.setupGlyphOrder(list(glyphs))
    builder.setupCharacterMap({ord("猫"): "cat"})
    builder.setupGlyf(glyphs)
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Cat", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)
    monkeypatch.setattr(fonts.font_manager, "findSystemFonts", lambda: [path])
    monkeypatch.setattr(
        fonts.font_manager.fontManager, "ttflist", [*fonts.font_manager.fontManager.ttflist]
    )
    fonts._installed_font_with.cache_clear()
    yield path
    fonts._installed_font_with.cache_clear()


def labelled(name):
    entry = {"category_id": 7, "category_name": name, "score": 0.5, "bbox": [50, 50, 99, 99]}
    return np.asarray(draw_entries(WHITE, [entry], [0]))


def test_names_take_a_font_that_has_them_or_else_their_number(cat_font):
    assert fonts.fonts_for("猫 é") == [cat_font, fonts.DEFAULT_FONT, fonts.DEFAULT_FONT]
    assert (labelled("猫")[41:47, 52:58] == 0).all()  # the filled square
    assert np.array_equal(labelled("狗"), labelled("class 7"))
    assert np.array_equal(labelled("a\x1b\n b"), labelled("a b"))


def test_charts_take_the_same_fonts(cat_font):
    cells = [[0, 1, 3], [1, 1, 2]]
    with warnings.catch_warnings(action="error", category=UserWarning):  # of a missing glyph
        chart = confusion_chart(["猫", "狗"], cells)
        line_chart("AP", {"猫": ([0, 1], [0, 1]), "狗": ([0, 1], [1, 0])})
    assert chart == confusion_chart(["猫", "class 1"], cells)
    assert chart != confusion_chart(["class 0", "class 1"], cells)


@given(arrays(bool, (2, 9, 7)))
def test_masks_tint_their_own_pixels_with_the_best_on_top(masks):
    off_picture = [[-99, 500, -90, 510]] * 2
    picture = np.asarray(draw_objects(WHITE[:9, :7], off_picture, [3, 4], ["", ""], masks))
    expected = WHITE[:9, :7].astype(float)
    for mask, label in ((masks[1], 4), (masks[0], 3)):
        expected[mask] = 255 + (np.array(class_color(label)) - 255) * 120 / 255
    assert np.abs(picture - expected).max() <= 1


def test_stuff_is_named_on_itself_and_has_no_box():
    mask = np.zeros((400, 400), bool)
    mask[300:, 200:] = True
    entry = {
        "category_id": 1,
        "category_name": "sky",
        "isthing": False,
        "segmentation": encode(mask),
    }
    is_solid = (np.asarray(draw_entries(WHITE, [entry], [0])) == class_color(0)).all(2)
    assert is_solid.any() and not is_solid[~mask].any()
