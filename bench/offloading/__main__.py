"""Compares the step times of jobs that are larger than their GPU, on the simulator's clock."""

import argparse
import concurrent.futures
import json
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import environments
from offloading.jobs import JOBS
from simulated_gpu.launch import TIMING_PROFILES
from spillway._report.terminal import format_table

_UNCONSTRAINED_GIB = 160


class _Method(NamedTuple):
    allocator: str
    modes: tuple[str, ...] = ("forward", "lora", "full")
    """The modes of the jobs to which it applies."""


# The other tools get the baseline allocator that fits the most.
_METHODS = {
    "spillway": _Method("spillway"),
    "cpu_offload": _Method("expandable_segments", ("forward", "lora")),
    # In training, it fails with tensors on two devices.
    "group_offloading": _Method("expandable_segments", ("forward",)),
    "save_on_cpu": _Method("expandable_segments", ("lora", "full")),
}


def _run_job(job_name: str, profile: str, gpu_gib: int, name: str, method: _Method) -> Any:
    """Return the worker's result, which is None if it ran out of memory."""
    # Only Spillway is checked for races: group offloading has one, which would end its run.
    env = environments.create_simulated(
        memory=gpu_gib << 30,
        timing=profile,
        host_memory=512 << 30,
        check=method.allocator == "spillway",
    ).env
    child = subprocess.run(
        [sys.executable, "-m", "offloading.worker", job_name, name],
        env=environments.select_allocator(env, method.allocator) | {"SPILLWAY_CONF": ""},
        cwd=environments.BENCH_DIRECTORY,
        capture_output=True,
        text=True,
        check=False,
    )
    if child.returncode != 0:
        raise RuntimeError(f"{job_name} failed with {name} on {gpu_gib} GiB:\n{child.stderr}")
    return json.loads(child.stdout.splitlines()[-1])


def _measure_job(job_name: str, profile: str) -> list[dict[str, Any]]:
    job = JOBS[job_name]
    reference = _run_job(job_name, profile, _UNCONSTRAINED_GIB, "native", _Method("native"))
    rows = []
    for gpu_gib, targets in job.targets.items():
        results = {
            name: _run_job(job_name, profile, gpu_gib, name, method)
            for name, method in _METHODS.items()
            if job.mode in method.modes
        }
        rows.append(
            {
                "job": job_name,
                "profile": profile,
                "gpu_gib": gpu_gib,
                "unconstrained": reference,
                "target": targets[profile],
                "relative_step_times": {
                    name: result and result["step_ms"] / reference["step_ms"]
                    for name, result in results.items()
                },
            }
        )
    print(f"ran {job_name} on {profile}", file=sys.stderr)
    return rows


def _format_row(row: dict[str, Any]) -> list[str]:
    ratios = {
        name: "OOM" if ratio is None else f"{ratio:.2f}"
        for name, ratio in row["relative_step_times"].items()
    }
    return [
        row["job"],
        row["profile"],
        f"{row['unconstrained']['peak_bytes'] / 2**30:.1f}",
        f"{row['unconstrained']['step_ms']:.0f}",
        str(row["gpu_gib"]),
        f"{row['target']:.2f}",
        *(ratios.get(name, "") for name in _METHODS),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev offloading", description=__doc__)
    parser.add_argument("job", nargs="?", choices=JOBS)
    parser.add_argument("--timing", choices=TIMING_PROFILES, help="default: each profile")
    parser.add_argument(
        "--workers",
        type=int,
        choices=range(1, 11),
        default=1,
        metavar="N",
        help="parallel runs; each may need 15 GiB of host memory",
    )
    parser.add_argument("-o", "--output", type=Path, help="also write the results as JSON")
    options = parser.parse_args()
    cases = [
        (job_name, profile)
        for profile in ([options.timing] if options.timing else TIMING_PROFILES)
        for job_name in ([options.job] if options.job else JOBS)
    ]
    with concurrent.futures.ThreadPoolExecutor(options.workers) as pool:
        rows = [row for group in pool.map(lambda case: _measure_job(*case), cases) for row in group]
    print("Warm step time, relative to the same job on a GPU with enough memory (simulated):\n")
    header = ["job", "profile", "needs GiB", "step ms", "GPU GiB", "target", *_METHODS]
    print(*format_table([header, *map(_format_row, rows)]), sep="\n")
    if options.output:
        options.output.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
