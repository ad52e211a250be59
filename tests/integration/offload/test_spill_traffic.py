"""The bytes that paging moves, and its cost on the simulator's clock."""

import re

import pytest
import torch

import spillway
from support.fork_runner import run_forked
from support.spill_helpers import each_step_implementation
from support.subprocesses import GIB, MIB, create_environment
from workloads import spill_cost

_HEADROOM = 512 * MIB
_SHORTFALL = 3 * GIB
# The transfer window, one operator's tensors, and the memory that is stranded between tensors.
_MARGIN = 2 * GIB


@pytest.mark.simulated(check=True, conf="headroom:512MiB", memory=16 * GIB, host_memory=64 * GIB)
@each_step_implementation
def test_about_the_shortfall_is_copied_once_in_each_direction(step_options):
    from simulated_gpu import control

    _, filler = spill_cost.limit_memory(24, _SHORTFALL, step_options)
    assert spillway.stats()["peak_host_bytes"] == control.count_calls("cuMemHost") == 0
    steps = spill_cost.generate_steps(24, **step_options)
    spill_cost.run_steps(6, steps)
    before, totals_before = spillway.stats(), control.get_totals()
    spill_cost.run_steps(2, steps)
    after, totals_after = spillway.stats(), control.get_totals()

    assert after["overflowed_bytes"] == before["overflowed_bytes"]
    assert after["pinned_bytes"] == before["pinned_bytes"]
    for direction in ("to_host", "to_device"):
        moved = after[f"moved_{direction}_bytes"] - before[f"moved_{direction}_bytes"]
        assert _SHORTFALL <= moved / 2 <= _SHORTFALL + _HEADROOM + _MARGIN
        traffic = [getattr(each, f"bytes_{direction}") for each in (totals_before, totals_after)]
        assert traffic[1] - traffic[0] == moved, "a kernel used host memory"
    assert torch.cuda.mem_get_info()[0] >= _HEADROOM - 16 * MIB
    del filler


_INFERENCE = """
import sys, torch, spillway
row_count, iteration_count, reads_addresses = map(int, sys.argv[1:])
with torch.device("cuda"):
    model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192, bias=False) for _ in range(24)))
if reads_addresses:
    [parameter.data_ptr() for parameter in model.parameters()]
events = [torch.cuda.Event(enable_timing=True) for _ in range(iteration_count)]
with torch.no_grad():
    for event in events:
        model(torch.empty(row_count, 8192, device="cuda"))
        event.record()
        event.synchronize()
print(events[-2].elapsed_time(events[-1]), spillway.stats()["stall_microseconds"])
"""


def _run_inference(memory, row_count, iteration_count, *, conf="", reads_addresses=0, status=0):
    """The weights take 6 GiB."""
    env = create_environment(conf=conf, memory=memory, host_memory=64 * GIB, timing="rtx4090")
    arguments = map(str, (row_count, iteration_count, reads_addresses))
    return run_forked(_INFERENCE, env, *arguments, status=status)


def test_transfers_overlap_with_enough_computation():
    times = [float(_run_inference(gib * GIB, 16384, 6).stdout.split()[0]) for gib in (16, 4)]
    assert times[1] < 1.05 * times[0]


def test_the_log_gives_the_slowdown_that_the_job_sees():
    unconstrained, paged = (_run_inference(gib * GIB, 2048, 40) for gib in (16, 2))
    milliseconds, stall_microseconds = map(float, paged.stdout.split())
    slowdown = milliseconds / float(unconstrained.stdout.split()[0])
    logged = re.findall(r"pages [\d.]+ GiB \(weights .* take ([\d.]+) times", paged.stderr)
    assert 3 < slowdown == pytest.approx(float(logged[-1]), rel=0.15)
    assert stall_microseconds > 1000 * 39 * milliseconds * (1 - 1.1 / slowdown)


@pytest.mark.parametrize(
    ("conf", "status"), [("", 1), ("max_slowdown:100", 0), ("spill:all,max_slowdown:2", 0)]
)
def test_a_lasting_slowdown_is_an_explained_error(conf, status):
    child = _run_inference(2 * GIB, 1, 200, conf=conf, status=status)
    is_explained = "max_slowdown is 10" in child.stderr and "quantize" in child.stderr
    assert is_explained == bool(status)


def test_the_error_names_tensors_that_cannot_move():
    error = _run_inference(2 * GIB, 2048, 200, reads_addresses=1, status=1).stderr
    assert "6.00 GiB cannot move, because its address was read" in error


def test_an_evaluation_loop_that_only_overflows_ends_with_an_error():
    script = """
        import torch
        model = torch.nn.Linear(1024, 1024, device="cuda")
        model(torch.zeros(1, 1024, device="cuda")).sum().backward()
        (optimizer := torch.optim.AdamW(model.parameters())).step()
        model.requires_grad_(False)
        for _ in range(200):
            model(model(torch.zeros(1 << 20, 1024, device="cuda")))
    """
    env = create_environment(timing="h100", memory=4 * GIB, host_memory=64 * GIB)
    assert "max_slowdown is 10" in run_forked(script, env, status=1).stderr


@pytest.mark.parametrize(
    "statement",
    [
        "model.to('cuda')",
        "torch.load(file, map_location='cuda')",
        "safetensors.torch.load_file(path, device='cuda')",
    ],
)
def test_a_model_that_is_larger_than_the_gpu_loads(statement, tmp_path):
    script = f"""
        import io, sys, safetensors.torch, spillway, torch
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(12)))
        torch.save(model.state_dict(), file := io.BytesIO())
        file.seek(0)
        safetensors.torch.save_file(model.state_dict(), path := sys.argv[1])
        loaded = {statement}
        assert spillway.stats()["host_bytes"] > 16 << 20
    """
    run_forked(script, create_environment(memory=32 * MIB), str(tmp_path / "weights"))


@pytest.mark.simulated(check=True, memory=96 * MIB)
@pytest.mark.slow
def test_bitsandbytes_weights_and_state_are_paged_with_no_overflow():
    """Its kernels compute nothing on the simulator, so only its use of addresses is checked."""
    import bitsandbytes

    frozen = [bitsandbytes.nn.Linear4bit(2048, 2048, bias=False) for _ in range(32)]
    trained = [torch.nn.Linear(2048, 2048, bias=False, dtype=torch.half) for _ in range(6)]
    model = torch.nn.Sequential(*trained, *frozen).cuda()
    optimizer = bitsandbytes.optim.AdamW8bit(model[:6].parameters())
    for _ in range(4):
        before = spillway.stats()
        model(torch.empty(8, 2048, dtype=torch.half, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert spillway.stats()["overflowed_bytes"] == before["overflowed_bytes"]
    assert spillway.stats()["stuck_host_bytes"] < 4 * MIB
    assert any(spillway.is_on_host(layer.weight) for layer in frozen)
    assert any(spillway.is_on_host(state["state1"]) for state in optimizer.state.values())
