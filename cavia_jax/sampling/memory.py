"""The memory that is still available to this process, and out-of-memory errors."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import jax
import psutil

from cavia_jax.errors import CaviaError

CGROUP_ROOT = Path("/sys/fs/cgroup")
PROCESS_CGROUPS_FILE = Path("/proc/self/cgroup")


def get_available_memory_bytes() -> float:
    """Returns the free bytes on the first device or, for a CPU, within all limits of the host."""
    device = jax.local_devices()[0]
    if device.platform != "cpu":
        stats = device.memory_stats() or {}
        return stats.get("bytes_limit", math.inf) - stats.get("bytes_in_use", 0)
    process = psutil.Process()
    usage = process.memory_info()
    headrooms = [psutil.virtual_memory().available + psutil.swap_memory().free]
    if psutil.LINUX:
        headrooms += [limit - usage.rss for limit in _read_cgroup_limits()]
        for rlimit, used_bytes in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
            soft_limit, _ = process.rlimit(rlimit)
            if soft_limit != psutil.RLIM_INFINITY:
                headrooms.append(soft_limit - used_bytes)
    return max(min(headrooms), 0)


def _read_cgroup_limits() -> Iterator[int]:
    """Yields the memory limits, in bytes, of this process's cgroups (v1 or v2) and ancestors."""
    if not PROCESS_CGROUPS_FILE.exists():
        return
    for line in PROCESS_CGROUPS_FILE.read_text().splitlines():
        _, controller, cgroup = line.split(":", 2)
        filename = "memory.limit_in_bytes" if controller else "memory.max"
        cgroup_path = Path(cgroup.lstrip("/"))
        for directory in (cgroup_path, *cgroup_path.parents):
            with contextlib.suppress(OSError, ValueError):  # no such limit, or "max"
                yield int((CGROUP_ROOT / controller / directory / filename).read_text())


@contextlib.contextmanager
def translate_oom_errors(advice: str) -> Iterator[None]:
    """Raises Python's and XLA's out-of-memory errors as a CaviaError that ends with `advice`."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        markers = ("RESOURCE_EXHAUSTED", "Out of memory")
        if isinstance(error, MemoryError) or any(marker in str(error) for marker in markers):
            raise CaviaError(f"Out of memory. {advice}") from error
        raise
