"""The `torch.backends` entry point. Torch fails to import if it cannot load and call this.

So this file needs nothing else of ours, and even an editable install copies it next to the
metadata that names it. The work happens at import, and the function that torch calls is `__dir__`,
which the module still has after a crash has left the file empty. The name sorts after the
metadata's folder, so pip removes that first.
"""

import contextlib

with contextlib.suppress(Exception):
    from _torch_dlpack_ext.hook import autoload

    autoload()
