"""Seeded operators, arguments and contexts, and all that a program can see of a call."""

import contextlib
import dataclasses
import re
import typing
import warnings

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from .special import Subclass

WEIGHT = torch.nn.Parameter(torch.ones(()))
HAS_GPU = torch.cuda.device_count() > 0


def inference_tensor():
    with torch.inference_mode():
        return torch.ones(2, 3)


# Each maker comes with how often it is chosen.
TENSORS = [
    (24, lambda: torch.arange(6.0).reshape(2, 3).clone()),
    (3, lambda: torch.arange(12.0).reshape(3, 4).t()[1:3]),
    (2, lambda: torch.nn.Parameter(torch.ones(2, 3))),
    (1, lambda: torch.ones(2, 3, requires_grad=True) * 2),
    (2, inference_tensor),
    (1, lambda: torch.ones(2, 3).as_subclass(Subclass)),
    (1, lambda: torch.full((2, 3), 1 + 2j).conj().imag),
    (1, lambda: torch.ones(2, 3, device="meta")),
    (1, lambda: 2.0),
    (2 * HAS_GPU, lambda: torch.ones(2, 3).cuda()),
]


def values(usual, *others):
    return [(4, lambda: usual), *((1, lambda other=other: other) for other in others)]


# A name, with an annotation, a default and the ways to fill it. A list says what its items are.
TYPES = {
    "tensor": ("torch.Tensor", None, TENSORS),
    "maybe": ("typing.Optional[torch.Tensor]", "None", [*TENSORS, (20, lambda: None)]),
    "tensors": ("typing.Sequence[torch.Tensor]", None, [TENSORS]),
    "maybes": (
        "typing.Sequence[typing.Optional[torch.Tensor]]",
        None,
        [[*TENSORS, (9, lambda: None)]],
    ),
    "count": ("int", "3", values(5, 3, True, np.int64(2), 2**70, 1.5, None)),
    "limit": ("typing.Optional[int]", "None", values(7, None, "7")),
    "sizes": ("typing.Sequence[int]", None, [values(2, -1, 2.5)]),
    "scale": ("float", "0.5", values(1.5, 2, True, np.float32(2), "x")),
    "flag": ("bool", "False", values(True, False, 1)),
    "label": ("str", None, values("sum", "", "\u00e9\u4e2d", b"sum", 3)),
    "number": ("torch.types.Number", None, values(2, 2.5, True, 1j)),
    "dtype": ("torch.dtype", None, values(torch.half, float, "half")),
    "device": ("torch.device", None, values(torch.device("cpu"), torch.device("meta"), "cpu")),
}
RESULTS = {
    "None": lambda new: None,
    "torch.Tensor": lambda new: new(),
    "typing.Tuple[torch.Tensor, torch.Tensor]": lambda new: (new(), new()),
    "typing.List[torch.Tensor]": lambda new: [new(), new()],
    "typing.Tuple[torch.Tensor, float]": lambda new: (new(), 2),
    "int": lambda new: 4,
}
FAULTS = [None] * 12 + ["returns an input", "returns one twice", "list", "string", "raises"]


def describe(value):
    if not isinstance(value, torch.Tensor):
        return type(value).__name__, repr(value)
    with torch._C.DisableTorchFunctionSubclass():
        version = None if value.is_inference() else value._version
        grad_fn = type(value.grad_fn).__name__.replace("ours", "").replace("stock", "")
        content = None if value.is_meta else value.detach().cpu().tolist()
        return type(value).__name__, value.is_neg(), version, value.requires_grad, grad_fn, content


@dataclasses.dataclass
class Definition:
    """An operator that either custom_op can define."""

    name: str
    kinds: list[tuple[str, str]]
    keyword_only: int
    with_defaults: bool
    mutated: list[str]
    result: str
    device_types: str | None
    extras: list[str]

    @classmethod
    def draw(cls, random, name):
        kinds = random.choices(["tensor", "tensor", *TYPES], k=random.randint(0, 4))
        kinds.insert(0, random.choice([*["tensor"] * 7, "maybe", "tensors", "device"]))
        kinds.sort(key=lambda kind: ("Tensor" not in TYPES[kind][0], TYPES[kind][1] is not None))
        names = [f"{kind}{at}" if kind != "device" or at else kind for at, kind in enumerate(kinds)]
        tensors = [n for n, kind in zip(names, kinds, strict=True) if "Tensor" in TYPES[kind][0]]
        mutated = [name for name in tensors if random.random() < 0.3]
        return cls(
            name,
            list(zip(names, kinds, strict=True)),
            random.randint(max(len(tensors), 1), len(kinds) + 2),
            random.random() < 0.5,
            mutated,
            random.choice([*RESULTS, *["None"] * 4 * bool(mutated), "torch.Tensor"]),
            random.choice([None, None, "cpu"]) if tensors else None,
            random.sample(["fake", "autograd", "autocast", "cpu", "cuda"], 3),
        )

    def source(self):
        parts, may_default = [], self.with_defaults
        for at, (name, kind) in reversed(list(enumerate(self.kinds))):
            annotation, default, _ = TYPES[kind]
            may_default = may_default and default is not None and name not in self.mutated
            parts.insert(0, f"{name}: {annotation}" + (f" = {default}" if may_default else ""))
            if at == self.keyword_only:
                parts.insert(0, "*")
        return f"def kernel({', '.join(parts)}) -> {self.result}:\n    return body(tag, locals())"

    def define(self, custom_op, namespace, state):
        def body(tag, arguments):
            if torch.compiler.is_compiling():
                state.log.append("the kernel was compiled")
                return None
            state.log.append(tag)
            probe = (WEIGHT * 1).requires_grad, torch.is_grad_enabled()
            state.log.append((tag, tree_map(describe, arguments), probe))
            if state.fault == "raises":
                raise KeyError("from the kernel")
            for tensor in tree_leaves([arguments[name] for name in self.mutated]):
                if isinstance(tensor, torch.Tensor) and not tensor.is_cuda:
                    tensor.add_(1)
            new = {
                "returns an input": lambda: tree_leaves(arguments)[0],
                "returns one twice": lambda same=torch.ones(2, 3): same,  # noqa: B008
                "string": lambda: "text",
            }.get(state.fault, lambda: torch.ones(2, 3) * WEIGHT)
            result = RESULTS[self.result](new)
            return list(result) if state.fault == "list" and type(result) is tuple else result

        def kernel(tag):
            scope = {"torch": torch, "typing": typing, "body": body, "tag": tag}
            exec(self.source(), scope)
            return scope["kernel"]

        operator = custom_op(
            f"{namespace}::{self.name}",
            kernel("first"),
            mutates_args=self.mutated,
            device_types=self.device_types,
        )
        has_tensors = self.kinds[0][1] != "device"
        for extra in self.extras:
            # Without tensors, some versions take only one device's kernel.
            if (extra == "cuda" and has_tensors) or (
                extra == "cpu" and (has_tensors or len(self.kinds) == 1)
            ):
                operator.register_kernel(extra, kernel(extra))
            elif extra == "fake":
                operator.register_fake(
                    lambda *a, **k: RESULTS[self.result](lambda: torch.zeros(2, 3))
                )
            elif extra == "autograd" and not self.mutated and self.result != "None":
                operator.register_autograd(lambda ctx, *_: (None,) * len(ctx.needs_input_grad))
            elif extra == "autocast" and hasattr(operator, "register_autocast"):
                operator.register_autocast("cpu", torch.bfloat16)
        return operator

    @staticmethod
    def draw_fault(random):
        return random.choice(FAULTS)

    def draw_arguments(self, random):
        def draw(ways):
            if isinstance(ways[0], list):
                items = [draw(ways[0]) for _ in range(random.randint(0, 2))]
                return random.choice([list, tuple])(items)
            weights, makers = zip(*ways, strict=True)
            return random.choices(makers, weights)[0]()

        args, kwargs = [], {}
        for at, (name, kind) in enumerate(self.kinds):
            value, choice = draw(TYPES[kind][2]), random.random()
            if at < self.keyword_only and len(args) == at and choice < 0.8:
                args.append(value)
            elif choice < 0.93:
                kwargs[name] = value
        if random.random() < 0.02:
            kwargs[random.choice(["colour", self.kinds[0][0]])] = 1
        return args, kwargs


def is_ours(function):
    return re.search(r"ours|stock", str(function)) is not None


def watched_by(base, method):
    def watch(self, func, types, args=(), kwargs=None):
        self.seen += is_ours(func)
        return func(*args, **(kwargs or {}))

    def context(call, _):
        with type("Watching", (base,), {method: watch, "seen": 0})() as mode:
            return call(), mode.seen

    return context


def under(make):
    def context(call, _):
        with make():
            return call()

    return context


def profiled(call, _):
    with torch.autograd.profiler.profile() as profile:
        result = call()
    return result, sum(is_ours(event.name) for event in profile.function_events)


def traced(call, _):
    graph = make_fx(lambda: (call(), None)[1])().graph
    return [re.sub("ours|stock", "", str(node.target)) for node in graph.nodes]


def jit_traced(call, _):
    graph = torch.jit.trace(lambda x: (call(), x + 1)[1], torch.ones(1), check_trace=False).graph
    return sum(is_ours(node.kind()) for node in graph.nodes())


def inside(transform):
    def context(call, _):
        results = []
        transform(lambda x: (results.append(call()), x.sum())[1])(torch.ones(2, 3))
        return [type(each).__name__ for each in tree_leaves(results)]

    return context


def with_another_kernel(call, operator):
    def other(*args, **kwargs):
        raise ZeroDivisionError

    with torch.library._scoped_library(operator._namespace, "FRAGMENT") as library:
        library.impl(operator._name, other, "BackendSelect")
        return call()


def with_kernel_disabled(call, operator):
    switch = getattr(operator, "set_kernel_enabled", None)
    with (
        switch("cpu", False)
        if switch and "cpu" in operator._backend_fns
        else contextlib.nullcontext()
    ):
        return call()


def in_a_skipped_frame(call, _):
    """Dynamo is on, but leaves the calling frame to the interpreter."""
    torch.compiler.reset()
    return torch.compile(lambda: call(), backend="eager")()


def with_backward(call, _):
    result = call()
    tensors = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor) and t.requires_grad]
    if tensors:
        tensors[0].backward(torch.ones_like(tensors[0], device="cpu"))
    return result


def excluding(key):
    def guard():
        excluded = torch._C._dispatch_tls_local_exclude_set().add(
            getattr(torch._C.DispatchKey, key)
        )
        return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)

    return under(guard)


CONTEXTS = {
    "plain": under(contextlib.nullcontext),
    "no_grad": under(torch.no_grad),
    "inference": under(torch.inference_mode),
    "autocast": under(lambda: torch.autocast("cpu")),
    "dual level": under(forward_ad.dual_level),
    "below autograd": under(torch._C._AutoDispatchBelowAutograd),
    "no versions": under(torch._C._AutoDispatchBelowADInplaceOrView),
    "no backend": excluding("Dense"),
    "function mode": watched_by(torch.overrides.TorchFunctionMode, "__torch_function__"),
    "dispatch mode": watched_by(TorchDispatchMode, "__torch_dispatch__"),
    "profiler": profiled,
    "make_fx": traced,
    "jit.trace": jit_traced,
    "vmap": inside(torch.vmap),
    "grad": inside(torch.func.grad),
    "another kernel": with_another_kernel,
    "kernel disabled": with_kernel_disabled,
    "skipped frame": in_a_skipped_frame,
    "backward": with_backward,
}


def observe(operator, state, context, args, kwargs):
    def call():
        return operator(*args, **kwargs)

    state.log = []
    if context == "skipped frame":
        call = torch.compiler.disable(call, recursive=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            result = tree_map(describe, CONTEXTS[context](call, operator))
        except Exception as error:
            result = "raised", type(error).__name__
    return {"result": result, "kernel": state.log, "after": tree_map(describe, (args, kwargs))}
