"""What an operator's registrations do on the way to its kernel, as data for the library."""

import dataclasses

from _torch_dlpack_ext.fingerprint import torch_release


@dataclasses.dataclass(frozen=True)
class Rules:
    """The defaults are those of an operator that has only `Library.define` and `impl`."""

    knows_autograd: bool = True
    """False where its owner has an autograd kernel that only the dispatcher can run."""
    passes_gradients_through: bool = False
    """Whether autograd records what the kernel does, as for a CompositeImplicitAutograd one."""
    runs_below_autograd: bool = False
    runs_without_grad_mode: bool = False
    knows_versions: bool = True
    """The same as `knows_autograd`, for the key ADInplaceOrView."""
    bumps_versions: bool = False
    bumps_inference_tensors: bool = False
    """Which fails outside of inference mode."""
    hides_inner_writes: bool = False
    """Whether the kernel's own in-place calls leave versions alone."""


# Those of torch.library.custom_op. The self-test holds them against the running torch.
CUSTOM_OP_RULES = Rules(
    runs_below_autograd=True,
    runs_without_grad_mode=torch_release() < (2, 5),
    bumps_versions=True,
    bumps_inference_tensors=torch_release() < (2, 5),
    hides_inner_writes=torch_release() < (2, 13),
)


# Those of an operator's overload `.out` and of its helper, which have no gradient.
BUFFER_RULES = Rules(runs_below_autograd=True, bumps_versions=True)
