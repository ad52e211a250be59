"""Runs examples/finetune.py on a large GPU, and under each allocator on one that is too small."""

import concurrent.futures
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.numpy

import environments

_SCRIPT = Path(__file__).resolve().parents[1] / "examples" / "finetune.py"
_CHECKPOINT_MESSAGE = "saved a checkpoint"
# It calls the driver directly, because importing PyTorch takes seconds.
_PRINT_TOTAL_MEMORY = """
import ctypes
driver, size = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t()
if status := driver.cuInit(0) or driver.cuDeviceTotalMem_v2(ctypes.byref(size), 0):
    raise SystemExit(f"cannot query GPU 0: CUDA error {status}")
print(size.value)
"""


class ComparisonError(Exception):
    """A run did not have the expected outcome."""


@dataclass(frozen=True)
class Job:
    model: str = "distilbert/distilgpt2"
    memory_limit_mib: int = 1152
    """The small GPU. distilgpt2's weights, gradients and AdamW state alone take 1,250 MiB."""
    step_count: int = 6
    checkpoint_step: int = 3


@dataclass(frozen=True)
class _Run:
    name: str
    exit_status: int
    output: str

    def require(self, condition: object, expected: str) -> None:
        if not condition:
            raise ComparisonError(
                f"{self.output[-1500:]}\n"
                f"{self.name}: expected {expected}; the exit status is {self.exit_status}"
            )

    def get_evaluation_losses(self) -> list[float]:
        return [float(loss) for loss in re.findall(r"evaluation loss (\S+)", self.output)]

    def get_host_size(self) -> str:
        """Return the last size that Spillway logged for its blocks on the host."""
        sizes: list[str] = re.findall(r"\[spillway\] GPU 0 pages ([\d.]+ .iB)", self.output)
        self.require(sizes, "tensors on the host")
        return sizes[-1]


def _print_progress(name: str, message: str) -> None:
    print(f"  {name:20} {message}\n", end="", flush=True)  # one write, as threads share stdout


def _build_base_env(environment: environments.Environment) -> dict[str, str]:
    """Return an environment with one GPU that computes, and with Spillway's default settings."""
    env = (
        environments.create_simulated(compute=True).env
        if environment.label == "simulated"
        else environment.env
    )
    env = {key: value for key, value in env.items() if not key.startswith("SPILLWAY_")}
    # The Trainer would use every visible GPU.
    return env | {"CUDA_VISIBLE_DEVICES": env.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}


class _Runner:
    """Each run has a subdirectory of `directory`, with the run's name, as its output directory."""

    def __init__(self, environment: environments.Environment, job: Job, directory: Path) -> None:
        self._job = job
        self._directory = directory
        self._env = _build_base_env(environment)
        query = [sys.executable, "-c", _PRINT_TOTAL_MEMORY]
        self.total_mib = int(subprocess.check_output(query, env=self._env)) / 2**20
        if self.total_mib <= job.memory_limit_mib:
            raise ComparisonError(
                f"the GPU has {self.total_mib:.0f} MiB, and needs more than {job.memory_limit_mib}"
            )

    def _run_script(self, name: str, *, stop_at_checkpoint: bool = False) -> _Run:
        """`name` is "reference", or the allocator to run under the memory limit."""
        job = self._job
        command = [sys.executable, str(_SCRIPT), str(self._directory / name), "--model", job.model]
        command += [f"--steps={job.step_count}", f"--save-steps={job.checkpoint_step}"]
        if name == "spillway":
            command = [sys.executable, "-m", "spillway", "run", *command]
        env = environments.select_allocator(
            self._env, name if name == "expandable_segments" else "native"
        )
        if name != "reference":
            limit = f"per_process_memory_fraction:{job.memory_limit_mib / self.total_mib:.9f}"
            settings = [env.get("PYTORCH_CUDA_ALLOC_CONF"), limit]
            env["PYTORCH_CUDA_ALLOC_CONF"] = ",".join(filter(None, settings))

        lines = []
        with subprocess.Popen(
            command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as child:
            for line in child.stdout or ():
                if stop_at_checkpoint and _CHECKPOINT_MESSAGE in line:
                    child.terminate()
                lines.append(line)
                if line.startswith(("step ", "[spillway] GPU")):
                    _print_progress(name, line.rstrip())
        run = _Run(name, child.returncode, "".join(lines))
        is_active = "[spillway] active" in run.output
        run.require(is_active == (name == "spillway"), f"to run under the {name} allocator")
        return run

    def train_reference(self) -> _Run:
        run = self._run_script("reference")
        run.require(run.exit_status == 0, "to finish")
        for checkpoint in (self._directory / "reference").glob("checkpoint-*"):
            shutil.rmtree(checkpoint)
        return run

    def run_out_of_memory(self, allocator: str) -> str:
        """Return the first sentences of the error."""
        run = self._run_script(allocator)
        errors: list[str] = re.findall(
            r"CUDA out of memory\. Tried to allocate \S+ \w+", run.output
        )
        run.require(run.exit_status != 0 and errors, "CUDA out of memory")
        _print_progress(allocator, errors[-1])
        return errors[-1]

    def train_stop_and_resume(self) -> tuple[_Run, _Run]:
        stopped = self._run_script("spillway", stop_at_checkpoint=True)
        stopped.require(stopped.exit_status == -signal.SIGTERM, "SIGTERM after a checkpoint")
        _print_progress("spillway", "stopped with SIGTERM; starting a new process")
        resumed = self._run_script("spillway")
        step = self._job.checkpoint_step
        resumed.require(f"step {step}: resuming" in resumed.output, f"to resume from step {step}")
        resumed.require(resumed.exit_status == 0, "to finish")
        return stopped, resumed


def compare_weights(expected_directory: Path, actual_directory: Path) -> int:
    """Return the tensor count, or raise unless the two saved models have the same bits."""
    expected, actual = (
        {
            name: (array.dtype, array.shape, array.tobytes())
            for name, array in safetensors.numpy.load_file(directory / "model.safetensors").items()
        }
        for directory in (expected_directory, actual_directory)
    )
    if different := [name for name in expected | actual if expected.get(name) != actual.get(name)]:
        raise ComparisonError(
            f"{len(different)} of {len(expected)} saved tensors differ, such as {different[0]}"
        )
    return len(expected)


def compare_allocators(
    environment: environments.Environment, job: Job, directory: Path, *, concurrent_runs: int = 1
) -> dict[str, Any]:
    """Return the results, or raise ComparisonError. The runs write under `directory`."""
    runner = _Runner(environment, job, directory)
    limit = f"a limit of {job.memory_limit_mib:,} MiB"
    pool = concurrent.futures.ThreadPoolExecutor(concurrent_runs)

    def print_heading(heading: str) -> None:
        if concurrent_runs == 1:
            pool.submit(print, f"\n{heading}", flush=True)

    try:
        print_heading(f"1. PyTorch's allocator, with all {runner.total_mib:,.0f} MiB")
        reference = pool.submit(runner.train_reference)
        print_heading(f"2. PyTorch's allocators, with {limit}")
        errors = {
            allocator: pool.submit(runner.run_out_of_memory, allocator)
            for allocator in ("native", "expandable_segments")
        }
        print_heading(f"3. spillway run, with {limit}")
        spillway_runs = pool.submit(runner.train_stop_and_resume)
        expected_losses = reference.result().get_evaluation_losses()
        messages = {allocator: error.result() for allocator, error in errors.items()}
        stopped, resumed = spillway_runs.result()
    finally:
        pool.shutdown(cancel_futures=True)
    tensor_count = compare_weights(directory / "reference", directory / "spillway")
    losses = stopped.get_evaluation_losses() + resumed.get_evaluation_losses()
    resumed.require(losses == expected_losses, f"the reference's losses, {expected_losses}")
    resumed.require(losses[-1] < losses[0], "the evaluation loss to fall")
    return {
        "errors": messages,
        "evaluation_losses": losses,
        "host_sizes": [stopped.get_host_size(), resumed.get_host_size()],
        "identical_tensors": tensor_count,
    }


def main() -> None:
    environment, job = environments.detect(), Job()
    print(f"Fine-tuning {job.model} with examples/finetune.py on {environment.name}.", flush=True)
    try:
        with tempfile.TemporaryDirectory(prefix="spillway-demo-") as directory:
            results = compare_allocators(environment, job, Path(directory))
    except ComparisonError as error:
        sys.exit(f"demo: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    losses, (before_stop, after_resume) = results["evaluation_losses"], results["host_sizes"]
    print(
        f"\nWith {job.memory_limit_mib:,} MiB ({environment.label}):\n"
        "  native, expandable_segments: out of memory\n"
        f"  Spillway: evaluation loss {' -> '.join(f'{loss:.3f}' for loss in losses)}\n"
        f"  on the host: {before_stop} before the stop, {after_resume} after the resume\n"
        f"  all {results['identical_tensors']} saved tensors equal the reference's, bit for bit"
    )


if __name__ == "__main__":
    main()
