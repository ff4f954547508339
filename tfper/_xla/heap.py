"""Has glibc keep the memory that a program needs for its intermediate results.

XLA allocates that as one block at each call. By default glibc often hands a block of tens of
megabytes back to the system, and page faults then take up to a fifth of the next call.
"""

import ctypes
import functools
import sys

_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3
_KEPT_BYTES = 2**28
_LARGEST_THRESHOLD = 2**25


@functools.cache
def keep_freed_memory() -> None:
    """From now on, the process keeps up to 256 MB free at the top of its heap."""
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TOP_PAD, _KEPT_BYTES)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_THRESHOLD)  # The line above stops it from rising.
    libc.malloc.restype = ctypes.c_void_p
    libc.free(ctypes.c_void_p(libc.malloc(_LARGEST_THRESHOLD - 2**20)))  # The heap grows.
