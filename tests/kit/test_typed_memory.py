"""What a kernel may assume about its tensors' memory, and what autograd learns of its writes."""

import ctypes
import itertools
import random
import threading

import numpy as np
import pytest
import torch

import torch_dlpack_ext
from _torch_dlpack_ext.tables import c_api
from support import needs_torch, typed_kernels
from support.special import ForbiddenFunctions, Unwrapping, shrunk


@pytest.fixture
def kernels():
    return typed_kernels()


def publish_copy(size, mark=b"dlx_ext2"):
    """Our table as another kit would have it. What lies beyond `size` would crash if used."""
    new = c_api("PyCapsule_New", ctypes.py_object, *[ctypes.c_void_p] * 3)
    set_context = c_api("PyCapsule_SetContext", ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
    words = (ctypes.c_uint64 * 16)(*[8] * 16)
    ctypes.memmove(words, torch.Tensor.__c_dlpack_exchange_api__, min(size, 96))
    assert bytes(words)[56:72] == b"dlx_ext2" + (96).to_bytes(8, "little")
    words[7], words[8] = int.from_bytes(mark, "little"), size
    name = ctypes.create_string_buffer(b"dlpack_exchange_api")
    capsule = new(ctypes.addressof(words), ctypes.addressof(name), None)
    set_context(capsule, ctypes.addressof(words) + 56)
    torch.Tensor.__dlpack_c_exchange_api__ = capsule
    return words, name


TORCHES = {
    "our table": lambda: None,
    "a shorter table": lambda: publish_copy(80),
    "a longer table": lambda: publish_copy(128),
    "another mark": lambda: publish_copy(72, b"dlx_ext1"),
    "stock torch": torch_dlpack_ext.uninstall,
}


@pytest.fixture(params=TORCHES)
def any_torch(request):
    return TORCHES[request.param]()


X = torch.arange(24.0).reshape(4, 6)
PARTIAL = {
    "shifted": lambda t: (t[0, 1:], t[0, :-1]),
    "shifted back": lambda t: (t[:-1], t[1:]),
    "shifted columns": lambda t: (t[:, 1:], t[:, :-1]),
    "transposed": lambda t: (t[:, :4], t[:, :4].T),
    "one shared element": lambda t: (t[0, :4], t[:, 3]),
    "another step": lambda t: (t[0, :3], t[0, ::2]),
    "a row as the bias": lambda t: (t, t, t[2]),
    "expanded": lambda t: (t, t[0].expand(4, 6)),
    "reversed, from NumPy": lambda t: (t[0], t.numpy()[0, ::-1]),
    "both from NumPy": lambda t: (t.numpy()[1:], t.numpy()[:-1]),
}
ALLOWED = {
    "the same tensor": lambda t: (t, t),
    "the same view": lambda t: (t[:, ::2], t[:, ::2]),
    "the same row": lambda t: (t[1:2], t[1:2], t[1]),
    "halves": lambda t: (t[:2], t[2:]),
    "columns": lambda t: (t[:, :3], t[:, 3:]),
    "odd and even": lambda t: (t[:, ::2], t[:, 1::2]),
    "no elements": lambda t: (t[:, 1:1], t[:, 2:2]),
    "inputs that overlap": lambda t: (t[0], t[1:].flatten()[1:7], t[1]),
}


@pytest.mark.parametrize("case", PARTIAL)
def test_a_mutated_argument_may_not_partly_overlap_another(kernels, case):
    whole = X.clone()
    with pytest.raises(BufferError, match=r"^add_\(\): y partly overlaps (x|bias) in memory"):
        kernels.add_(*PARTIAL[case](whole))
    assert torch.equal(whole, X) and whole._version == 0


@pytest.mark.parametrize("case", ALLOWED)
def test_the_same_tensor_and_separate_parts_are_allowed(kernels, case):
    whole, expected = X.clone(), X.clone()
    kernels.add_(*ALLOWED[case](whole))
    y, *others = ALLOWED[case](expected)
    y += sum(others)
    assert torch.equal(whole, expected)


def test_two_mutated_arguments_of_different_widths(kernels):
    words = torch.zeros(4, dtype=torch.int32)
    octets = words.view(torch.uint8)
    kernels.touch_(words[:2], octets[8:])
    kernels.touch_(words, octets)
    with pytest.raises(BufferError, match="words partly overlaps octets"):
        kernels.touch_(words[:2], octets[7:])


def test_overlap_is_exact_for_any_strides(kernels):
    """Against the sets of bytes, for arrays that may be unaligned or overlap themselves."""
    buffer, draw, seen = np.zeros(2048, "u1"), random.Random(0), []

    def array():
        rank, dtype = draw.randint(0, 3), np.dtype(draw.choice(["u1", "u2", "u4"]))
        shape = [draw.randint(1, 4) for _ in range(rank)]
        strides = [draw.randint(-12, 12) * dtype.itemsize for _ in shape]
        first = 1000 + draw.randint(0, 16)
        starts = [first + np.dot(at, strides) for at in itertools.product(*map(range, shape))]
        octets = [start + at for start in starts for at in range(dtype.itemsize)]
        return np.ndarray(shape, dtype, buffer, first, strides), octets

    for _ in range(20000):
        (left, left_bytes), (right, right_bytes) = array(), array()
        seen.append(found := kernels.overlap(left, right))
        assert (found == "none") == set(left_bytes).isdisjoint(right_bytes)
        assert found != "same" or left_bytes == right_bytes
    assert min(map(seen.count, ("none", "same", "partial"))) > 10


def test_overlap_of_large_tensors_is_found_without_a_walk(kernels):
    """The memory is never read, so it need not exist."""
    huge = np.lib.stride_tricks.as_strided(np.zeros(1, "f"), (2**20, 2**10, 96), (2**19, 384, 4))
    assert kernels.overlap(huge[..., :32], huge[..., 32:64]) == "none"
    assert kernels.overlap(huge[::2, :, ::2], huge[1::4, ::3]) == "none"
    assert kernels.overlap(huge[:-1, :, :33], huge[1:, :, 32:]) == "partial"


@pytest.mark.parametrize("name", ["fill_", "fill_without_gil_", "borrow_writable", "take_writable"])
def test_autograd_learns_of_a_write(kernels, any_torch, name):
    weight, saved = torch.ones(3, requires_grad=True), torch.full((3,), 2.0)
    loss = (weight * saved).sum()
    getattr(kernels, name)(saved[1:])
    assert (saved.tolist(), saved._version) == ([2, 7, 7], 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_only_an_accepted_write_gets_a_new_version(kernels, any_torch):
    y, x = torch.ones(3), torch.ones(3)
    with pytest.raises(ValueError):
        kernels.add_(y, x[1:])
    kernels.address(x)
    kernels.add_(y, x.numpy())
    kernels.add_(y, x)
    assert (y._version, x._version) == (2, 0)


def test_versions_in_inference_mode(kernels, any_torch):
    normal = torch.ones(2)
    with torch.inference_mode():
        kernels.fill_(inference := torch.ones(2))
        kernels.fill_(normal)
    kernels.add_(inference, normal)
    assert (inference.tolist(), normal._version) == ([14, 14], 1)


@pytest.mark.parametrize("name", ["address", "fill_", "borrow_writable", "take_writable", "sum"])
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch._neg_view(torch.ones(2)), "negative bit set.*resolve_neg"),
        (lambda: torch.ones(2, dtype=torch.cfloat).conj(), "conjugate bit set"),
        (lambda: shrunk(0), "storage"),
        (lambda: shrunk(52), "storage"),
        # Before 2.9, torch exports the tensor that this one wraps.
        pytest.param(lambda: Unwrapping(torch.ones(2)), "NULL|storage", marks=needs_torch("2.9")),
    ],
    ids=["negative", "conjugate", "freed", "shrunk", "wrapper"],
)
def test_stock_torch_is_asked_what_it_would_not_refuse(kernels, name, make, words):
    torch_dlpack_ext.uninstall()
    arguments = (make(), lambda: None) if name == "sum" else (make(),)
    # Before 2.9, torch's own __dlpack__ refuses some of these itself, and its error stands.
    is_torchs = "negative" not in words and torch.__version__ < "2.9"
    with pytest.raises((BufferError, RuntimeError) if is_torchs else BufferError, match=words):
        getattr(kernels, name)(*arguments)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="the mode sees torch's own __dlpack__")
def test_no_mode_sees_the_questions_to_stock_torch(kernels):
    torch_dlpack_ext.uninstall()
    y = torch.ones(2)
    with ForbiddenFunctions():
        kernels.fill_(y)
        with pytest.raises(AssertionError, match="the mode saw"):
            y.sum()
    assert (y.tolist(), y._version) == ([7, 7], 1)


# So large that freeing it unmaps it.
LARGE = 2**24


def replace_data(tensor):
    """From another thread, with a tensor whose shape is longer than the first one's room for it."""

    def replace():
        tensor.data = torch.zeros((1,) * 8)
        torch.zeros(LARGE)

    thread = threading.Thread(target=replace)
    thread.start()
    thread.join()


@pytest.mark.parametrize("name", ["sum_without_gil", "sum_under_an_empty_guard", "sum"])
def test_memory_is_held_while_the_gil_is_released(kernels, any_torch, name):
    x = torch.ones(LARGE)
    assert getattr(kernels, name)(x, lambda: replace_data(x)) == LARGE


@pytest.mark.parametrize("name", ["sum_beside", "sum_beside_untyped"])
def test_memory_is_held_while_another_argument_runs_python(kernels, any_torch, name):
    class Slow:
        def __dlpack__(self, **options):
            replace_data(x)
            return np.ones(1, "f").__dlpack__(**options)

    x = torch.ones(LARGE)
    assert getattr(kernels, name)(x, Slow()) == LARGE


def test_a_held_input_stays_shared_and_is_let_go(kernels):
    lazy = torch._lazy_clone(sibling := torch.ones(8))
    seen = []
    assert kernels.sum_without_gil(lazy, lambda: seen.append(torch._C._is_cow_tensor(lazy))) == 8
    assert kernels.sum_beside(lazy, np.ones(1, "f")) == 8
    assert seen == [True] and torch._C._data_address(lazy) == torch._C._data_address(sibling)


@pytest.mark.parametrize("name", ["sum_without_gil", "sum"])
def test_nothing_is_held_after_the_call(kernels, any_torch, name):
    x = torch.ones(8)
    storage = torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage())
    assert getattr(kernels, name)(x, lambda: None) == 8
    del x
    assert storage.expired()
