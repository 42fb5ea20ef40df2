"""What runs inside every `import torch`."""

import contextlib
import importlib
import os

from . import library

_ASKING_FOR_OPERATORS = ("TORCH_DLPACK_EXT_ACCELERATE", "TORCH_DLPACK_EXT_PROFILE_FOLDER")


def autoload() -> None:
    """Attach a library that is ready. Never raises.

    Nor does it build, print or warn, unless the user has asked for acceleration or a profile. Those
    are done by importing the public package, with all that such an import does.
    """
    # An exception here would break torch itself; an explicit import reports the cause.
    with contextlib.suppress(Exception):
        library.install(build=False)
        if any(os.environ.get(name, "").strip() for name in _ASKING_FOR_OPERATORS):
            importlib.import_module("torch_dlpack_ext")
