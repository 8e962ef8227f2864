"""Fits among other threads, in forked workers and under a container's limits."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

import jaxlik as jl
from jaxlik.engine.runtime import container, memory

OVERLAP = """
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import numpy as np, threadpoolctl, jaxlik as jl
from jaxlik.engine.runtime.threads import one_blas_thread

fit = lambda: jl.fit(jl.families.normal("y"), {"y": np.arange(9.0)})
count = lambda: {one["num_threads"] for one in threadpoolctl.threadpool_info() if one["user_api"] == "blas"}
fit()
with ThreadPoolExecutor(1) as passing:  # a thread that stays alive would keep the sole right to set the limit
    passing.submit(threadpoolctl.threadpool_limits, 2, "blas").result()
before, threads = count(), [ThreadPoolExecutor(1) for _ in range(3)]
for order in permutations(threads):
    for thread in threads:
        thread.submit(one_blas_thread.__enter__).result()
        thread.submit(fit).result()
    assert not before or 1 in count()
    for thread in order:
        thread.submit(one_blas_thread.__exit__).result()
    assert count() == before
"""

FORK = """
import multiprocessing, numpy as np, jaxlik as jl

def work():
    return jl.fit(jl.families.normal("y"), {"y": np.arange(9.0)}).status

def forked(function):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        try:
            return pool.apply_async(function).get(60)
        except RuntimeError as error:
            return error

print(forked(work), work(), forked(work), work(), sep="\\n")
"""


def run(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True, timeout=200)


def test_fits_on_threads_leave_blas_as_they_found_it_in_any_order():
    run(OVERLAP)


@pytest.mark.skipif(sys.platform != "linux", reason="forking is safe only on Linux")
def test_a_fork_works_before_jax_starts_and_names_spawn_after():
    early, parent, late, afterwards = run(FORK).splitlines()
    assert early == parent == afterwards == "converged" and '"spawn"' in late


@pytest.fixture
def groups(tmp_path, monkeypatch):
    """Mock control groups on a host with 64 cores and 64 GB free."""
    monkeypatch.setattr(container, "_MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(container, "_MOUNT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GB))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n", encoding="utf-8")

    return write


GB = 10**9
V2 = {
    "self": "0::/",
    "cpu.max": "250000 100000",
    "memory.max": 8 * GB,
    "memory.current": 7 * GB,
    "memory.stat": f"anon {3 * GB}\nfile {4 * GB}\nshmem {GB}\nactive_file {GB}\ninactive_file {2 * GB}",
}
V1 = {
    "self": "4:memory:/docker/unseen\n3:cpu,cpuacct:/docker/unseen\n1:name=systemd:/\n0::/",
    "cpu/cpu.cfs_quota_us": 50000,
    "cpu/cpu.cfs_period_us": 100000,
    "memory/memory.limit_in_bytes": 8 * GB,
    "memory/memory.usage_in_bytes": 7 * GB,
    "memory/memory.stat": f"inactive_file 0\ntotal_active_file {GB}\ntotal_inactive_file {GB}",
}
LIMITS = {
    "none": ({}, 64, 64),
    "v2": (V2, 3, 4),
    "v2 unlimited": (V2 | {"cpu.max": "max 100000", "memory.max": "max"}, 64, 64),
    "v2 parent": (V2 | {"self": "0::/a/b", "a/b/cpu.max": "max 100000", "a/b/memory.max": "max"}, 3, 4),
    "v2 child": (V2 | {"self": "0::/a", "a/cpu.max": "2 1", "a/memory.max": GB, "a/memory.current": 2 * GB}, 2, 0),
    "v1": (V1, 1, 3),
    "v1 unlimited": (V1 | {"cpu/cpu.cfs_quota_us": -1, "memory/memory.limit_in_bytes": 2**63 - 4096}, 64, 64),
}


@pytest.mark.parametrize(("files", "cores", "gigabytes"), LIMITS.values(), ids=LIMITS)
def test_the_tightest_limit_holds(groups, files, cores, gigabytes):
    groups(files)
    assert (container.usable_cores(), memory.free_memory()) == (cores, gigabytes * GB)


def test_work_that_fits_the_host_but_not_the_container_is_refused(groups):
    groups(V2)
    memory.require_memory(3 * GB, "This")
    with pytest.raises(jl.InputError, match=r"5\.0 GB of memory, and 4\.0 GB are free"):
        memory.require_memory(5 * GB, "This")
