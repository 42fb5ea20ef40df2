"""Seeded operators, arguments and contexts, and all that a program can see of a call."""

import contextlib
import dataclasses
import enum
import functools
import re
import types
import typing
import warnings

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from torch_dlpack_ext._operator.torch_internals import infer_schema

from .special import Subclass, Weight, Wrapper

WEIGHT = torch.nn.Parameter(torch.ones(()))
HAS_GPU = torch.cuda.device_count() > 0


class Mode(enum.IntEnum):
    FAST = 2


def inference_tensor():
    with torch.inference_mode():
        return torch.ones(2, 3)


# Each maker comes with how often it is chosen.
TENSORS = [
    (24, lambda: torch.arange(6.0).reshape(2, 3).clone()),
    (3, lambda: torch.arange(12.0).reshape(3, 4).t()[1:3]),
    (2, lambda: torch.nn.Parameter(torch.ones(2, 3))),
    (2, lambda: Weight(torch.ones(2, 3), requires_grad=False)),
    (2, lambda: torch.ones(2, 3, requires_grad=True) * 2),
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
    "count": ("int", "3", values(5, 3, True, Mode.FAST, np.int64(2), 2**70, 1.5, None)),
    "limit": ("typing.Optional[int]", "None", values(7, None, "7")),
    "sizes": ("typing.Sequence[int]", None, [values(2, -1, 2.5, np.int32(4))]),
    "scale": ("float", "0.5", values(1.5, 0.5, 2, True, np.float64(3), np.float32(2), "x")),
    "flag": ("bool", "False", values(True, False, 1, np.bool_(True))),
    "label": ("str", None, values("sum", "", "\u00e9\u4e2d", b"sum", 3)),
    "number": ("torch.types.Number", None, values(2, 2.5, True, 1j, np.float64(1), Mode.FAST)),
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


def name_of(node):
    return re.sub("ours|stock", "", type(node).__name__)


def graph_of(node):
    children = [child for child, _ in node.next_functions] if node else []
    return name_of(node), [*map(graph_of, children)]


def save_inputs(ctx, inputs, output, keyword_only_inputs=None):
    tensors = [t for t in tree_leaves(inputs) if isinstance(t, torch.Tensor)]
    ctx.save_for_backward(*(t for t in tensors if t.requires_grad))
    ctx.seen = tree_map(describe, (inputs, keyword_only_inputs))
    ctx.needs = tree_map(lambda t: isinstance(t, torch.Tensor) and t.requires_grad, inputs)


def backward_for(state):
    """Each input gets another gradient, which depends on it, so it has a second derivative too."""

    def backward(ctx, *gradients):
        def gradient_of(needed):
            if not needed:
                return None
            place, tensor = next(saved)
            return total * tensor**2 * place

        def for_argument(needs, kind):
            return tree_map(gradient_of, needs) if kind else None

        state.log.append((ctx.seen, [any(tree_leaves(each)) for each in ctx.needs_input_grad]))
        saved = enumerate(ctx.saved_tensors, 2)
        total = sum(each.sum() for each in tree_leaves(gradients) if each is not None)
        passed = zip(ctx.needs, ctx.needs_input_grad, strict=False)
        return tuple(
            for_argument(needs, as_passed or as_passed == []) for needs, as_passed in passed
        )

    return backward


def add_autocast_rule(operator):
    """Torch's own rule loses a write and refuses keywords, so its operator gets a better one."""
    if type(operator).__module__.startswith("torch_dlpack_ext"):
        operator.register_autocast("cpu", torch.bfloat16)
        return

    def rule(*args, **kwargs):
        written = (it.alias_info is not None for it in operator._opoverload._schema.arguments)
        cast = torch._library.custom_ops._cast(args, "cpu", torch.bfloat16)
        with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutocastCPU, True):
            return operator._opoverload(
                *map(lambda a, b, w: a if w else b, args, cast, written), **kwargs
            )

    operator._lib.impl(operator._name, rule, "AutocastCPU")


class Described(typing.NamedTuple):
    kind: str
    is_negated: bool
    version: int | None
    requires_grad: bool
    grad_fn: object
    content: object


def describe(value):
    if isinstance(value, torch.Generator):
        return "Generator", value.initial_seed()
    if not isinstance(value, torch.Tensor):
        return type(value).__name__, repr(value)
    with torch._C.DisableTorchFunctionSubclass():
        version = None if value.is_inference() else value._version
        grad_fn = name_of(value.grad_fn)
        content = None if value.is_meta else value.detach().cpu().tolist()
        kind = type(value).__name__
        return Described(kind, value.is_neg(), version, value.requires_grad, grad_fn, content)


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

    def kernel(self, tag, state):
        def body(tag, arguments):
            if torch.compiler.is_compiling():
                state.log.append("the kernel was compiled")
                return None
            state.log.append(tag)
            probe = (WEIGHT * 1).requires_grad, torch.is_grad_enabled(), torch.empty(0).device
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

        scope = {"torch": torch, "typing": typing, "body": body, "tag": tag}
        exec(self.source(), scope)
        return scope["kernel"]

    def fake(self, *args, **kwargs):
        return RESULTS[self.result](lambda: torch.zeros(2, 3))

    def define_in(self, library, way, state):
        """With Library.define, and a kernel whose own defaults are not the schema's."""
        name, kernel = f"{library.ns}::{self.name}", self.kernel("first", state)
        library.define(self.name + infer_schema(kernel, self.mutated, None))
        kernel.__defaults__ = tuple(("own",) * len(kernel.__defaults__ or ()))
        if way == "register_kernel":
            torch.library.register_kernel(name, self.device_types, kernel, lib=library)
        else:
            library.impl(self.name, kernel, "CPU" if way == "impl" else "CompositeImplicitAutograd")
        if way != "composite" and "fake" in self.extras:
            torch.library.register_fake(name, self.fake, lib=library)
        if way != "composite" and self.has_formula:
            torch.library.register_autograd(
                name, backward_for(state), setup_context=save_inputs, lib=library
            )
        overload = getattr(getattr(torch.ops, library.ns), self.name).default
        return types.SimpleNamespace(_opoverload=overload, _namespace=library.ns, _name=self.name)

    @property
    def has_formula(self):
        return "autograd" in self.extras and not self.mutated and self.result != "None"

    def departs_from_torch(self, args, kwargs):
        """Torch drops the gradient of a mutated argument, and those in a list that holds None."""
        values = [*args, *kwargs.values()]
        has_gap = any(isinstance(v, list | tuple) and any(i is None for i in v) for v in values)
        needs = any(getattr(each, "requires_grad", False) for each in tree_leaves(values))
        return needs and (has_gap or bool(self.mutated))

    def define(self, custom_op, namespace, state):
        kernel = functools.partial(self.kernel, state=state)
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
                operator.register_fake(self.fake)
            elif extra == "autograd" and self.has_formula:
                operator.register_autograd(backward_for(state), setup_context=save_inputs)
            elif extra == "autocast" and hasattr(operator, "register_autocast"):
                add_autocast_rule(operator)
        return operator

    @staticmethod
    def draw_fault(random):
        return random.choice(FAULTS)

    def draw_arguments(self, random):
        def draw(ways):
            if isinstance(ways[0], list):
                items = [draw(ways[0]) for _ in range(random.randint(0, 2))]
                is_size = all(type(item) is int for item in items) and random.random() < 0.3
                return (torch.Size if is_size else random.choice([list, tuple]))(items)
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
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        result = call()
    events = [event for event in profile.function_events if re.match("(ours|stock)::", event.name)]
    return result, [str((event.input_shapes, event.sequence_nr >= 0)) for event in events]


def inside_override(method):
    """The call is made with plain tensors, by a subclass that handles another operation."""

    def context(call, _):
        def override(cls, func, types, args=(), kwargs=None):
            results.append(call())
            return torch.ones(1)

        results, members = [], {"__torch_function__": torch._C._disabled_torch_function_impl}
        cls = type("Calling", (Wrapper,), members | {method: classmethod(override)})
        torch.neg(torch.Tensor._make_wrapper_subclass(cls, (1,)))
        return results

    return context


def redispatched(call, _):
    class Redispatching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.seen += is_ours(func)
            return torch.overrides.redispatch_function(func, types, args, kwargs)

    (mode := Redispatching()).seen = 0
    with mode:
        return call(), mode.seen


def traced(call, _):
    graph = make_fx(lambda: (call(), None)[1])().graph
    targets = [re.sub("ours|stock", "", str(node.target)) for node in graph.nodes]
    if torch.__version__ < "2.5":  # it also runs setup_context where no gradient is needed
        return [each for each in targets if not each.startswith(("aten.", "_tensor_constant"))]
    return targets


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
    is_possible = switch and "cpu" in operator._backend_fns
    with switch("cpu", False) if is_possible else contextlib.nullcontext():
        return call()


def in_a_skipped_frame(call, _):
    """Dynamo is on, but leaves the calling frame to the interpreter."""
    torch.compiler.reset()
    return torch.compile(lambda: call(), backend="eager")()


def with_backward(call, _):
    def differentiable(values):
        tensors = [t for t in tree_leaves(values) if isinstance(t, torch.Tensor)]
        return [t for t in tensors if t.requires_grad and t.is_cpu]

    def derivatives(outputs):
        total = sum((at + 1) * each.sum() for at, each in enumerate(outputs))
        return torch.autograd.grad(total, inputs, create_graph=True, allow_unused=True)

    result, inputs = call(), differentiable(call.arguments)
    if not (outputs := differentiable(result)) or not inputs:
        return result
    first = derivatives(outputs)
    second = derivatives(differentiable(first)) if differentiable(first) else None
    return result, str(graph_of(outputs[0].grad_fn)), first, second


def keys_restored(*excluded):
    keys = torch._C._dispatch_tls_local_exclude_set()
    for key in excluded:
        keys = keys | torch._C.DispatchKeySet(key)
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), keys)


CONTEXTS = {
    "plain": under(contextlib.nullcontext),
    "no_grad": under(torch.no_grad),
    "inference": under(torch.inference_mode),
    "autocast": under(lambda: torch.autocast("cpu")),
    "dual level": under(forward_ad.dual_level),
    "below autograd": under(torch._C._AutoDispatchBelowAutograd),
    "no versions": under(torch._C._AutoDispatchBelowADInplaceOrView),
    "no backend": under(lambda: keys_restored(torch._C.DispatchKey.Dense)),
    "function mode": watched_by(torch.overrides.TorchFunctionMode, "__torch_function__"),
    "dispatch mode": watched_by(TorchDispatchMode, "__torch_dispatch__"),
    "default device": under(lambda: torch.device("meta")),
    "inside __torch_function__": inside_override("__torch_function__"),
    "inside __torch_dispatch__": inside_override("__torch_dispatch__"),
    "redispatch": redispatched,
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


def is_available(context):
    if torch.__version__ < "2.5" and context in ("grad", "skipped frame"):
        return False  # torch's own operator fails there
    needed = {
        "jit.trace": (torch.jit, "trace"),
        "redispatch": (torch.overrides, "redispatch_function"),
    }
    return context not in needed or hasattr(*needed[context])


def observe(operator, function, state, context, args, kwargs):
    """`function` is the operator in one form of call."""

    def call():
        return function(*args, **kwargs)

    state.log, call.arguments = [], (args, kwargs)
    if context == "skipped frame":
        call = torch.compiler.disable(call, recursive=False)
    # A traceback can keep one of torch's guards, which then restores the keys too late.
    with warnings.catch_warnings(record=True) as caught, keys_restored():
        warnings.simplefilter("always")
        try:
            result = tree_map(describe, CONTEXTS[context](call, operator))
        except Exception as error:
            result = "raised", next(c for c in type(error).__mro__ if c.__module__ == "builtins")
    # Torch gives its other warnings only once in a process.
    warned = sum("autograd kernel was not registered" in str(each.message) for each in caught)
    after = tree_map(describe, (args, kwargs))
    return {"result": result, "kernel": state.log, "after": after, "warnings": warned}
