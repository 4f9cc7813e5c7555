"""Lets programs on a CPU reuse their scratch memory.

XLA allocates it at every call. glibc maps so large a block afresh each time, and the page
faults can take longer than the arithmetic.
"""

import contextlib
import ctypes
import mmap
import platform
from collections.abc import Iterator

from fgsm_jax import devices

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_KEEP = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# Where glibc's own adaptive settings end up.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}
_MADV_HUGEPAGE = 14
_HUGE_BYTES = 4 << 30


@contextlib.contextmanager
def reused() -> Iterator[None]:
    """Keeps freed memory in the process, and returns it to the system at the end."""
    if not devices.on_cpu() or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for setting in _KEEP.items():
        libc.mallopt(*setting)
    _ask_for_huge_pages(libc)
    try:
        yield
    finally:
        for setting in _USUAL.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)


def _ask_for_huge_pages(libc: ctypes.CDLL) -> None:
    """Marks the top of the heap, which takes no memory until it is used.

    With small pages, a pass over the activations spends much of its time translating addresses.
    """
    libc.malloc.restype = ctypes.c_void_p
    if block := libc.malloc(ctypes.c_size_t(_HUGE_BYTES)):
        first_page = ctypes.c_void_p(block - block % mmap.PAGESIZE)
        libc.madvise(first_page, ctypes.c_size_t(_HUGE_BYTES), _MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))
