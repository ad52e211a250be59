"""Measures Spillway's speed under PyTorch: allocator calls, training steps and spilled steps."""

import dataclasses
import gc
import itertools
import os
import statistics
from typing import Any

import torch

import allocator_comparison
import environments
import spillway
from suite import python_time
from workloads import catalog
from workloads.spill_cost import allocate_filler

GIB = 1 << 30


def time_spilled_steps() -> dict[str, Any]:
    """Return the milliseconds per step of Llama-2-7B, unconstrained and with a 10 GiB shortfall."""
    spillway.install()
    workload = dataclasses.replace(catalog.WORKLOADS["llama-7b"], lengths=(512, 512))
    findings: dict[str, Any] = {}
    for name in ("fused",) if environments.is_simulated() else ("fused", "foreach"):
        steps = catalog.time_steps(dataclasses.replace(workload, fused=name == "fused"), 1000)
        unconstrained = list(itertools.islice(steps, 6))
        # The gradients are a third of the bytes that are live between steps.
        filler = allocate_filler(free_bytes=torch.cuda.memory_allocated() // 3 - 10 * GIB)
        transient = list(itertools.islice(steps, 6))
        before = spillway.stats()
        steady = list(itertools.islice(steps, 6))
        after = spillway.stats()
        free = torch.cuda.mem_get_info()[0]
        del filler
        # State returns after 16 iterations, and after 32 when the pressure has recurred.
        restored = list(itertools.islice(steps, 38 if findings else 22))
        findings[name] = {
            "unconstrained": round(statistics.median(unconstrained[2:])),
            "transient": [round(time) for time in transient],
            "steady": [round(time) for time in steady],
            "on the host, GiB": round(after["host_bytes"] / GIB, 2),
            "free, GiB": round(free / GIB, 2),
            "overflowed while steady": after["overflowed_bytes"] - before["overflowed_bytes"],
            "pages moved while steady": after["pages_moved"] - before["pages_moved"],
            "after freeing the filler": round(statistics.median(restored[-4:])),
            "then on the host": spillway.stats()["host_bytes"],
        }
        del steps
        gc.collect()
    return findings


def time_allocator_calls() -> dict[str, dict[str, float]]:
    return python_time.measure_allocators(dict(os.environ), rounds=1)


def compare_training() -> dict[str, Any]:
    allocators, names, steps = ["spillway"], ["gpt2"], 4
    if not environments.is_simulated():
        allocators = [*environments.ALLOCATORS, *environments.GPU_ONLY_ALLOCATORS]
        names, steps = ["gpt2", "llama-1b"], 40
    return {
        workload: {
            allocator: allocator_comparison.summarize_run(
                allocator_comparison.run_workload(dict(os.environ), allocator, workload, steps)
            )
            for allocator in allocators
        }
        for workload in names
    }
