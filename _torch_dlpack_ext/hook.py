"""The `torch.backends` entry point, which runs inside every `import torch`."""


def autoload() -> None:
    """Attach a library that is ready. Never builds, prints, warns or raises."""
    try:
        from . import attach

        attach.install(build=False)
    except Exception:
        # An exception here would break torch itself; an explicit import reports the cause.
        return
