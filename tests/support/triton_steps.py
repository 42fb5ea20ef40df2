"""Launches that differ in one thing. Each step is a function of make_kernels()'s result."""

import collections
import contextlib
import functools
import json
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton import knobs
from triton.tools.tensor_descriptor import TensorDescriptor

from support import triton_kernels

Pair, Span = collections.namedtuple("Pair", "a b"), collections.namedtuple("Span", "b a")


class Shifted(torch.Tensor):
    dtype = torch.int32

    def data_ptr(self):
        return super().data_ptr() + 16


class Watching(torch.overrides.TorchFunctionMode):
    def __init__(self, events):
        self.events = events

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.events.append(str(function))
        return function(*args, **(kwargs or {}))


def under(context, step):
    def within(k):
        with context(k):
            return step(k)

    return within


def setting(owner, name, value):
    return lambda k: mock.patch.object(
        getattr(k, owner) if isinstance(owner, str) else owner, name, value(k)
    )


def noting(k):
    return lambda *args, **kwargs: k.events.append((len(args), sorted(kwargs)))


@functools.cache
def make_pairs():
    """By name: a launch that we take, one that differs, and whether we take that one too."""
    x, out, far = (torch.empty(256, device=f"cuda:{index}") for index in (0, 0, 1))
    side, scratch = torch.cuda.Stream(), torch.empty(4096, dtype=torch.int8, device="cuda")
    moving, square = torch.empty(4, device="cuda"), x.view(16, 16)
    pinned, one = torch.empty(4).pin_memory(), torch.ones(1, dtype=torch.int64).cuda()

    def takes(*values, grid=(1,), first=out, **options):
        return lambda k: k.takes[grid](first, *values, **options)

    def constant(value):
        return takes(CONSTANT=value)

    def loose(*values, first=out):
        return lambda k: k.loose[1,](first, *values)

    def scale(kernel, count=16, first=x, **options):
        def grid(given):
            return (triton.cdiv(given["count"], given["BLOCK"]),)

        return lambda k: getattr(k, kernel)[grid](first, out, count, **options)

    def changed(owner, name, value, step=None):
        return step or plain, under(setting(owner, name, value), step or plain)

    def with_scratch(k):
        triton.set_allocator(lambda *given: k.events.append(given) or scratch)
        return k.describes[2,](x, 16)

    def moves(k):
        moving.data = x
        return k.takes[lambda _: (moving.set_(out).dim(),)](moving)

    def edited(k):
        k.double._unsafe_update_src(k.double.src.replace("2 *", "5 *"))
        return k.applies[1,](out, k.double)

    def cleared(how):
        return plain, lambda k: how(k.takes.device_caches) or plain(k)

    def replaced(k):
        other, kernels = k.takes[1,](out, num_warps=2, launch_pdl=True), k.takes.device_caches[0][0]
        with mock.patch.dict(kernels, dict.fromkeys(kernels, other)):
            return plain(k)

    def with_caches(convert):
        def step(k):
            with mock.patch.dict(k.takes.device_caches, {0: convert(k, *k.takes.device_caches[0])}):
                return plain(k)

        return plain, lambda k: plain(k) and step(k)

    def counting(k, kernels, *rest):
        get = lambda self, *given: k.events.append("get") or dict.get(self, *given)  # noqa: E731
        return type("Counting", (dict,), {"get": get})(kernels), *rest

    def with_metadata(k):
        kernel = plain(k)
        with mock.patch.object(kernel, "packed_metadata", (2, *kernel.packed_metadata[1:])):
            return plain(k)

    def with_launcher(k):
        with mock.patch.object(plain(k), "_run", noting(k)):
            return k.takes[1,](out) and None

    def unloaded(k):
        kernel = plain(k)
        kernel.module = kernel.function = None
        return plain(k)

    def of_own_class(k):
        def run(self, *args, **kwargs):
            k.events.append(kwargs["grid"])
            return triton.JITFunction.run(self, *args, **kwargs)

        if not hasattr(k, "own"):
            k.own = type("Own", (triton.JITFunction,), {"run": run})(k.takes.fn)
        return k.own[1,](out)

    def wrapped_launcher(k):
        def call(*args):
            k.events.append(len(args))
            return own(*args)

        own = launcher.__call__
        return call

    def hook_chain(k):
        chain = knobs.HookChain()
        chain.add(lambda data: k.events.append(data.get()["name"]))
        return chain

    plain, launcher = takes(), triton.backends.nvidia.driver.CudaLauncher
    address = x.data_ptr()
    tiles = [TensorDescriptor.from_tensor(square, [rows, 16]) for rows in (8, 16)]
    taken = {
        "constant bool": (constant(True), constant(False)),
        "constant int": (constant(2), constant(3)),
        "constant float": (constant(0.5), constant(1.5)),
        "constant text": (constant("ab"), constant("cd")),
        "constant of another type": (constant(1), constant(1.0)),
        "constant object, a dtype": (constant(tl.float16), constant(tl.int8)),
        "constant object, wrapped": (takes(tl.constexpr(2)), takes(tl.constexpr(3))),
        "constant tuple": (constant((2, 3)), constant((2, 4))),
        "constant function": tuple(
            lambda k, name=name: k.applies[1,](out, getattr(k, name))
            for name in ("double", "triple")
        ),
        "int of one": (takes(2), takes(1)),
        "aligned int": (takes(2), takes(32)),
        "wide int": (takes(2), takes(2**31 + 2)),
        "another int": (takes(2), takes(-7)),
        "float and bool": (takes(0.5), takes(True)),
        "aligned tensor": (takes(x), takes(x[1:])),
        "tensor dtype": (takes(x), takes(x.view(torch.int32))),
        "bool tensor": (takes(x.view(torch.uint8)), takes(x.view(torch.bool))),
        "empty tensor": (takes(x[1:]), takes(x[1:1])),
        "parameter": (takes(x), takes(torch.nn.Parameter(out))),
        "tuple item": (takes((x, 2)), takes((x, 1))),
        "tuple length": (takes(((2, 3), 5)), takes(((2,), 3, 5))),
        "named tuple": (takes(Pair(x, 2)), takes(Span(x, 2))),
        "not specialised": (loose(2), loose(1, 1, 2.0, first=out[1:])),
        "annotated": (loose(2, 3), loose(16, 2**40)),
        "name of an option": (takes(num_warps=2), takes(num_stages=2)),
        "value of an option": (takes(num_warps=2), takes(num_warps=8)),
        "keywords from JSON": (takes(2), takes(**json.loads('{"value": 16, "num_warps": 2}'))),
        "dependent launch": (plain, takes(launch_pdl=True)),
        "cooperative launch": (plain, takes(launch_cooperative_grid=True)),
        "grid as a list": (takes(grid=(2, 3)), takes(grid=[2, np.int64(3), 4, 5])),
        "grid function": (scale("scale"), scale("scale", 48, BLOCK=32)),
        "grid function that changes an argument": (
            takes(2),
            takes(3, grid=lambda given: given.update(value=one) or (1,)),
        ),
        "grid function that moves a tensor": (plain, moves),
        "stream": (plain, under(lambda _: torch.cuda.stream(side), plain)),
        "device": (plain, under(lambda _: torch.cuda.device(1), takes(first=far))),
        "debug option": (plain, takes(debug=True)),
        "debug switch of the kernel": changed("takes", "debug", lambda _: True),
        "switch of Triton": changed(knobs.runtime, "debug", lambda _: True),
        "equal global": changed(triton_kernels, "SCALE", lambda _: tl.constexpr(2), scale("scale")),
        "scratch memory": (plain, with_scratch),
        "constant object, a descriptor": tuple(
            lambda k, each=each: k.described[1,](each) for each in tiles
        ),
        "tuned key": (scale("tunes"), scale("tunes", 32)),
        "tuned dtype": (scale("tunes"), scale("tunes", first=x.view(torch.int32))),
        "one configuration": (scale("tunes"), scale("fixed")),
        "hook of a tuned configuration": (scale("tunes"), scale("hooked")),
        "heuristics": (scale("guesses"), scale("guesses", 32)),
        "changed source": (lambda k: k.applies[1,](out, k.double), edited),
    }
    shifted = x.as_subclass(Shifted)
    others = {
        "subclass": (takes(x), takes(shifted)),
        "subclass in a tuple": (takes((x,)), takes((shifted,))),
        "memory of the CPU": (takes(x), takes(torch.empty(4))),
        "memory that is pinned": (takes(x), takes(pinned)),
        "memory of another GPU": (takes(x), takes(far)),
        "refused tensor": (takes(x), takes(torch._neg_view(x))),
        "unsigned int": (takes(-1), takes(2**63 + 1)),
        "named tuple without fields": (takes((x, 2)), takes(type("Odd", (tuple,), {})((x, 2)))),
        "unknown value": (takes(2), takes([2])),
        "tensor for an int": (loose(2, 3), loose(2, one.cpu())),
        "warm-up": (plain, lambda k: k.takes.run(out, grid=(1,), warmup=True)),
        "wide grid": (plain, takes(grid=(2**32,))),
        "empty grid": (takes(grid=(1,)), takes(grid=(0,))),
        "no grid": (plain, takes(grid=None)),
        "grid without axes": (plain, takes(grid=())),
        "grid that is a number": (plain, takes(grid=3)),
        "grid function that fails": (plain, takes(grid=lambda given: given["missing"])),
        "argument given twice": (takes(2), takes(2, value=2)),
        "too many arguments": (plain, takes(1, 2, 3)),
        "missing argument": (loose(2), loose()),
        "unknown option": (plain, takes(colour=1)),
        "grid given twice": (plain, lambda k: k.takes[1,](out, grid=(2,))),
        "own class": (plain, of_own_class),
        "replaced run of the class": changed(triton.JITFunction, "run", noting),
        "own run": changed("takes", "run", noting),
        "mode": (plain, under(lambda k: Watching(k.events), plain)),
        "mode around a tuner": (
            scale("tunes"),
            under(lambda k: Watching(k.events), scale("tunes")),
        ),
        "tuned argument of an unknown class": tuple(
            lambda k, value=value: k.optional[1,](out, value) for value in (None, shifted)
        ),
        "tuned keyword given twice": (scale("tunes"), scale("tunes", num_warps=8)),
        "hook before the run": changed("takes", "pre_run_hooks", lambda k: [noting(k)]),
        "launch hook": changed(knobs.runtime, "launch_enter_hook", hook_chain),
        "launch hook at the exit": changed(knobs.runtime, "launch_exit_hook", noting),
        "changed Triton": changed(launcher, "__call__", wrapped_launcher),
        "changed global": changed(
            triton_kernels, "SCALE", lambda _: tl.constexpr(3), scale("scale")
        ),
        "replaced kernel": (plain, replaced),
        "replaced kernel's launcher": (plain, with_launcher),
        "changed metadata": (plain, with_metadata),
        "unloaded kernel": (plain, unloaded),
        "cache of another class": with_caches(counting),
        "caches in a list": with_caches(lambda _, *parts: [*parts]),
        "changed configurations": changed(
            triton.Config, "all_kwargs", lambda _: lambda _: {"BLOCK": 64}, scale("fixed")
        ),
        "changed address": changed(torch.Tensor, "data_ptr", lambda _: lambda _: address),
        "changed base class": changed(
            triton.KernelInterface, "__getitem__", lambda k: lambda *_: noting(k)
        ),
        "cleared caches": cleared(lambda caches: caches.clear()),
        "cleared kernels": cleared(lambda caches: caches[0][0].clear()),
    }
    with contextlib.suppress(AttributeError):  # before Triton 3.7
        assert knobs.runtime.add_stages_inspection_hook is None
        others["hook for the stages"] = changed(
            knobs.runtime,
            "add_stages_inspection_hook",
            lambda k: lambda *_: k.events.append("asked") or ("key", "hash"),
        )
    return {name: (*pair, name in taken) for name, pair in (taken | others).items()}
