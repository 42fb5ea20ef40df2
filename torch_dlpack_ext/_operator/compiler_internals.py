"""The private names of torch's compilers that the operators use. They serve only while one runs."""

import contextlib
import functools
import importlib
import sys
from typing import Any

import torch

from _torch_dlpack_ext.fingerprint import torch_release

from .torch_internals import Function, base_of, look_up, names

missing_in_inductor: list[str] = []


def from_its_symbols(number: Any) -> Any:
    """The same number, which a traced graph then computes from its inputs' sizes.

    Otherwise the graph may read it from a tensor's storage offset, for which torch has no guard.
    """
    # A size that depends on data has no hint, and the graph may know it under another symbol.
    if not isinstance(number, torch.SymInt) or number.node.hint is None:
        return number
    formula, shapes = number.node.expr, number.node.shape_env
    symbols = {each: shapes.create_symintnode(each, hint=None) for each in formula.free_symbols}
    rules = look_up("torch.utils._sympy.reference:PythonReferenceAnalysis")
    return look_up("torch.utils._sympy.interp:sympy_interp")(rules, symbols, formula)


def _roots_of(mode: Any) -> dict[Any, torch.Tensor]:
    return vars(mode).setdefault("_torch_dlpack_ext_roots", {})  # type: ignore[no-any-return]


def root_of(tensor: Any, mode: Any) -> torch.Tensor | None:
    """The functional tensor that all views of this one's storage come from, if it is known."""
    noted = _roots_of(mode).get(tensor.elem.untyped_storage())
    candidates: Any = (base_of(tensor), getattr(tensor, "_inference_mode_base", None), noted)
    return next((it for it in candidates if it is not None and it.is_base_tensor()), None)


def note_roots() -> None:
    """detach(), a view of another dtype and a 3-D product have no `_base`, so we note theirs."""

    def note(mode: Any, as_torch_does: Function, args: Any, _: Any) -> Any:
        if is_functional(args[0]) and (root := root_of(args[0], mode)) is not None:
            _roots_of(mode)[args[0].elem.untyped_storage()] = root
        return as_torch_does()

    aten = torch.ops.aten
    for overload in (aten.view.dtype, aten.detach.default, aten._unsafe_view.default):
        with contextlib.suppress(
            RuntimeError
        ):  # someone else's rule stays, and such views are copied
            intercept_functionalization(overload, note, None)


def is_functional(tensor: torch.Tensor) -> bool:
    """Whether it is a dense tensor of the kind with which a compiler makes its functional graph."""
    return type(tensor).__name__ == "FunctionalTensor" and tensor.layout is torch.strided


def traced_value_of(tensor: Any) -> torch.Tensor:
    """What a functional tensor stands for now. Its own offset may be that from before a write."""
    return tensor.from_functional()  # type: ignore[no-any-return]


def is_in_compiler() -> bool:
    """Whether this thread is in torch.compile or torch.export."""
    return look_up("torch._guards:TracingContext").try_get() is not None


def is_tracing() -> bool:
    """Whether this thread is in torch.compile, torch.export or make_fx."""
    keys = type(names().functional_mode_key)
    return is_in_compiler() or any(
        names().get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY)
    )


def is_being_compiled() -> bool:
    """Whether torch.compile is making its functional graph, in which our helpers can stand.

    False under torch.export, and on torch 2.4, which cannot compile them.
    """
    mode = names().get_dispatch_mode(names().functional_mode_key)
    is_exporting = getattr(torch.compiler, "is_exporting", bool)()  # from torch 2.7
    return mode is not None and not (mode.export or is_exporting) and torch_release() >= (2, 5)


def intercept_functionalization(overload: Any, rule: Function, library: Any) -> None:
    """`rule` gets the mode, a function that does what torch would, and the call's arguments."""

    def call(mode: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        as_torch_does = functools.partial(mode.__torch_dispatch__, function, types, args, kwargs)
        return rule(mode, as_torch_does, args, kwargs or {})

    if torch_release() >= (2, 5):
        mode_type = names().functional_mode_type
        torch.library.register_torch_dispatch(overload, mode_type, call, lib=library)


def wrap_inductors_steps(reinplace: Function, unfunctionalize: Function, lower: Function) -> None:
    """Each wrapper gets torch's function and then its arguments, but for a method's class."""

    def wrap(path: str, wrapper: Function) -> None:
        owner, _, name = path.rpartition(".")
        try:
            holder = look_up(owner) if ":" in owner else importlib.import_module(owner)
            original = vars(holder)[name]
        except (ImportError, AttributeError, KeyError):
            missing_in_inductor.append(name)
            return

        def method(cls: type, /, *args: Any, **kwargs: Any) -> Any:
            return wrapper(original.__get__(None, cls), *args, **kwargs)

        is_method = isinstance(original, classmethod)
        setattr(
            holder, name, classmethod(method) if is_method else functools.partial(wrapper, original)
        )

    wrap("torch._inductor.fx_passes.post_grad.reinplace_inplaceable_ops", reinplace)
    for form in ("", "_v2")[: 1 + (torch_release() >= (2, 5))]:
        wrap(
            f"torch._higher_order_ops.auto_functionalize.auto_functionalized{form}_dense",
            unfunctionalize,
        )
    wrap("torch._inductor.ir:FallbackKernel.create", lower)


def compute_readers_of(buffer: Any) -> None:
    """Has Inductor compute all that reads one of its buffers now."""
    buffer.realize()
    for name in buffer.get_read_names():
        look_up("torch._inductor.virtualized:V").graph.mark_buffer_mutated(name)


def is_compiling_ahead_of_time() -> bool:
    """Whether AOTInductor is making a package."""
    state = getattr(sys.modules.get("torch._inductor.virtualized"), "V", None)
    return getattr(state, "aot_compilation", False) is True


def add_to_inductors_cache_keys(text: str) -> None:
    """Inductor puts its settings into the key of each cache. From torch 2.8 one is meant for that.

    Before, we use another dict, in which it looks up only its own entries.
    """
    is_recent, config = torch_release() >= (2, 8), None
    name = "unsafe_marked_cacheable_functions" if is_recent else "fx_passes_numeric_check"
    with contextlib.suppress(ImportError):
        config = importlib.import_module("torch._inductor.config")
    known = getattr(config, name, None)
    if known is not None and known.get("torch_dlpack_ext") != text:
        # Inductor keeps a copy of its settings, and would miss a change inside the dict.
        setattr(config, name, known | {"torch_dlpack_ext": text})
