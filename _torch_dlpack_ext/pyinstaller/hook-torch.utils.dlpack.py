"""Freezes our entry point, packages and library into every app that has torch.

Such an app need not import us, so the hook is named after a module that torch always imports.
PyInstaller runs only one hook for each module, and `torch` itself has one already.
"""

import logging

from PyInstaller import isolated
from PyInstaller.config import CONF
from PyInstaller.utils.hooks import copy_metadata

from _torch_dlpack_ext import settings


@isolated.decorate
def _copy_library(folder: str) -> tuple[str | None, str | None]:
    """The path of the copy, or else why there is no library. This builds one if need be."""
    import os
    import shutil

    from _torch_dlpack_ext import failure, library, store

    try:
        built = library.obtain().__file__
    except failure.UnavailableError as error:
        return None, str(error)
    return shutil.copyfile(built, os.path.join(folder, store.frozen_name())), None


hiddenimports = ["torch_dlpack_ext_autoload", "torch_dlpack_ext"]
datas = copy_metadata("torch-dlpack-ext")

_path, _problem = _copy_library(CONF["workpath"])
if _path is None:
    logging.getLogger(__name__).warning("%s The app will keep torch's own table.", _problem)
else:
    binaries = [(_path, str(settings.FROZEN_DIR.relative_to(settings.PACKAGE_DIR.parent)))]
