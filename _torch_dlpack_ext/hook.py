"""What runs inside every `import torch`. An editable install of 0.1.0 calls it directly."""

import contextlib

from . import library


def autoload() -> None:
    """Attach a library that is ready. Never builds, prints, warns or raises."""
    # An exception here would break torch itself; an explicit import reports the cause.
    with contextlib.suppress(Exception):
        library.install(build=False)
