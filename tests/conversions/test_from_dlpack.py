import inspect
import pickle
import sys
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import DTYPES, SANITIZED, bytes_of, capsule_of, kit_example, same_memory
from support.special import CONTEXTS, SHRUNK_ERROR, Unwrapping, Wrapper, conjugated, negated, shrunk
from support.strategies import SEEDED
from torch_dlpack_ext import from_dlpack, to_dlpack
from torch_dlpack_ext.conformance._raw import COPIED, CUDA, READ_ONLY, Foreign


class Producer:
    """Records the requests to __dlpack__, and answers each with `make(**request)`."""

    def __init__(self, make, device=(1, 0)):
        self.make, self.device, self.requests = make, device, []

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, **request):
        self.requests.append(request)
        return self.make(**request)


@pytest.mark.parametrize(
    "options", [{}, {"copy": False}, {"device": "cpu"}, {"device": None}], ids=str
)
def test_shares_memory_and_keeps_the_source(options):
    array = np.arange(12.0).reshape(3, 4)[1:, ::2]
    references = sys.getrefcount(array)
    tensor = from_dlpack(array, **options)
    assert (type(tensor), tensor.stride()) == (torch.Tensor, (4, 2))
    assert tensor.data_ptr() == array.ctypes.data
    assert sys.getrefcount(array) == references + 1
    del tensor
    assert sys.getrefcount(array) == references


def test_the_table_comes_first():
    class TableOnly(kit_example("tiny_array").Array):
        __dlpack__ = None

    assert from_dlpack(TableOnly(1, 3)).tolist() == [[0, 1, 2]]


def test_a_legacy_producer():
    class Legacy:
        def __dlpack__(self, stream=None):
            return np.arange(3).__dlpack__()

    for copy in (None, True, False):
        assert from_dlpack(Legacy(), copy=copy).tolist() == [0, 1, 2]


@pytest.mark.parametrize("versioned", [True, False])
def test_a_capsule_is_consumed_once(versioned):
    source = torch.arange(3)
    capsule = to_dlpack(source, versioned=versioned)
    assert same_memory(from_dlpack(capsule), source)
    with pytest.raises(ValueError, match="already been consumed"):
        from_dlpack(capsule)


def test_a_tensor_comes_back_on_its_memory_unless_copied():
    source = torch.arange(6.0).reshape(2, 3).t()
    assert same_memory(from_dlpack(source), source)
    copy = from_dlpack(source, copy=True, device=torch.device("cpu"))
    assert torch.equal(copy, source)
    assert copy.data_ptr() != source.data_ptr()


@SEEDED
@given(data=st.data(), dtype=st.sampled_from(list(DTYPES)), copy=st.sampled_from([None, True]))
def test_any_strides_and_alignment_give_the_same_values(data, dtype, copy):
    shape = data.draw(st.lists(st.integers(0, 3), max_size=3))
    strides = [data.draw(st.integers(-6, 6)) for _ in shape]
    offset = 1024 + data.draw(st.sampled_from([0, 1, 4] if copy else [0]))
    foreign = Foreign(shape, strides, dtype=DTYPES[dtype], byte_offset=offset)
    tensor = from_dlpack(capsule_of(foreign), copy=copy)
    assert (tensor.dtype, list(tensor.shape)) == (dtype, shape)
    assert bytes_of(tensor) == foreign.managed.tensor.read()
    backwards = any(size > 1 and stride < 0 for size, stride in zip(shape, strides, strict=True))
    assert foreign.deleted == bool(copy or (backwards and 0 not in shape))
    del tensor
    assert foreign.deleted == 1


def test_a_reversed_view():
    array = np.arange(6.0).reshape(2, 3)[:, ::-1]
    references = sys.getrefcount(array)
    for copy in (None, True):
        assert from_dlpack(array, copy=copy, require_contiguous=True).tolist() == array.tolist()
    with pytest.raises(BufferError, match="axis 1 is negative"):
        from_dlpack(array, copy=False)
    assert sys.getrefcount(array) == references


def test_a_negative_stride_that_is_never_taken_needs_no_copy():
    foreign = Foreign((1, 3), (-3, 1))
    tensor = from_dlpack(capsule_of(foreign), copy=False, require_contiguous=True)
    assert (tensor.data_ptr(), tensor.is_contiguous()) == (foreign.managed.tensor.data, True)
    assert from_dlpack(np.ones((0, 3))[:, ::-1], copy=False).shape == (0, 3)


def test_a_subclass_without_a_table_is_asked_and_still_checked():
    class Plain(torch.Tensor):
        __dlpack_c_exchange_api__ = None

    class Own(Plain):
        def __dlpack__(self, **_):
            return to_dlpack(torch.full((2,), 7))

    class OwnWrapper(Own, Wrapper):
        def __dlpack_device__(self):
            return 1, 0

    assert from_dlpack(torch.zeros(2).as_subclass(Plain)).tolist() == [0, 0]
    assert from_dlpack(torch.zeros(2).as_subclass(Own)).tolist() == [7, 7]
    assert from_dlpack(torch.Tensor._make_wrapper_subclass(OwnWrapper, (2,))).tolist() == [7, 7]
    with pytest.raises(BufferError, match="resolve_neg"):
        from_dlpack(negated().as_subclass(Plain))


class Resolving(torch.Tensor):
    def __dlpack__(self, **options):
        return self.as_subclass(torch.Tensor).detach().resolve_neg().__dlpack__(**options)


class Watching(torch.Tensor):
    seen = ()

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.seen += (func.__name__,)
        return super().__torch_function__(func, types, args, kwargs)


def test_an_override_decides_what_is_exported():
    assert from_dlpack(negated().as_subclass(Resolving)).tolist() == [-2]
    assert from_dlpack(torch.ones(1, requires_grad=True).as_subclass(Resolving)).tolist() == [1]

    class Sevens(kit_example("tiny_array").Array):
        def __dlpack__(self, **options):
            return np.full(2, 7).__dlpack__(**options)

    assert from_dlpack(Sevens(1, 3)).tolist() == [7, 7]


def test_an_override_that_shows_the_tensors_own_memory_gets_our_checks_and_hold():
    source = torch.arange(3.0)
    assert same_memory(from_dlpack(source.as_subclass(Watching)), source)
    assert Watching.seen.count("__dlpack__") == 1
    with pytest.raises(BufferError, match="resolve_neg"):
        from_dlpack(negated().as_subclass(Watching))
    with pytest.raises(SHRUNK_ERROR, match="56"):
        from_dlpack(shrunk(56).as_subclass(Watching))
    assert from_dlpack(negated().as_subclass(Watching), copy=True).tolist() == [-2]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (conjugated, [1 - 2j]),
        (negated, [-2]),
        (lambda: torch._efficientzerotensor(2), [0, 0]),
        (lambda: Unwrapping(torch.arange(2)), [0, 1]),
    ],
)
def test_a_copy_resolves_values_that_are_not_in_memory(make, expected):
    copy = from_dlpack(make(), copy=True)
    assert (type(copy), copy.is_conj(), copy.is_neg()) == (torch.Tensor, False, False)
    assert copy.tolist() == expected


def test_a_copy_reads_no_missing_memory_for_a_sign():
    tensor = negated()
    tensor.untyped_storage().resize_(0)
    with pytest.raises(BufferError, match="0 bytes"):
        from_dlpack(tensor, copy=True)


def test_a_copy_leaves_a_lazy_clone_shared():
    sibling = torch.arange(3.0)
    lazy = torch._lazy_clone(sibling)
    assert from_dlpack(lazy, copy=True).add_(1).tolist() == [1, 2, 3]
    assert torch._C._is_cow_tensor(lazy) and sibling.tolist() == [0, 1, 2]


def test_misaligned_complex_numbers_are_copied():
    array = np.arange(7.0)[1:].view("c16")
    assert array.ctypes.data % 16 == 8
    assert from_dlpack(array).clone().tolist() == array.tolist()
    with pytest.raises(BufferError, match="not aligned"):
        from_dlpack(array, copy=False)


@pytest.mark.parametrize("alignment", [3, 24, 128, 4096])
@pytest.mark.parametrize("dtype", ["i1", "f4", "c16"])
def test_a_copy_meets_the_alignment(alignment, dtype):
    arrays = [np.arange(size).astype(dtype) for size in range(1, 40)]
    copies = [from_dlpack(array, copy=True, require_alignment=alignment) for array in arrays]
    assert [copy.data_ptr() % alignment for copy in copies] == [0] * len(arrays)
    assert [copy.tolist() for copy in copies] == [array.tolist() for array in arrays]
    assert from_dlpack(arrays[5][::-1], require_alignment=alignment).data_ptr() % alignment == 0


@pytest.mark.skipif(SANITIZED, reason="the sanitiser reports the request itself")
@pytest.mark.parametrize("kind", [torch.cuda.OutOfMemoryError, MemoryError])
def test_no_room_for_a_copy(kind):
    with pytest.raises(kind) as caught:
        from_dlpack(torch.ones(1).expand(2**58), copy=True)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), kind)


@pytest.mark.parametrize("device", [(1, None), [1, 0], (np.int32(1), np.int64(0))], ids=str)
def test_other_forms_of_the_device(device):
    producer = Producer(lambda **_: np.arange(3).__dlpack__(), device)
    assert from_dlpack(producer, device="cpu").tolist() == [0, 1, 2]


@pytest.mark.parametrize("kind", [TypeError, NotImplementedError])
def test_a_producer_that_rejects_max_version_is_asked_again(kind):
    def export(max_version=None, **_):
        if max_version:
            raise kind("max_version")
        return np.arange(3).__dlpack__()

    producer = Producer(export)
    assert from_dlpack(producer, copy=False).tolist() == [0, 1, 2]
    assert producer.requests[1:] == [{"copy": False}]


NEEDS_A_COPY = {
    "reversed": lambda: np.arange(3)[::-1],
    "misaligned": lambda: np.arange(7.0)[1:].view("c16"),
    "conjugated": conjugated,
    "negated": negated,
    "copied by its producer": lambda: Producer(lambda **_: capsule_of(COPY)),
}
COPY = Foreign(flags=COPIED)


@pytest.mark.parametrize("source", NEEDS_A_COPY)
@pytest.mark.parametrize("kind", [BufferError, ValueError])
def test_a_forbidden_copy_is_also_the_standards_error(source, kind):
    with pytest.raises(kind, match="copy=True"):
        from_dlpack(NEEDS_A_COPY[source](), copy=False)
    assert from_dlpack(NEEDS_A_COPY[source](), copy=True).numel() > 0


@pytest.mark.parametrize("options", [{}, {"copy": False}, {"device": "cpu"}], ids=str)
@pytest.mark.parametrize("kind", [TypeError, AttributeError])
def test_so_is_an_object_that_is_no_array(options, kind):
    with pytest.raises(kind, match="got list"):
        from_dlpack([1, 2], **options)


def test_torchs_keyword_for_the_source():
    assert from_dlpack(ext_tensor=np.arange(2), copy=True).tolist() == [0, 1]
    assert next(iter(inspect.signature(from_dlpack).parameters)) == "ext_tensor"
    with pytest.raises(TypeError, match="1 positional"):
        from_dlpack(np.ones(1), ext_tensor=np.ones(1))


def test_dynamo_does_not_warn():
    def double(tensor):
        return from_dlpack(to_dlpack(from_dlpack(tensor + 1))) * 2

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert torch.compile(double, backend="eager")(torch.ones(2)).tolist() == [4, 4]
    assert [str(w.message) for w in caught if "dlpack" in str(w.message)] == []


@pytest.mark.parametrize("context", CONTEXTS)
def test_no_mode_sees_a_copy(context):
    tensor = CONTEXTS[context](lambda: from_dlpack(np.arange(3.0)[::-1]))
    assert (type(tensor), tensor.tolist()) == (torch.Tensor, [2, 1, 0])


def test_read_only_warns_once_if_shared_for_good():
    foreign = Foreign(flags=READ_ONLY)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        from_dlpack(capsule_of(foreign), copy=True)
        from_dlpack(capsule_of(foreign))
        assert not caught
        for _ in range(2):
            from_dlpack(capsule_of(foreign), copy=False)
    assert [(w.category, "copy=False" in str(w.message)) for w in caught] == [(UserWarning, True)]


@pytest.mark.filterwarnings("error")
def test_the_warning_as_an_error_frees_the_source():
    foreign = Foreign(flags=READ_ONLY)
    with pytest.raises(UserWarning):
        from_dlpack(capsule_of(foreign), copy=False)
    assert foreign.deleted == 1


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        ({"strides": (1, 2)}, {"require_contiguous": True}, r"strides \(1, 2\)"),
        ({"byte_offset": 4}, {"require_alignment": 8}, "aligned to 8 bytes"),
        ({"dtype": (200, 8, 1)}, {}, "code 200"),
        ({"dtype": (200, 8, 1)}, {"copy": True}, "code 200"),
        ({"shape": (-1,)}, {}, "negative"),
        ({"version": (2, 0)}, {}, "version 2.0"),
        ({"flags": COPIED}, {"copy": False}, "can only export a copy"),
    ],
    ids=str,
)
def test_a_refused_source_is_freed_once(source, options, words):
    foreign = Foreign(**source)
    with pytest.raises(BufferError, match=words):
        from_dlpack(Producer(lambda **_: capsule_of(foreign)), **options)
    assert foreign.deleted == 1


def test_a_producer_that_can_only_copy():
    def export(copy=None, **_):
        if not copy:
            raise BufferError("needs a copy")
        return np.arange(3).__dlpack__()

    for copy in (None, True):
        assert from_dlpack(Producer(export), copy=copy).tolist() == [0, 1, 2]
    producer = Producer(export)
    with pytest.raises(BufferError, match="needs a copy"):
        from_dlpack(producer, copy=False)
    assert producer.requests == [{"max_version": (1, 3), "copy": False}]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a device that torch lacks")
def test_the_producer_moves_data_that_torch_cannot_reach():
    producer = Producer(lambda **_: np.arange(3).__dlpack__(), device=(CUDA, 0))
    assert from_dlpack(producer, device="cpu").tolist() == [0, 1, 2]
    assert producer.requests == [{"max_version": (1, 3), "copy": True, "dl_device": (1, 0)}]
    with pytest.raises(BufferError, match="cuda"):
        from_dlpack(np.ones(1), device="cuda")


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (lambda: torch.ones(1, requires_grad=True), BufferError, "detach"),
        (conjugated, BufferError, "resolve_conj"),
        (negated, BufferError, "resolve_neg"),
        (lambda: shrunk(0), BufferError, "0 bytes"),
        (lambda: [1, 2], TypeError, "got list"),
        (lambda: None, TypeError, "got NoneType"),
        (lambda: Producer(lambda **_: 5), TypeError, "must return a capsule"),
        (lambda: Producer(lambda **_: 5, device="cpu"), TypeError, "two ints"),
        (lambda: Producer(lambda **_: 1 / 0), ZeroDivisionError, "zero"),
    ],
)
def test_bad_sources(make, kind, words):
    with pytest.raises(kind, match=words):
        from_dlpack(make())


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"copy": "never"}, TypeError),
        ({"require_alignment": -1}, ValueError),
        ({"require_alignment": 1.5}, TypeError),
        ({"device": "abacus"}, RuntimeError),
        ({"device": "meta"}, BufferError),
        ({"stream": None}, TypeError),
    ],
    ids=str,
)
def test_bad_options_leave_a_capsule_unused(options, kind):
    capsule = to_dlpack(torch.ones(1))
    with pytest.raises(kind):
        from_dlpack(capsule, **options)
    assert from_dlpack(capsule).item() == 1


@pytest.mark.parametrize("arguments", [(), (np.ones(1), "cpu")])
def test_exactly_one_positional_argument(arguments):
    with pytest.raises(TypeError, match="1 positional"):
        from_dlpack(*arguments)


def test_paddles_dlpack_method_is_asked_although_it_has_a_table():
    class Paddle:
        __dlpack_c_exchange_api__ = torch.Tensor.__dlpack_c_exchange_api__
        stop_gradient = False

        def __dlpack__(self, **_):
            raise BufferError("it needs a gradient")

        def __dlpack_device__(self):
            return 1, 0

    with pytest.raises(BufferError, match="it needs a gradient"):
        from_dlpack(Paddle())
