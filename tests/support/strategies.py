"""What Hypothesis draws."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays, basic_indices


@st.composite
def partitions(draw, box, depth=3):
    """Boxes that tile a box, cut along any axes and in any order."""
    axes = [axis for axis, (_, length) in enumerate(box) if length > 1]
    if not axes or not depth or not draw(st.integers(0, 3)):
        return [box]
    axis = draw(st.sampled_from(axes))
    start, length = box[axis]
    first = draw(st.integers(1, length - 1))
    parts = []
    for half in (start, first), (start + first, length - first):
        parts += draw(partitions((*box[:axis], half, *box[axis + 1 :]), depth - 1))
    return draw(st.permutations(parts))


def rows(count):
    """Ids as a list or an array of any shape, or a mask."""
    if not count:
        return st.just([]) | arrays(bool, 0)
    ids, shapes = st.integers(-count, count - 1), array_shapes(max_dims=2, min_side=0)
    return st.lists(ids) | arrays(np.int16, shapes, elements=ids) | arrays(bool, count)


def tuple_indices(shape):
    return basic_indices(shape, allow_newaxis=True).map(lambda index: np.index_exp[index])
