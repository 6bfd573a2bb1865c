"""How many CPUs this process may use."""

import math
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_UNBOUND = ("", "false", "none", "disabled")


def default_thread_count() -> int:
    """OMP_NUM_THREADS if it is set, else the cores that the affinity mask and the quota allow."""
    # OpenMP allows a list, one count for each level of nesting.
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return int(requested)
    return min([_cores(), *cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])


def most_threads_at_once() -> int:
    """Hyperthreads count. A quota does not, since it lets any number run until it is used up."""
    if _may_be_pinned() or not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    return len(os.sched_getaffinity(0))


def _cores() -> int:
    """Physical ones, as torch counts, because its threads are borrowed only at the same count."""
    torch: Any = sys.modules.get("torch")
    if _may_be_pinned() and hasattr(torch, "get_num_threads"):
        return int(torch.get_num_threads())
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    return physical_cores(os.sched_getaffinity(0), Path("/sys/devices/system/cpu"))


def _may_be_pinned() -> bool:
    """Whether OpenMP is told to bind this thread to one place, so that the mask no longer tells."""
    return any(os.environ.get(name, "").lower() not in _UNBOUND for name in _BINDING_VARIABLES)


def physical_cores(cpus: Iterable[int], root: Path) -> int:
    """The hyperthreads of one core have the same list of siblings."""
    return len({_read(root / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})


def cgroup_quotas(membership: Path, root: Path) -> Iterator[int]:
    """The CPU quota of the process's cgroup and of each one above it, in whole CPUs."""
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in (root / controllers / level for level in (group, *group.parents)):
            version_1 = [_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
            quota, period = _read(folder / "cpu.max").split() or version_1
            if quota.isdecimal() and period.isdecimal():
                yield max(1, math.ceil(int(quota) / int(period)))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
