"""What this machine has to spare."""

import contextlib
from pathlib import Path

import psutil

# A container's limit, under each version of Linux's control groups.
_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def free_host_bytes() -> int:
    """Returns how much more memory this process can hope to get."""
    free = psutil.virtual_memory().available
    for name in _LIMIT_FILES:
        with contextlib.suppress(OSError, ValueError):
            free = min(free, int(Path(name).read_text()) - psutil.Process().memory_info().rss)
    return max(free, 0)
