"""Parts of run-length masks."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from detr_d2.data import masks


@settings(max_examples=50)
@given(arrays(bool, (6, 9)), st.integers(0, 9), st.integers(0, 6))
def test_a_window_and_a_patch_are_those_parts_of_the_mask(mask, x0, y0):
    rle = masks.encode(mask)
    assert np.array_equal(masks.decode_window(rle, x0, y0, 9, 6), mask[y0:, x0:])
    patch, left, top = masks.decode_patch(rle)
    assert np.array_equal(np.argwhere(patch) + np.array([top, left]), np.argwhere(mask))
