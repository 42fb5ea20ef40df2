"""Errors that a program may catch under our name for them, or under torch's.

The library imports this module when it first raises one.
"""

import torch


class OutOfMemoryError(torch.cuda.OutOfMemoryError, MemoryError):
    """One of torch's allocators has no room."""


class StaleTensorError(BufferError, RuntimeError):
    """Torch has withdrawn the tensor's memory, as it does for an old output of a CUDA graph."""


class CopyNeededError(BufferError, ValueError):
    """copy=False forbids the copy that is needed."""


class NotAnArrayError(TypeError, AttributeError):
    """The object has no __dlpack__. The array API standard names the second type."""
