"""The private names of torch that the operators use. compiler_internals.py has the compilers'.

Those that can be looked up are probed at the first definition, never at import. Those on torch's
objects are reached through the functions here, which self_test.py runs once. If either step fails,
operators are made with torch's public interface alone.
"""

import contextlib
import functools
import importlib
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from _torch_dlpack_ext.fingerprint import torch_release

Function = Callable[..., Any]

# The two fields of the object from which torch's autograd kernel reads an operator's formula.
BACKWARD_KEY, SETUP_KEY = "_backward_fn", "_setup_context_fn"

OUR_NAMESPACE = "_torch_dlpack_ext"  # of our own helpers

# Torch's own code may rely on how these are dispatched, so their calls never skip the dispatcher.
TORCHS_NAMESPACES = frozenset(
    {
        *("aten", "prim", "prims", "higher_order", "debugprims", "rngprims", "profiler", "export"),
        *("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "_dtensor"),
        *("fsdp", "symm_mem", "streams", "inductor", "_inductor_debug", "_inductor_test"),
        *("quantized", "_quantized", "quantized_decomposed", "sparse", "mkl", "mkldnn", "onednn"),
    }
)


def look_up(path: str) -> Any:
    module, _, attributes = path.partition(":")
    return functools.reduce(getattr, attributes.split("."), importlib.import_module(module))


class Names:
    """A name that is missing is None, and is listed in `missing`."""

    def __init__(self) -> None:
        self.missing: list[str] = []
        find = self._find
        self.overload_type = find("torch._ops:OpOverload")
        self.packet_type = find("torch._ops:OpOverloadPacket")
        self.redispatch = find("torch._ops:OpOverload.redispatch")
        self.definitions = find("torch._library.custom_ops:OPDEFS")
        self.registry = find("torch._library.simple_registry:singleton")
        self.disable_dynamo = find("torch._compile:_disable_dynamo")
        self.below_autograd = find("torch:_C._AutoDispatchBelowAutograd")
        self.below_versions = find("torch:_C._AutoDispatchBelowADInplaceOrView")
        self.keys_after_autograd = find("torch:_C._after_autograd_keyset")
        self.keys_after_versions = find("torch:_C._after_ADInplaceOrView_keyset")
        self.set_excluded = find("torch:_C._SetExcludeDispatchKeyGuard")
        self.key = find("torch:_C.DispatchKey")
        self.has_kernel = find("torch:_C._dispatch_has_kernel_for_dispatch_key")
        self.all_operator_names = find("torch:_C._dispatch_get_all_op_names")
        self.allows_numbers = find("torch:_C._should_allow_numbers_as_tensors")
        self.without_overrides = find("torch:_C.DisableTorchFunction")
        self.no_torch_function = find("torch:_C._disabled_torch_function_impl")
        self.function_base = find("torch:_C._FunctionBase")
        self.kind_of_view = find("torch:_C._autograd._get_creation_meta")
        self.device_mode_type = find("torch.utils._device:DeviceContext")
        find("torch.autograd.forward_ad:_current_level")
        self.is_transforming = find("torch:_C._are_functorch_transforms_active")
        self.is_wrapper = find("torch:_C._functorch.is_functorch_wrapped_tensor")
        self.unwrap = find("torch:_C._functorch.get_unwrapped")
        self.one_level_function = find("torch.autograd.function:_SingleLevelFunction")
        self.at_one_level = find("torch._functorch.utils:enable_single_level_autograd_function")
        self.set_forward_mode = find("torch.autograd.forward_ad:_set_fwd_grad_enabled")
        self.is_forward_mode_on = find("torch:_C._is_fwd_grad_enabled")
        self.innermost_transform = find("torch:_C._functorch.peek_interpreter_stack")
        self.data_address = find("torch:_C._data_address")
        self.count_dispatch_modes = find("torch:_C._len_torch_dispatch_stack")
        self.get_dispatch_mode = find("torch:_C._get_dispatch_mode")
        self.functional_mode_key = find("torch:_C._TorchDispatchModeKey.FUNCTIONAL")
        self.functional_mode_type = find("torch._subclasses.functional_tensor:FunctionalTensorMode")
        self.is_key_included = find("torch:_C._dispatch_tls_is_dispatch_key_included")
        # Torch 2.7 has it too, but returns a borrowed reference.
        self.get_frame_callback = (
            find("torch:_C._dynamo.eval_frame.get_eval_frame_callback")
            if torch_release() >= (2, 9)
            else None
        )
        self.size_type, self.parameter_type = torch.Size, torch.nn.Parameter

    def _find(self, path: str) -> Any:
        try:
            return look_up(path)
        except (ImportError, AttributeError):
            self.missing.append(path.replace(":", "."))
            return None


@functools.cache
def names() -> Names:
    return Names()


def require(path: str) -> Any:
    """For TORCH_DLPACK_EXT_CHECK_OPS, whose modules are too slow to import for every program."""
    try:
        return look_up(path)
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"torch {torch.__version__} lacks {path.replace(':', '.')}; "
            "unset TORCH_DLPACK_EXT_CHECK_OPS, or upgrade torch_dlpack_ext"
        ) from error


def data_address(tensor: torch.Tensor) -> int:
    """Of its storage, or 0. Unlike data_ptr(), this leaves a copy-on-write tensor shared."""
    if is_traced(tensor) or overrides_dispatch(tensor):
        return 0
    ask = names().data_address or (lambda _: tensor.untyped_storage().data_ptr())
    return int(ask(tensor))


def new_fake_mode() -> Any:
    shapes = require("torch.fx.experimental.symbolic_shapes:ShapeEnv")()
    mode = require("torch._subclasses.fake_tensor:FakeTensorMode")
    return mode(shape_env=shapes, allow_non_fake_inputs=True)


def can_enter_modes() -> bool:
    is_excluded = require("torch:_C._dispatch_tls_is_dispatch_key_excluded")
    return not is_excluded(require("torch:_C.DispatchKey.Python"))


def infer_schema(function: Function, mutates_args: Any, tags: Any) -> str:
    infer = getattr(torch.library, "infer_schema", None)  # public from torch 2.5
    infer = infer or look_up("torch._library.infer_schema:infer_schema")
    # Some tags change the schema, on the versions whose function takes them.
    options = {"tags": tags} if tags is not None and "tags" in (infer.__kwdefaults__ or ()) else {}
    return str(infer(function, mutates_args=mutates_args, **options))


def check_value(condition: Any, message: Callable[[], str]) -> None:
    """Raises ValueError. A symbolic condition becomes a fact that the compiler knows."""
    if check := getattr(torch, "_check_value", None):
        check(condition, message)
    elif not condition:
        raise ValueError(message())


def _hint(size: Any) -> Any:
    hint = getattr(getattr(size, "node", None), "hint", None)
    return size if hint is None else hint


def spell_size(size: Any) -> str:
    """A symbolic size as its value in the traced call, where it has one."""
    return str(_hint(size))


def hint_of(size: Any) -> int:
    """The same as a number, or else 0. Unlike int(), it does not tie the graph to that value."""
    return 0 if isinstance(hint := _hint(size), torch.SymInt) else int(hint)


def is_known(condition: Any) -> bool:
    """False also for a symbolic condition that depends on a tensor's data."""
    try:
        return bool(condition)
    except RuntimeError as error:
        if type(error).__name__ != "GuardOnDataDependentSymNode":
            raise
        return False


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether it is one of the fake or functional tensors with which the compilers trace."""
    return type(tensor).__module__.startswith("torch._subclasses.")


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def overrides_dispatch(tensor: torch.Tensor) -> bool:
    """Whether it is a subclass with a __torch_dispatch__, other than the compilers' own."""
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return not is_plain and not is_traced(tensor)


def has_overrides(tensor: torch.Tensor) -> bool:
    """The same, or with a __torch_function__."""
    if type(tensor) is torch.Tensor or is_traced(tensor):
        return False
    return tensor.__torch_function__ is not names().no_torch_function or overrides_dispatch(tensor)


def is_watched() -> bool:
    """Whether a dispatch mode or a tracer sees this thread's calls."""
    internals = names()
    return bool(
        internals.count_dispatch_modes()
        or internals.is_key_included(internals.key.PreDispatch)
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    )


def autocast_key(device_type: str) -> Any:
    backend = look_up("torch:_C._dispatch_key_for_device")(device_type)
    return getattr(names().key, f"Autocast{backend}")


def level_of_transform() -> int:
    """That of the innermost torch.func transform, or 0."""
    transform = names().innermost_transform()
    return 0 if transform is None else int(transform.level())


def can_get_history(tensor: torch.Tensor) -> bool:
    """False for an inference tensor, and for a view that unbind() or no_grad() has made."""
    is_odd_view = tensor._base is not None and names().kind_of_view(tensor).name != "DEFAULT"
    return not (is_odd_view or tensor.is_inference())


def is_view_from_function(view: torch.Tensor) -> bool:
    """Whether an autograd.Function has returned it, or the view that it was taken from."""
    return bool(names().kind_of_view(view).name == "IN_CUSTOM_FUNCTION")


def innermost(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor inside the wrappers of torch.func, which have no storage."""
    while names().is_wrapper and names().is_wrapper(tensor):
        tensor = names().unwrap(tensor)
    return tensor


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def has_torchs_call(cls: type) -> bool:
    """False where someone has replaced the __call__ of OpOverload or its packet."""
    return bool(getattr(cls.__call__, "__globals__", {}).get("__name__") == cls.__module__)


def only_calls_its_op(operator: Any) -> bool:
    """Whether `operator._op(...)` is all that its __call__ does, outside of a redispatch."""
    return not vars(operator).get("_has_torchbind_op_overload")


def takes_numbers_as_tensors(qualified_name: str) -> bool:
    """Whether torch.ops takes a number for a tensor, as in `aten.add.Tensor(x, 2)`."""
    namespace, _, name = qualified_name.partition("::")
    return namespace == "prims" or (namespace == "aten" and bool(names().allows_numbers(name)))


def schema_of(overload: Any) -> Any:
    return overload._schema


def is_in_dual_level() -> bool:
    """For want of the library's. It misses a plain level that a compiled graph has entered."""
    return bool(torch.autograd.forward_ad._current_level >= 0 or names().is_transforming())


# The objects that torch.library.custom_op returns.


def register_kernel(definition: Any, device_type: str | None, kernel: Function) -> None:
    """Torch's closures over a list of devices all see the last, so we register one at a time.

    For an operator without tensors, that would register its BackendSelect kernel again.
    """
    has_kernel, method = names().has_kernel, "_register_backend_select_dispatcher"
    if has_kernel is not None and has_kernel(definition._qualname, "BackendSelect"):
        setattr(definition, method, lambda _: None)
    definition.register_kernel(device_type, kernel)


def overload_of(definition: Any) -> Any:
    return definition._opoverload


def backend_functions(definition: Any) -> dict[str | None, Function]:
    """What torch's kernel for each device type calls."""
    return definition._backend_fns  # type: ignore[no-any-return]


def disabled_devices(definition: Any) -> set[str]:
    return definition._disabled_kernel if torch_release() >= (2, 5) else set()


def library_of(definition: Any) -> Any:
    """Torch empties this Library when the operator is defined again."""
    return definition._lib


def forget(definition: Any) -> None:
    """For one that has been replaced.

    When its Library dies, that would take the successor off torch.ops. And torch.fx would go on
    filling in its defaults, which it remembers by the operator's name.
    """
    definition._lib._op_defs.clear()
    definition._lib._op_impls.clear()
    schemas = sys.modules.get("torch.fx.operator_schemas")
    getattr(schemas, "_SCHEMA_TO_SIGNATURE_CACHE", {}).clear()


def register_over(definition: Any, key: str, kernel: Function) -> None:
    """Puts a kernel that takes the dispatch keys before torch's, for the definition's life."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")
        register_with_keys(definition._lib, definition._qualname, key, kernel)


def register_with_keys(library: Any, name: str, key: str, kernel: Function) -> None:
    library.m.impl(name.partition("::")[2], key, kernel, True)


def fake_registration(qualified_name: str) -> Any:
    """It has `func`, and `source` for torch's messages."""
    entry = names().registry.find(qualified_name)
    return (entry.fake_impl if torch_release() >= (2, 5) else entry.abstract_impl).kernel


def settings_of_functions() -> dict[str, Any]:
    """Function.apply looks these up in a way that Python cannot cache, so they should lie near."""
    found = ("setup_context", "clear_saved_tensors_on_access", "boxed_grads_call")
    base = torch.autograd.Function
    return {name: inspect.getattr_static(base, name) for name in found if hasattr(base, name)}


def set_backward_of_nodes(function_class: Any, backward: Function) -> None:
    """The engine calls this method, whose own body would only look `backward` up."""
    function_class._backward_cls.apply = backward


def apply_of(function_class: Any) -> Function:
    """Function.apply without the Python half that it has before torch 2.14."""
    return vars(names().function_base)["apply"].__get__(None, function_class)  # type: ignore[no-any-return]


def for_one_level(function_class: Any) -> Any:
    """The same Function, of the kind that torch does not hand to torch.func. It is made once."""
    if "_for_one_level" not in vars(function_class):
        methods = {name: getattr(function_class, name) for name in ("forward", "backward", "jvp")}
        members = {name: staticmethod(method) for name, method in methods.items()}
        twin = type(function_class.__name__, (names().one_level_function,), members)
        if backward := vars(function_class._backward_cls).get("apply"):
            set_backward_of_nodes(twin, backward)
        function_class._for_one_level = twin
    return function_class._for_one_level


def check_not_freed(context: Any) -> None:
    """Raises as ctx.saved_tensors does once a backward has freed the graph, and unpacks nothing."""
    getattr(context, "_raw_saved_tensors", None)


@contextlib.contextmanager
def showing_needs(context: Any, needs: tuple[Any, ...]) -> Iterator[None]:
    before, context.needs_input_grad = context.needs_input_grad, needs
    try:
        yield
    finally:
        context.needs_input_grad = before
