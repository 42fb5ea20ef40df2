"""One case for each condition that decides a route, in each form of call.

Each is held against torch's custom_op, so tools/mutants.py can show that every condition is needed.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import sys
import threading
import types
from collections.abc import Callable

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map

import torch_dlpack_ext
from support import needs_torch, run_python
from support.operator_programs import (
    CONTEXTS,
    HAS_GPU,
    Mode,
    add_autocast_rule,
    describe,
    is_available,
    observe,
)
from support.operators import FORMS, define, is_direct, python_frames_of, through_dispatcher
from support.special import Subclass, Weight, negated
from torch_dlpack_ext import accelerate, custom_op, explain


def ones():
    return torch.ones(2)


def opaque():
    objects = pytest.importorskip("torch._library.opaque_object")
    base = getattr(objects, "OpaqueBase", None) or getattr(objects, "CustomClassBase", None)
    if base is None:
        pytest.skip("this torch has no opaque arguments")

    layer = type("Layer", (base,), {"__module__": "model"})
    objects.register_opaque_type(layer, typ="reference")
    return objects.get_opaque_type_name(layer), layer()


def gaining_an_override(on_the_instance):
    def override(func, types, args=(), kwargs=None):
        return "overridden"

    cls = type("Late", (Weight,), {})
    tensor = cls(ones(), requires_grad=False)
    assert is_direct(define(lambda x: None, schema="(Tensor x) -> ()"), tensor)
    (tensor if on_the_instance else cls).__torch_function__ = staticmethod(override)
    return "Tensor", tensor


def overriding(key):
    def prepare(operator):
        library = torch.library.Library(operator._namespace, "FRAGMENT")
        library.impl(operator._name, lambda out, x, value: x * 7, key)
        return library

    return prepare


def overriding_versions(operator):
    with contextlib.suppress(RuntimeError):  # before torch 2.9
        operator._lib.m.impl(operator._name, "ADInplaceOrView", lambda *_: ones() * 7, False)


@dataclasses.dataclass
class Case:
    route: str
    words: str = ""
    value: Callable = lambda: ("int", 1)
    context: str = "plain"
    prepare: Callable = lambda operator: None


def given(kind, value, route="direct", words=""):
    return Case(route, words, lambda: (kind, value() if callable(value) else value))


CASES = {
    "plain": Case("direct", "nothing needs"),
    "Parameter subclass": given("Tensor", lambda: Weight(ones(), requires_grad=False)),
    "Size": given("SymInt[]", torch.Size([2, 3])),
    "tuple": given("Tensor[]", lambda: (ones(),)),
    "IntEnum": given("int", Mode.FAST),
    "IntEnum for a float": given("float", Mode.FAST),
    "NumPy integer": given("SymInt", np.int64(3)),
    "NumPy float": given("float", np.float32(0.5)),
    "NumPy numbers in a list": given("int[]", [np.int32(1), 2]),
    "device by name": given("Device", "cpu"),
    "Generator": given("Generator?", torch.default_generator),
    "opaque": Case("direct", value=opaque),
    "default device": Case("direct", context="default device"),
    "inside __torch_function__": Case("direct", context="inside __torch_function__"),
    "inside __torch_dispatch__": Case("direct", context="inside __torch_dispatch__"),
    "profiler": Case("direct", context="profiler"),
    "inference": Case("direct", context="inference"),
    "autocast without a rule": Case("direct", context="autocast"),
    "dual level without a tangent": Case("direct", context="dual level"),
    # Torch 2.4's autograd may change the results of a kernel that we do not know.
    "someone's kernel": Case(
        "direct" if torch.__version__ >= "2.5" else "registered", prepare=overriding("CPU")
    ),
    "subclass": given("Tensor", lambda: ones().as_subclass(Subclass), "registered", "'value' is a"),
    "late override": Case("registered", "__torch_function__", lambda: gaining_an_override(False)),
    "override on the instance": Case("registered", "a Late", lambda: gaining_an_override(True)),
    "negative bit": given("Tensor", negated, "registered", "'value' is a Tensor with the negative"),
    "meta": given("Tensor[]", lambda: [ones().to("meta")], "registered", "a list with a Tensor on"),
    "tensor for a number": given("int", lambda: torch.tensor(2), "registered", "'value' is a Ten"),
    "wrong type": given("int", "one", "registered", "'value' is a str"),
    "function mode": Case("registered", "TorchFunctionMode", context="function mode"),
    "dispatch mode": Case("registered", "dispatch mode", context="dispatch mode"),
    "vmap": Case("registered", "transform", context="vmap"),
    "no backend": Case("registered", "excluded", context="no backend"),
    "Dynamo": Case("registered", "torch.compile", context="skipped frame"),
    "autocast rule": Case(
        "registered",
        "autocast",
        context="autocast",
        prepare=add_autocast_rule,
    ),
    "someone's autograd": Case("registered", "autograd kernel", prepare=overriding("AutogradCPU")),
    "someone's versions": Case("registered", "ADInplaceOrView", prepare=overriding_versions),
    "someone's BackendSelect": Case("registered", "keys", prepare=overriding("BackendSelect")),
    "two devices": given("Tensor", lambda: ones().cuda(), "registered", "another device"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_each_form_takes_the_route_and_does_what_torch_does(name):
    case, state = CASES[name], types.SimpleNamespace()
    if not is_available(case.context) or (name == "two devices" and not HAS_GPU):
        pytest.skip("not on this torch or machine")
    if name == "autocast rule" and not hasattr(torch.library, "register_autocast"):
        pytest.skip("this torch has no such rules")
    kind, value = case.value()

    def kernel(tag, out, x, value):
        if torch.compiler.is_compiling():
            return x
        seen = torch.empty(0).device, torch.is_grad_enabled()
        state.log.append((tag, tree_map(describe, (out, x, value)), seen))
        return x * 2

    def make(how, namespace):
        schema = f"(Tensor(a!) out, Tensor x, {kind} value) -> Tensor"
        first = functools.wraps(kernel)(functools.partial(kernel, "any"))
        operator = how(f"{namespace}::op", first, mutates_args=["out"], schema=schema)
        operator.register_kernel("cuda", functools.partial(kernel, "cuda"))
        operator.register_fake(lambda out, x, value: x * 3)
        return operator, case.prepare(operator)

    def observed(operator, function):
        out, x = (ones().cuda(), ones().cuda()) if name == "two devices" else (ones(), ones())
        last = ones() if name == "two devices" else value
        return observe(operator, function, state, case.context, [out], {"x": x, "value": last})

    (ours, _kept), (stock, _too) = make(custom_op, "ours"), make(torch.library.custom_op, "stock")
    expected = observed(stock, FORMS["packet"](stock))
    with accelerate("stock"):
        for operator in (ours, stock):
            for form in FORMS:
                assert observed(operator, FORMS[form](operator)) == expected, form
    if case.context != "skipped frame":
        found = []
        observed(ours, lambda *args, **kwargs: found.append(explain(ours, *args, **kwargs)))
        assert found[0].route == case.route and case.words in found[0].reason
        assert str(found[0]) == f"{case.route} route: {found[0].reason}"


@pytest.mark.parametrize("form", ["object", "packet", "overload"])
def test_a_direct_call_runs_no_python_but_the_kernel(form):
    def nothing(x, count=1):
        pass

    function = FORMS[form](define(nothing, schema="(Tensor x, *, int count=1) -> ()"))
    x, name = ones(), "".join(["cou", "nt"])
    assert python_frames_of(lambda: function(x, **{name: Mode.FAST})) == ["nothing"]


def test_the_registered_route_of_these_tests_is_the_dispatcher():
    """A kernel that is put behind the library's back is seen only there."""
    operator = define(lambda x: 1, schema="(Tensor x) -> int")
    operator._backend_fns[None] = lambda x: 2
    assert (operator(ones()), through_dispatcher(operator)(ones())) == (1, 2)


def test_explain_runs_no_kernel_and_knows_an_untouched_operator():
    operator, x = define(lambda x: 1 / 0, schema="(Tensor(a!) x) -> ()", mutates_args=["x"]), ones()
    for form in ("object", "packet", "overload"):
        assert is_direct(FORMS[form](operator), x) and x._version == 0
    assert "do not fit the schema" in explain(operator, x, x).reason
    with torch.library._scoped_library("untouched", "FRAGMENT") as library:
        library.define("op(Tensor x) -> ()")
        library.impl("op", print, "CPU")
        found = explain(torch.ops.untouched.op, x)
    assert found.route == "registered" and "accelerate('untouched')" in found.reason
    assert explain(torch.ops.aten.neg.default, x).route == "registered"
    with pytest.raises(TypeError, match="give an operator"):
        explain(torch.neg, x)


@needs_torch("2.5")
def test_an_operator_without_tensors_gets_the_kernel_of_its_device():
    operator = define(lambda device: "cpu", schema="(Device device) -> str", device_types="cpu")
    operator.register_kernel("xla", lambda device: "xla")
    assert operator(torch.device("xla")) == "xla"
    either = define(lambda x: "cpu", schema="(Tensor? x) -> str", device_types="cpu")
    assert "no tensor" in explain(either, None).reason
    with pytest.raises(NotImplementedError):
        either(None)


def test_a_gradient_is_recorded_and_an_alias_refused():
    operator, x = define(lambda x: x * 2, schema="(Tensor x) -> Tensor"), ones().requires_grad_()
    assert (
        explain(operator, x).route == "gradient" and "'x' requires" in explain(operator, x).reason
    )
    assert operator(x).requires_grad
    with pytest.raises(RuntimeError, match="alias"):
        define(lambda x: x[:1], schema="(Tensor x) -> Tensor")(ones())


@needs_torch("2.5")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("way", ["dual", "jvp", "jvp of vmap"])
def test_a_tangent_raises_where_torch_drops_it(form, way):
    # Torch makes a SystemError of any exception that meets this warning.
    torch._C._functorch._set_vmap_fallback_warning_enabled(False)
    operator, x = define(lambda x: x * 2, schema="(Tensor x) -> Tensor"), ones()
    call = FORMS[form](operator)
    raises = pytest.raises(NotImplementedError, match="forward-mode tangent")
    if way == "dual":
        with forward_ad.dual_level(), raises:
            call(forward_ad.make_dual(x, x))
    else:
        with raises:
            torch.func.jvp(torch.vmap(lambda x: call(x)) if "vmap" in way else call, (x,), (x,))


@pytest.mark.skipif(not is_available("redispatch"), reason="this torch lacks the function")
@pytest.mark.parametrize("form", ["packet", "overload"])
def test_a_redispatch_skips_one_override_and_no_more(form):
    other = ones().as_subclass(Subclass)

    def kernel(x):
        return type(torch.neg(other)).__name__  # its first call of torch, which a skip would hit

    operator = define(kernel, schema="(Tensor x) -> str")
    function = FORMS[form](operator)
    assert torch.overrides.redispatch_function(function, (), (ones(),), {}) == "Subclass"
    assert CONTEXTS["redispatch"](lambda: function(ones()), None)[0] == "Subclass"


def test_an_execution_trace_gets_the_results(tmp_path):
    operator = define(lambda x: x.new_ones(41, 43), schema="(Tensor x) -> Tensor")
    observer = torch.profiler.ExecutionTraceObserver()
    observer.register_callback(str(tmp_path / "trace.json"))
    observer.start()
    FORMS["packet"](operator)(ones())  # from 2.14, torch's other forms skip the dispatcher too
    observer.stop()
    observer.unregister_callback()
    trace = (tmp_path / "trace.json").read_text()
    assert "[41,43]" in trace.partition(operator._qualname)[2].partition('"name"')[0]


def test_runaway_recursion_raises():
    operator = define(lambda x: None, schema="(Tensor x) -> ()")
    for kernel in (lambda x: operator(x), operator):
        operator.register_kernel(None, kernel)
        with pytest.raises(RecursionError):
            operator(ones())
    assert sys.getrecursionlimit() < 5000 and is_direct(operator, ones())


def test_runaway_recursion_raises_where_the_stack_ends_before_pythons_limit():
    operator = define(lambda x: operator(x), schema="(Tensor x) -> ()")
    sys.setrecursionlimit(1_000_000)
    threading.stack_size(1 << 20)
    with concurrent.futures.ThreadPoolExecutor() as pool, pytest.raises(RecursionError):
        pool.submit(operator, ones()).result()


@pytest.mark.linux
@pytest.mark.once
def test_a_stack_whose_limit_was_raised_is_not_taken_for_full():
    code = """
        import resource, sys, torch, torch_dlpack_ext

        @torch_dlpack_ext.custom_op("deep::count", mutates_args=())
        def count(x: torch.Tensor, n: int) -> torch.Tensor:
            return count(x, n - 1) + 1 if n else x.clone()

        def with_stack(megabytes, n):
            hard = resource.getrlimit(resource.RLIMIT_STACK)[1]
            resource.setrlimit(resource.RLIMIT_STACK, (megabytes << 20, hard))
            try:
                return int(count(torch.zeros(()), n))
            except RecursionError:
                return "full"

        sys.setrecursionlimit(1_000_000)
        count(torch.zeros(()), 0)  # imports torch's compiler, which needs the usual stack
        print(with_stack(1, 500), with_stack(8, 500))
    """
    assert run_python(code).stdout.split() == ["full", "500"]


def test_a_deleted_operator_is_not_called():
    calls = []
    with accelerate("deleted"):
        with torch.library._scoped_library("deleted", "FRAGMENT") as library:
            library.define("op(Tensor x) -> ()")
            library.impl("op", calls.append, "CPU")
            (overload := torch.ops.deleted.op.default)(ones())
            route = overload._direct_route[0]
        assert route.decide("no tensor") == ("registered", "stale", -1)
        assert explain(overload, ones()).route == "registered" and len(calls) == 1


def test_someone_elses_call_method_sees_every_call(monkeypatch):
    def spy(self, *args):
        seen.append(self)
        return original(self, *args)

    operator, seen = define(lambda x: x * 2, schema="(Tensor x) -> Tensor"), []
    packet = FORMS["packet"](operator)
    original = type(packet).__call__
    monkeypatch.setattr(type(packet), "__call__", spy)
    define(lambda x: None, schema="(Tensor x) -> ()")
    assert packet(ones()).tolist() == [2, 2] and seen == [packet]
    assert "__call__" in explain(packet, ones()).reason
    assert torch_dlpack_ext.status().operators is None
