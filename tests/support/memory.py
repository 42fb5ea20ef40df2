"""Whether memory is still allocated. A storage's life does not tell, since its memory can move."""

import ctypes

import torch

from . import SANITIZED

# Above any threshold of glibc's, so that freed memory is unmapped and a read of it crashes.
COUNT = 10 << 20


def is_mapped(address):
    if SANITIZED and ctypes.CDLL(None).__asan_address_is_poisoned(ctypes.c_void_p(address)):
        return False  # the sanitiser keeps freed memory mapped
    with open("/proc/self/maps") as maps:
        spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps]
    return any(start <= address < end for start, end in spans)


def watchable(values):
    """A copy whose free is_mapped() can see. It is no view, so only it holds its storage."""
    return torch.empty(COUNT, dtype=values.dtype).resize_as_(values).copy_(values)
