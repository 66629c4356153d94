"""Process-wide settings. None applies until a program calls one of these functions."""

import contextlib
import ctypes
import gc
import os
import platform
import resource
import sys
import threading
from collections.abc import Iterator

# Phone cameras produce 200 million pixels, which Pillow's default limit rejects.
MAX_IMAGE_PIXELS = 2**28

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h

_is_malloc_configured = False
_malloc_trim_lock = threading.Lock()  # acquired by the outermost `disable_malloc_trim`


def configure_process(*, uses_jax: bool = True) -> None:
    """Applies the process-wide settings that the `cavia` commands run with.

    Call it at the start of a program, before JAX computes anything, to get the commands' speed
    and limits from Python. Calling it again has no further effect. It:

    - raises Pillow's pixel limit to 2²⁸, where Pillow would warn above 89 million pixels and
      refuse above 179 million;
    - raises the soft limit on open files to the hard limit, for data sets of over 1,024 shards;
    - makes glibc reuse freed memory, and JAX run CPU programs on the calling thread;
    - runs Python's full garbage collections less often, which speeds up tracing.

    Args:
        uses_jax: False leaves JAX's setting alone, and so saves the second that its import takes.
    """
    _raise_pixel_limit()
    _raise_open_file_limit()
    _configure_malloc()
    if uses_jax:
        _disable_async_dispatch()
    # Tracing allocates millions of long-lived objects, and full collections take 20% of its time.
    gc.set_threshold(*gc.get_threshold()[:2], 300)


def disable_accelerators() -> None:
    """Restricts JAX to the CPU, here and in child processes. Call it before JAX computes anything.

    Starting an accelerator takes it from a training run, and on a pod waits for the other hosts.
    """
    os.environ["JAX_PLATFORMS"] = "cpu"
    if jax := sys.modules.get("jax"):  # which read the variable when it was imported
        jax.config.update("jax_platforms", "cpu")


@contextlib.contextmanager
def disable_malloc_trim() -> Iterator[None]:
    """Retains the memory that one CPU step frees for the next, if `configure_process` was called.

    glibc otherwise unmaps large blocks at once, and the page faults take 25% of a step.
    """
    import jax

    is_enabled = _is_malloc_configured and jax.default_backend() == "cpu"
    if not is_enabled or not _malloc_trim_lock.acquire(blocking=False):
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        _configure_malloc()
        libc.malloc_trim(0)
        _malloc_trim_lock.release()


def _raise_pixel_limit() -> None:
    from PIL import Image

    if Image.MAX_IMAGE_PIXELS is not None:  # None is no limit
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_IMAGE_PIXELS)


def _raise_open_file_limit() -> None:
    with contextlib.suppress(ValueError, OSError):  # macOS rejects an unlimited soft limit
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _configure_malloc() -> None:
    """Sets glibc's dynamic thresholds to their maxima, which makes reading clips 4× faster.

    With lower thresholds, each clip's buffers return to the kernel and are faulted in again.
    """
    global _is_malloc_configured
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 2**16)
    libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**26)
    _is_malloc_configured = True


def _disable_async_dispatch() -> None:
    """Runs CPU programs on the calling thread, whose heap `disable_malloc_trim` retains."""
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)
