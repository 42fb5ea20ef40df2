"""The private half of torch_dlpack_ext: finding, building and attaching the library.

A package of its own, because importing the public one builds and attaches, which neither the hook
inside `import torch` nor `setup.py` may do. No module here imports torch at its top for the same
reason: the hook runs while torch is still being imported.
"""
