"""Each aten call that torch's own test samples make, on the boxed route and through torch.

A seeded part of the samples runs by default, and `make opinfo` runs all.
"""

import collections
import copy
import os
import random
import re
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only

from torch_dlpack_ext import accelerate, explain

pytestmark = pytest.mark.once
IS_WHOLE = os.environ.get("OPINFO") == "all"
PARTS = 8 if IS_WHOLE else 2  # each must end within a test's time limit
# Their values are whatever the memory held.
UNINITIALISED = re.compile(r"empty|resize|_embedding_bag|ctc_loss|lstsq|_ex\b|mkldnn_rnn")


def copy_of(arguments):
    """With the same strides and the same shared memory."""
    memo = {}

    def one(tensor):
        plain = tensor.layout is torch.strided
        return copy.deepcopy(tensor.detach(), memo) if plain else tensor.detach().clone()

    return tree_map_only(torch.Tensor, one, arguments)


class Tracer(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch.inference_mode(False):
            self.calls.append((func, copy_of((args, kwargs or {}))))
        return func(*args, **(kwargs or {}))


def traced_calls(info, sample):
    tracer = Tracer()
    for is_inference in (False, True):  # inference mode shows composite operators whole
        value, args, kwargs = copy_of((sample.input, sample.args, sample.kwargs))
        try:
            with torch.inference_mode(is_inference), tracer:
                info(value, *args, **kwargs)
        except Exception:  # the call that raised has been recorded, and is compared too
            continue
    return tracer.calls


def describe(value, inputs, with_values):
    if not isinstance(value, torch.Tensor):
        return type(value), repr(value)
    facts = [type(value), value.dtype, value.layout, value.device, type(value.grad_fn).__name__]
    facts += [value.is_conj(), value.is_neg(), [value is each for each in inputs]]
    if value.layout is torch.strided and not value.is_nested:
        facts += [value.shape, value.stride(), value.storage_offset(), value._version]
        facts += [torch._C._is_alias_of(value, it) for it in inputs if it.layout is torch.strided]
        if with_values and not value.is_meta and not value.is_quantized:
            facts.append(repr(value.detach().resolve_conj().resolve_neg().tolist()))
    return facts


def observe(call, arguments, with_values, capfd):
    args, kwargs = copy_of(arguments)
    inputs = [each for each in tree_flatten((args, kwargs))[0] if isinstance(each, torch.Tensor)]
    leaves = [it for it in inputs if it.is_floating_point() and it.layout is torch.strided]
    seen = []
    capfd.readouterr()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for needs_gradient in (False, True):
            torch.default_generator.manual_seed(0)
            try:
                for leaf in leaves:
                    leaf.requires_grad_(needs_gradient)
                results, structure = tree_flatten(call(*args, **kwargs))
                seen += [structure, *(describe(it, inputs, with_values) for it in results + inputs)]
                if roots := [it for it in results if getattr(it, "grad_fn", None)]:
                    ones = [torch.ones_like(root) for root in roots]
                    gradients = torch.autograd.grad(roots, leaves, ones, allow_unused=True)
                    seen += [describe(each, [], with_values) for each in gradients]
            except Exception as error:
                seen.append((type(error), re.sub(r"0x\w+", "", str(error))))
    printed = re.sub(r"\[W[^ ]* [\d:.]+ ", "", capfd.readouterr().err)
    return seen, [(each.category, str(each.message)) for each in warned], printed


def samples_of(info, chooser):
    dtypes = sorted(info.supported_dtypes("cpu"), key=str)
    usual = [each for each in (torch.float32, torch.int64, torch.complex64) if each in dtypes]
    samples = [it for dtype in usual or dtypes[:1] for it in info.sample_inputs("cpu", dtype)]
    if info.error_inputs_func is not None:
        samples += [each.sample_input for each in info.error_inputs("cpu")]
    return samples if IS_WHOLE else chooser.sample(samples, min(len(samples), 2))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", range(PARTS))
def test_the_boxed_route_changes_nothing(part, capfd):
    from torch.testing._internal.common_methods_invocations import op_db

    chooser, routes, differences = random.Random(part), collections.Counter(), set()
    infos = op_db[part::PARTS] if IS_WHOLE else chooser.sample(op_db[part::PARTS], 40)
    torch.set_warn_always(True)
    accelerate("aten")
    for info in infos:
        for sample in samples_of(info, chooser):
            for overload, arguments in traced_calls(info, sample):
                routes[explain(overload, *arguments[0], **arguments[1]).route] += 1
                with_values = not UNINITIALISED.search(overload.name())
                for operator in (overload, overload.overloadpacket):
                    if operator is not overload and routes.total() % 8:
                        continue  # torch takes long to choose among a packet's overloads
                    ours = observe(operator, arguments, with_values, capfd)
                    if ours != observe(operator.__call__, arguments, with_values, capfd):
                        differences.add(str(operator))
    with capfd.disabled():
        share = routes["boxed"] / routes.total()
        print(f"\n{share:.1%} of {routes.total():,} calls went boxed" * IS_WHOLE, end="")
    assert not differences
    assert share > 0.9
