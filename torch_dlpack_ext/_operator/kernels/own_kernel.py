"""A kernel that was given to our custom_op, in the forms that the routes call."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from _torch_dlpack_ext import tables
from _torch_dlpack_ext.errors import OutOfMemoryError

from ..native import native
from ..schema.convention import OUTPUT, Convention
from ..schema.declaration import Declaration
from ..schema.shapes import Shapes
from ..schema.signature import Signature, tensors_in
from . import compilers, tvm, typed
from .kernel import MOST_ARGUMENTS, Aliases, Kernel
from .lazy import Key, LazyKernel, read_key

# How our table's allocator and torch's own word it.
_FROM_TORCHS_ALLOCATOR = re.compile("torch could not allocate|(CUDA|HIP) out of memory")


class Variant(NamedTuple):
    """One function of the user's, ready to be called."""

    key: Key
    given: Any
    function: Callable[..., Any]
    tvm: tvm.Function | None

    @classmethod
    def of(cls, given: Any, signature: Signature, key: Key = ()) -> Variant:
        if compilers.is_unlaunched(given):
            raise TypeError(
                f"the kernel of {signature.name} has no grid; {compilers.recipe_for(given)}"
            )
        function = compilers.unwrapped(given, signature)
        if tvm.is_function(function):
            compiled = tvm.Function(function, signature)
            return cls(key, given, compiled.call, compiled if compiled.needs_no_python else None)
        if typed.is_typed(function) and tables.attribute_of(torch.Tensor) is None:
            function = typed.without_a_table(function)
        return cls(key, given, function, None)

    def detour(self) -> str | None:
        """Why the direct route calls it through Python; None where it does not."""
        if self.tvm is not None and self.tvm.is_native:
            return None
        if self.tvm is not None and self.tvm.is_plain:
            return "the library cannot call this release of tvm-ffi; status().tvm_ffi says why"
        if self.tvm is None and isinstance(getattr(self.function, "__self__", None), tvm.Function):
            return "it takes a Device; read the device from a tensor instead"
        if inspect.isbuiltin(self.function) or hasattr(self.function, "__nb_signature__"):
            return None
        recipe = compilers.recipe_for(self.given)
        return f"its type is {type(self.given).__name__}" + (f"; {recipe}" if recipe else "")


def _translate_memory_error(error: MemoryError) -> None:
    """DLPack's allocator can report only a plain MemoryError, but servers catch torch's."""
    if type(error) is MemoryError and _FROM_TORCHS_ALLOCATOR.search(str(error)):
        raise OutOfMemoryError(*error.args) from error


class OwnKernel(Kernel):
    def __init__(self, given: Any, declaration: Declaration, on_load: Callable[[], None]) -> None:
        if not compilers.is_kernel(given):
            raise TypeError(f"the kernel is {given!r}; give a function")
        signature = declaration.signature
        super().__init__(given, signature, Aliases.NO_COMMON_MEMORY)
        self.given, self._declaration, self._on_load = given, declaration, on_load
        self._variants: dict[Key, Variant] = {}
        self.outputs, self.shapes = declaration.outputs.each, declaration.shapes
        self._positions = [each.position for each in self.outputs]
        self.translate_memory_error = _translate_memory_error
        if isinstance(given, LazyKernel):
            self.function = self._load_and_call
            if given._key:
                self.shapes = self.shapes or Shapes(signature.name)
                self.key = read_key(given, signature, self.shapes)
        else:
            self._take(Variant.of(given, declaration.kernel))
        self.convention = Convention.of(self.function, declaration.kernel, signature)
        if len(self.convention.sources) > MOST_ARGUMENTS:
            self.obstacle = f"its kernel takes more than {MOST_ARGUMENTS} arguments"
        module = None if signature.has_aliased_results else native()
        self._shares_memory = module.shares_memory if module else None

    @property
    def variants(self) -> list[Variant]:
        """Those that have been loaded so far."""
        return [*self._variants.values()]

    def variant_for(self, values: Sequence[Any]) -> Variant | None:
        """The one for the operator's arguments, if it has been loaded."""
        return self._variants.get(self._key_in(values))

    def _key_in(self, values: Sequence[Any]) -> Key:
        if not (self.key and self.shapes):
            return ()
        sizes = self.shapes.match(values)
        return tuple(part.value_in(values, sizes) for part in self.key)

    def _take(self, variant: Variant) -> None:
        self._variants[variant.key] = variant
        if not self.key:
            self.function, self.tvm = variant.function, variant.tvm

    def _load_and_call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Gets all of the kernel's arguments, in their order."""
        key: Key = ()
        if self.key:
            arguments = zip(self.convention.sources, (*args, *kwargs.values()), strict=True)
            key = self._key_in([value for source, value in arguments if source != OUTPUT])
        if key not in self._variants:
            self._take(Variant.of(self.given._loaded(key), self._declaration.kernel, key))
            self._on_load()
        return self._variants[key].function(*args, **kwargs)

    def _has_items(self, result: object) -> bool:
        """The dispatcher would take a tensor's rows for several results."""
        return not isinstance(result, torch.Tensor) and super()._has_items(result)

    def _refuse(self, result: object, rule: str, remedy: str) -> NoReturn:
        recipe = compilers.recipe_for(result, *(each.given for each in self.variants))
        super()._refuse(result, rule, f"{remedy}; {recipe}" if recipe else remedy)

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """What the dispatcher calls."""
        return self.run(args, kwargs)

    def run(
        self, args: Sequence[Any], kwargs: dict[str, Any], buffers: Sequence[torch.Tensor] = ()
    ) -> Any:
        """The caller has checked `buffers`, which take the place of the outputs."""
        signature, allocated = self.signature, buffers
        positional = args
        keywords: dict[str, Any] = {}
        if self.outputs or self.shapes or len(args) != len(signature.parameters):
            values = signature.bind(args, kwargs)
            allocated = buffers or self._declaration.outputs.allocate(values)
            outputs = dict(zip(self._positions, allocated, strict=True))
            positional, keywords = self.convention.arrange(values, outputs, len(args), kwargs)
        try:
            result = self.function(*positional, **keywords)
        except MemoryError as error:
            _translate_memory_error(error)
            raise
        if allocated:
            if result is not None:
                self.check_result(result, allocated)
            result = signature.as_result(allocated)
        elif result is None and not signature.results:
            return None
        else:
            result = self.check_result(result)
        # Torch's own check compares storages, of which one piece of memory can have several.
        if (
            self._shares_memory
            and not buffers
            and self._shares_memory(tensors_in(*signature.as_tuple(result)), tensors_in(*args))
        ):
            self.refuse_alias()
        return result
