"""The five jobs of bench/jobs, at full size."""

import pytest

from jobs.__main__ import run_job
from support import fork_runner

# For each job: its last line of output, the size of the failed request, and text in its traceback.
_FAILURES = {
    "first-step": ("step 0", "1.02 GiB", 'state["exp_avg'),
    "flat-buffers": ("step 0", "23.26 GiB", "stage_1_and_2.py"),
    "long-batch": ("step 3", "6.56 GiB", "in _engine_run_backward"),
    "final-save": ("saving", "", "in state_dict"),
    "crowded-card": ("", "50.00 MiB", "in _get_shard"),
}


def _run_job(job, allocator, conf=""):
    return run_job(job, allocator, *(["3"] if job == "long-batch" else []), conf=conf)


@pytest.mark.parametrize("job", _FAILURES)
def test_pytorch_fails_at_the_reported_location(job):
    """The native allocator fails no later, as `./dev jobs` shows."""
    progress, size, location = _FAILURES[job]
    with fork_runner.patch_subprocess_run():
        child = _run_job(job, "expandable_segments")
    assert child.returncode != 0
    assert child.stdout.rstrip().rpartition("\n")[2] == progress
    assert f"{size}. GPU 0 has a total capacity" in child.stderr
    assert location in child.stderr


@pytest.mark.parametrize("job", _FAILURES)
@pytest.mark.slow
def test_spillway_finishes(job):
    """It starts a new interpreter, so that LD_PRELOAD activates Spillway as a user's job does."""
    child = _run_job(job, "spillway")
    assert child.returncode == 0, child.stderr
    assert child.stdout.splitlines()[-1].startswith("finished")


@pytest.mark.parametrize(
    ("job", "cause", "next_step"),
    [
        ("first-step", "the optimizer's first step makes its state", "remove spill:off"),
        ("flat-buffers", "the optimizer's step needs one flat tensor", "remove spill:off"),
        ("long-batch", "earlier iterations finished, so this batch", "remove spill:off"),
        ("final-save", "state_dict() is gathering", "remove spill:off"),
        ("crowded-card", "other processes hold", "stop them"),
    ],
)
def test_without_spill_the_error_has_the_expected_diagnosis(job, cause, next_step):
    with fork_runner.patch_subprocess_run():
        stderr = _run_job(job, "spillway", "spill:off").stderr
    assert f"Cause: {cause}" in stderr
    assert f"Next: {next_step}" in stderr
    assert stderr.count('("python") holds 593.92 MiB') == (15 if job == "crowded-card" else 0)
    assert ("GiB  optimizer state" in stderr) == (job in ("first-step", "long-batch"))
