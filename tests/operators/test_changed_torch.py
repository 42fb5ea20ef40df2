"""With one of torch's private names missing, or one of its rules changed, an operator is right and
slower, and status() says why."""

import ast
import inspect
import sys
import textwrap

import pytest
import torch
from torch import Tensor
from torch._library import custom_ops

import torch_dlpack_ext
from support import needs_torch, run_python
from support.operators import define
from torch_dlpack_ext import accelerate, explain, status
from torch_dlpack_ext._operator import torch_internals
from torch_dlpack_ext._operator.defining import definition


def probed_names():
    class Listing(torch_internals.Names):
        def _find(self, path):
            paths.append(path)

    paths = []
    Listing()
    return paths


def assert_right_and_slower(words, bumps=1):
    def scale(out: Tensor, x: Tensor, count: Tensor, factor: float = 2.0) -> None:
        torch.mul(x, factor, out=out)

    operator = define(scale, mutates_args=["count"], outputs={"out": "x"})
    operator.register_kernel("cpu", lambda out, x, count, factor: out.copy_(x * factor * 2))
    for call in (operator, operator._overload, operator._overload.overloadpacket):
        result = call(torch.ones(2), count := torch.zeros(1))
        assert (result.tolist(), count._version) == ([4, 4], bumps)
    assert operator(*torch.ones(2, 3, device="meta")).shape == (3,)
    found = explain(operator, torch.ones(2), count)
    assert found.route == "registered" and words in found.reason and words in status().operators
    with accelerate("test") as handle:
        assert words in handle.skipped["test"] and handle.taken == []


@pytest.mark.parametrize("path", probed_names())
def test_a_missing_name(path, monkeypatch):
    """Torch itself uses these, so they are hidden from us alone."""

    def look_up(wanted, original=torch_internals.look_up):
        return original(f"{wanted}_renamed" if wanted == path else wanted)

    monkeypatch.setattr(torch_internals, "look_up", look_up)
    assert_right_and_slower(path.replace(":", "."))


@pytest.mark.parametrize("field", ["_backend_fns", "_opoverload", "_lib", "_backward_fn"])
def test_a_renamed_field_of_torchs_definition(field, monkeypatch):
    """Its class is compiled again from its source, with another name."""
    source = inspect.getsource(custom_ops)
    exec(source.replace(f".{field}", f".{field}_renamed"), vars(custom_ops))
    monkeypatch.setattr(definition, "torch_custom_op", custom_ops.custom_op)
    assert_right_and_slower("self-test failed")


@pytest.mark.parametrize("bumps", [0, 2])
def test_a_changed_rule_for_versions(bumps, monkeypatch):
    def bump(tensor, original=torch.autograd.graph.increment_version):
        for _ in range(bumps):
            original(tensor)

    monkeypatch.setattr(torch.autograd.graph, "increment_version", bump)
    assert_right_and_slower("self-test failed", bumps)


RULE = "if any(getattr(each, 'is_marked', False) for each in args): raise ValueError('a new rule')"


def with_one_more_rule(module, function):
    """The module's source, in which each function of that name begins with the rule."""
    tree = ast.parse(inspect.getsource(module))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == function and node.args.vararg:
            node.body[:0] = ast.parse(RULE).body
    return compile(tree, module.__file__, "exec", dont_inherit=True)


def assert_follows_the_rule(operator, words):
    marked = torch.ones(2)
    marked.is_marked = True
    with accelerate("test"):
        for call in (operator, torch.ops.test.changed, torch.ops.test.changed.default):
            call(x := torch.ones(2))
            assert x.tolist() == [2, 2]
            with pytest.raises(ValueError, match="a new rule"):
                call(marked)
    assert words in status().operators


def double(x: Tensor) -> None:
    x.mul_(2)


@pytest.mark.parametrize("wrapper", ["backend_impl", "adinplaceorview_impl", "autograd_impl"])
def test_a_wrapper_of_custom_op_with_one_more_rule_is_not_skipped(wrapper, monkeypatch):
    module = torch._library.autograd if wrapper == "autograd_impl" else custom_ops
    exec(with_one_more_rule(module, wrapper), vars(module))
    monkeypatch.setattr(definition, "torch_custom_op", custom_ops.custom_op)
    monkeypatch.setattr(torch.library, "CustomOpDef", custom_ops.CustomOpDef)
    operator = custom_ops.custom_op("test::changed", double, mutates_args=["x"])
    assert_follows_the_rule(operator, wrapper)
    library = torch.library.Library("test", "FRAGMENT")
    library.define("plain(Tensor(a!) x) -> ()")
    library.impl("plain", double, "CPU")
    with accelerate("test"):
        assert explain(torch.ops.test.plain, torch.ones(2)).route == "direct"


def test_nor_is_the_call_of_an_overload():
    scope = {**vars(torch._ops)}
    source = textwrap.dedent(inspect.getsource(torch._ops.OpOverload.__call__))
    (function,) = (tree := ast.parse(source)).body
    function.body[:0] = ast.parse(RULE).body
    exec(compile(tree, "_ops.py", "exec"), scope)
    torch._ops.OpOverload.__call__ = scope["__call__"]
    operator = torch_dlpack_ext.custom_op("test::changed", double, mutates_args=["x"])
    marked = torch.ones(2)
    marked.is_marked = True
    for call in (operator, torch.ops.test.changed.default):
        with pytest.raises(ValueError, match="a new rule"):
            call(marked)
    assert "changed OpOverload.__call__" in status().operators


def test_an_unchanged_torch_passes_under_any_mode():
    with torch.inference_mode(), torch.device("meta"), torch.autograd.forward_ad.dual_level():
        define(lambda x: None, schema="(Tensor x) -> ()")
    assert status().operators is None


@needs_torch("2.5")
@pytest.mark.parametrize("disable", [0, 1])
def test_a_moved_module_does_not_break_the_import(disable):
    code = """
        import sys, torch
        sys.modules["torch._library.infer_schema"] = sys.modules["torch.utils._device"] = None
        import torch_dlpack_ext
        @torch_dlpack_ext.custom_op("my::op", mutates_args=["out"], outputs={"out": "x"})
        def op(out: torch.Tensor, x: torch.Tensor) -> None:
            out.copy_(x + 1)
        del sys.modules["torch._library.infer_schema"], sys.modules["torch.utils._device"]
        print(op(torch.ones(1)).item(), torch_dlpack_ext.status().operators)
    """
    printed = run_python(code, sys.executable, TORCH_DLPACK_EXT_DISABLE=disable).stdout
    assert printed.startswith("2.0 torch ") and "lacks torch.utils._device" in printed
