"""The limits that Linux control groups, and so containers and job schedulers, put on this process."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _read(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes()).strip()
    except OSError:
        return ""


def _groups(controller: str) -> Iterator[Path]:
    """The folders of its groups and of those above them, whose limits bind too. A container sees only some."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 names none
            root, group = _MOUNT / controller if controllers else _MOUNT, Path(path.lstrip("/"))
            yield from (root / one for one in [group, *group.parents])


def usable_cores() -> int:
    """The cores that this process may run on, or its CPU quota rounded up."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _groups("cpu"):
        words = _read(group / "cpu.max").split() or [_read(group / f"cpu.cfs_{x}_us") for x in ("quota", "period")]
        if all(map(str.isdigit, words)):  # no quota is "max" or -1
            cores = min(cores, math.ceil(int(words[0]) / int(words[1])))
    return cores


def spare_memory() -> Iterator[int]:
    """The bytes left under each limit. Cached files do not count as used, since the kernel can drop them."""
    versions = [("max", "current", ""), ("limit_in_bytes", "usage_in_bytes", "total_")]
    for group in _groups("memory"):
        for *names, prefix in versions:
            limit, used = (_read(group / f"memory.{name}") for name in names)
            if limit.isdigit() and used.isdigit():
                words = _read(group / "memory.stat").split()
                sizes = dict(zip(words[::2], words[1::2]))
                cached = sum(int(sizes.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
                yield max(int(limit) - int(used) + cached, 0)
