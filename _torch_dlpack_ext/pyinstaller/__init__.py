"""Our PyInstaller hook. PyInstaller finds it through the `pyinstaller40` entry point."""


def hook_dirs() -> list[str]:
    return list(__path__)
