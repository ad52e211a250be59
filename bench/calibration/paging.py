"""Runs the jobs of `./dev offloading` with limited GPU memory, and compares them with native."""

import concurrent.futures
import functools
import multiprocessing
import os
import time
from typing import Any

import torch

import environments
import spillway
from offloading import worker
from offloading.jobs import JOBS, Job

_STEP_COUNT = 7
_COUNTERS = ("overflowed_bytes", "moved_to_host_bytes", "moved_to_device_bytes", "pinned_bytes")


def _compute_checksum(tensor: torch.Tensor) -> int:
    return int(tensor.detach().flatten().view(torch.int16).sum())


def _run_job(job: Job, gpu_gib: int | None) -> dict[str, Any]:
    """With no `gpu_gib`, it runs under PyTorch's allocator."""
    # Otherwise attention's backward pass differs between any two runs.
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if gpu_gib is not None:
        spillway.install()
        total_bytes = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(min((gpu_gib << 30) / total_bytes, 1.0))
    model = worker.create_model(job, "spillway")
    torch.manual_seed(0)
    for tensor in (*model.parameters(), *model.buffers()):
        torch.nn.init.normal_(tensor, mean=float(tensor.dim() == 1), std=0.02)
    run_step = worker.create_step(job, "spillway", model)

    results: list[torch.Tensor] = []
    launch_times = []

    def run_and_record() -> None:
        start = time.perf_counter()
        results.append(run_step())
        launch_times.append(round(1000 * (time.perf_counter() - start)))

    times = [round(worker.time_step(run_and_record)) for _ in range(_STEP_COUNT - 1)]
    before: Any = spillway.stats()
    times.append(round(worker.time_step(run_and_record)))
    after: Any = spillway.stats()
    return {
        "step ms": times,
        "host ms": launch_times,
        "last step, MiB": {key: (after[key] - before[key]) >> 20 for key in _COUNTERS},
        "last stall ms": (after["stall_microseconds"] - before["stall_microseconds"]) // 1000,
        "pinned MiB": after["pinned_bytes"] >> 20,
        "last result": results[-1].item(),
        "checksum": hash(tuple(map(_compute_checksum, [*results, *model.parameters()]))),
    }


def _compare_with_native(job_name: str) -> dict[str, Any]:
    job = JOBS[job_name]
    findings = {}
    for gpu_gib in (None, *job.targets):
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            result = pool.submit(_run_job, job, gpu_gib).result()
        findings["native" if gpu_gib is None else f"{gpu_gib} GiB"] = result
    # On the simulator, kernels do not compute.
    if (
        not environments.is_simulated()
        and len({each["checksum"] for each in findings.values()}) > 1
    ):
        raise AssertionError(f"the results differ: {findings}")
    return findings


def __getattr__(job_name: str) -> Any:
    """Return the benchmark of one of `JOBS`."""
    if job_name not in JOBS:
        raise AttributeError(job_name)
    return functools.partial(_compare_with_native, job_name)
