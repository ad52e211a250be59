"""The calibration benchmarks run to completion. Their simulated timings are not checked."""

import pytest

import calibration
from support import fork_runner
from support.subprocesses import create_environment


@pytest.mark.parametrize(
    # test_gpu_check.py runs the costs, and the paging jobs share their code.
    "name",
    [name for name in calibration.BENCHMARKS if not name.startswith(("costs.", "paging.7b"))],
)
def test_a_benchmark_prints_its_findings(name):
    child = fork_runner.run_interpreter(["-m", "calibration", name], create_environment("native"))
    assert child.returncode == 0, child.stderr
    assert calibration.parse_output(child.stdout)
