"""What Hypothesis draws."""

from hypothesis import strategies as st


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
