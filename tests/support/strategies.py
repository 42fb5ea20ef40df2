"""Hypothesis strategies for tensors."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from . import numbered

SEEDED = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=300,
    suppress_health_check=list(HealthCheck),
)


def _one_view(draw, tensor):
    axis = draw(st.integers(0, max(tensor.ndim - 1, 0)))
    size = tensor.shape[axis] if tensor.ndim else 0
    step = draw(st.integers(1, 3))
    choices = [lambda: tensor.unsqueeze(axis), lambda: tensor.expand(step, *tensor.shape)]
    if tensor.ndim:
        start = draw(st.integers(0, size))
        choices += [
            lambda: tensor[(slice(None),) * axis + (slice(start // 2, None, step),)],
            lambda: tensor.narrow(axis, start, min(step, size - start)),
            lambda: tensor.transpose(axis, -1),
            lambda: tensor.squeeze(axis),
        ]
    if size:
        choices += [
            lambda: tensor.select(axis, size - 1),
            lambda: tensor.unfold(axis, min(2, size), step),
        ]
    if tensor.ndim > 1:
        choices.append(lambda: tensor.diagonal(step - 2))
    return draw(st.sampled_from(choices))()


@st.composite
def views(draw, dtypes):
    shape = draw(st.lists(st.integers(1, 4), max_size=4))
    tensor = numbered(draw(st.sampled_from(list(dtypes))), *shape)
    for _ in range(draw(st.integers(0, 5))):
        tensor = _one_view(draw, tensor)
    return tensor
