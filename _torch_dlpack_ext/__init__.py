"""The private half of torch_dlpack_ext: finding, building and attaching the library.

A package of its own, because importing the public one builds and attaches, which neither the hook
inside `import torch` nor `setup.py` may do. No module that this one loads imports torch at its top:
the hook runs while torch is still being imported, and `setup.py` may have no torch.
"""

from .loader import Loader

library = Loader()
