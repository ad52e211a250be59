"""Measures the simulated time that spilling adds to a training step.

Run it under `./dev simulate --check`, which counts the PCIe traffic of kernels.
"""

import gc
import json
import sys
from collections.abc import Iterator
from typing import Any

import torch

import spillway

STEP_OPTIONS: dict[str, dict[str, Any]] = {
    "fused": {"fused": True},
    "foreach": {"foreach": True},
    "single-tensor": {"foreach": False},
}
PCIE_BYTES_PER_MS = 42.4e6
Steps = Iterator[tuple[torch.optim.Optimizer, float]]


def generate_steps(layer_count: int, **step_options: Any) -> Steps:
    """Train `layer_count` layers of 64 MiB and two of 256 MiB. Yields each step's simulated ms."""
    widths = [4096] * (layer_count + 1) + [16384, 4096]
    with torch.device("cuda"):
        model = torch.nn.Sequential(*map(torch.nn.Linear, widths, widths[1:]))
    optimizer = torch.optim.AdamW(model.parameters(), **step_options)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    while True:
        start.record()
        model(torch.empty(4096, 4096, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        end.record()
        end.synchronize()
        yield optimizer, start.elapsed_time(end)


def run_steps(step_count: int, steps: Steps) -> tuple[torch.optim.Optimizer, float]:
    """Run `step_count` of `steps`, and return the last one's result."""
    return [next(steps) for _ in range(step_count)][-1]


def allocate_filler(free_bytes: int) -> torch.Tensor:
    """Allocate all of the GPU's free memory except `free_bytes`, as a tensor that is not paged."""
    gc.collect()
    torch.cuda.empty_cache()
    filler = torch.empty(torch.cuda.mem_get_info()[0] - free_bytes, dtype=torch.int8, device="cuda")
    spillway.mark_immovable(filler)
    return filler


def limit_memory(
    layer_count: int, shortfall: int, step_options: dict[str, Any]
) -> tuple[float, torch.Tensor]:
    """Return an unconstrained step's milliseconds, and a filler tensor.

    While the filler is allocated, free memory is `shortfall` bytes less than the job's peak.
    """
    run_steps(2, generate_steps(layer_count, fused=True))
    peak_bytes = torch.cuda.max_memory_allocated()
    unconstrained_ms = run_steps(3, generate_steps(layer_count, **step_options))[1]
    return unconstrained_ms, allocate_filler(peak_bytes - shortfall)


def main() -> None:
    layer_count, shortfall, step_options = 160, 10 << 30, STEP_OPTIONS[sys.argv[1]]
    unconstrained_ms, _filler = limit_memory(layer_count, shortfall, step_options)
    added_ms = run_steps(6, generate_steps(layer_count, **step_options))[1] - unconstrained_ms
    host_bytes = spillway.stats()["peak_host_bytes"]
    print(
        json.dumps(
            {
                "host_bytes": host_bytes,
                "times_the_shortfalls": added_ms / (shortfall / PCIE_BYTES_PER_MS),
            }
        )
    )


if __name__ == "__main__":
    main()
