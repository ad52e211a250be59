"""Spilling does not affect a job that finishes under PyTorch's allocator."""

import gc
import pickle
import signal
import threading
import time
from unittest import mock

import pytest
import torch

import spillway
from support.hazards.common import (
    create_parameters,
    get_parameters,
    limit_memory,
    run_step,
    set_gradients,
)
from support.subprocesses import GIB, MIB, allocate_bytes


def _get_control():
    from simulated_gpu import control

    return control


@pytest.mark.simulated(memory=GIB)
def test_a_training_job_may_use_the_whole_gpu():
    optimizer = torch.optim.AdamW(create_parameters(8), fused=True)
    run_step(optimizer, 0)
    torch.cuda.empty_cache()
    free_mib = torch.cuda.mem_get_info()[0] // MIB
    for step in range(4):
        run_step(optimizer, step, free_mib)
    assert spillway.stats()["peak_host_bytes"] == _get_control().count_calls("cuMemHost") == 0


@pytest.mark.simulated(memory=8 * GIB)
@pytest.mark.parametrize("has_optimizer", [False, True])
def test_a_caught_error_scans_no_objects_and_slices_no_step(has_optimizer):
    parameters = create_parameters(16)
    optimizer = torch.optim.AdamW(parameters) if has_optimizer else None
    with mock.patch.object(gc, "get_objects") as scan, pytest.raises(torch.OutOfMemoryError):
        allocate_bytes(1 << 42)
    assert scan.call_count == 0
    optimizer = optimizer or torch.optim.AdamW(parameters)
    with mock.patch("torch._foreach_sqrt", wraps=torch._foreach_sqrt) as sqrt_mock:
        for step in range(3):
            run_step(optimizer, step)
    assert sqrt_mock.call_count == 3


@pytest.mark.simulated(memory=512 * MIB)
def test_slicing_stops_when_spilling_stops():
    optimizer = torch.optim.AdamW(create_parameters(8))
    for step in range(20):
        run_step(optimizer, step, 500 if step == 1 else 0)
    assert spillway.stats()["overflowed_bytes"] > 0
    with mock.patch("torch._foreach_sqrt", wraps=torch._foreach_sqrt) as sqrt_mock:
        run_step(optimizer, 0)
    assert sqrt_mock.call_count == 1


@pytest.mark.simulated(memory=512 * MIB)
def test_a_pickled_optimizer_does_not_reference_spillway():
    optimizer = torch.optim.AdamW(create_parameters(1))
    run_step(optimizer, 0)
    assert b"spillway" not in pickle.dumps(vars(optimizer))


@pytest.mark.simulated(memory=512 * MIB)
def test_a_step_is_sliced_after_its_closure_has_stepped_another_optimizer():
    limit_memory(72)
    outer, inner = torch.optim.AdamW(create_parameters(8)), torch.optim.SGD(create_parameters(1))
    set_gradients(get_parameters(outer), 0)
    outer.step(lambda: run_step(inner, 0))
    assert spillway.stats()["overflowed_bytes"] == 0


@pytest.mark.simulated(memory=4 * GIB, conf="wait:2s")
@pytest.mark.parametrize("is_spilling", [False, True])
def test_free_memory_is_used_before_a_busy_stream_is_waited_for(is_spilling):
    torch.optim.SGD(create_parameters(1))
    if is_spilling:
        allocate_bytes(4 * GIB + 1)
    with torch.cuda.stream(torch.cuda.Stream()):
        temporary = allocate_bytes(1000 * MIB)
    filler = allocate_bytes(torch.cuda.mem_get_info()[0] - 510 * MIB)
    _get_control().stall((busy_stream := torch.cuda.Stream()).cuda_stream)
    del temporary
    assert not spillway.is_on_host(allocate_bytes(500 * MIB))
    _get_control().resume(busy_stream.cuda_stream)
    del filler


@pytest.mark.simulated(memory=GIB, conf="wait:1s")
def test_empty_cache_waits_for_no_stream_when_there_is_nothing_to_release(capfd):
    with torch.cuda.stream(busy_stream := torch.cuda.Stream()):
        blocks = [allocate_bytes(MIB)]
    _get_control().stall(busy_stream.cuda_stream)
    blocks += [allocate_bytes(MIB // 2), allocate_bytes(MIB // 4)]
    blocks.pop()
    torch.cuda.empty_cache()
    assert "stayed busy" not in capfd.readouterr().err
    allocate_bytes(8 * MIB)
    torch.cuda.empty_cache()
    assert "stayed busy" in capfd.readouterr().err
    _get_control().resume(busy_stream.cuda_stream)


def _train_convolution(step_count):
    """The first plan needs a workspace of about 64 MiB. The job needs about 100 without it."""
    convolution = torch.nn.Conv2d(64, 64, 3, padding=1, bias=False, device="cuda")
    optimizer = torch.optim.AdamW(convolution.parameters())
    images = torch.empty(32, 64, 64, 64, device="cuda")
    workspaces = []
    for _ in range(step_count):
        output = convolution(images)
        workspaces.append(_get_control().get_last_workspace().size)
        output.backward(output.detach())
        workspaces.append(_get_control().get_last_workspace().size)
        del output
        optimizer.step()
    return set(workspaces), convolution.weight.nbytes


@pytest.mark.simulated(memory=112 * MIB)
@pytest.mark.smoke
@pytest.mark.parametrize("benchmark", [False, True])
def test_cudnn_takes_the_plan_whose_workspace_fits(benchmark):
    torch.backends.cudnn.benchmark = benchmark
    workspace_sizes, filter_bytes = _train_convolution(3)
    assert workspace_sizes == {filter_bytes}
    assert spillway.stats()["peak_host_bytes"] == 0


@pytest.mark.simulated(memory=112 * MIB)
def test_a_job_that_has_overflowed_gets_the_plan_of_a_larger_gpu():
    torch.optim.SGD(create_parameters(1))
    allocate_bytes(112 * MIB + 1)
    workspace_sizes, filter_bytes = _train_convolution(1)
    assert workspace_sizes == {64 * MIB + filter_bytes}


@pytest.mark.simulated(memory=512 * MIB, env={"TORCH_CUBLAS_WORKSPACE_CACHE": "1"})
@pytest.mark.parametrize("has_graph", [pytest.param(False, marks=pytest.mark.smoke), True])
def test_a_cublas_workspace_does_not_stay_on_the_host(has_graph):
    graph = torch.cuda.CUDAGraph()
    if has_graph:
        with torch.cuda.graph(graph):
            allocate_bytes(1).zero_()
    threading.Thread(target=lambda: time.sleep(600), daemon=True).start()  # like a logging thread
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(20)))
    optimizer = torch.optim.AdamW(model.cuda().parameters())
    for step in range(22):
        model(torch.empty(256 if step else 8192, 1024, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert spillway.stats()["overflowed_bytes"] > 0
    assert spillway.stats()["host_bytes"] == 0


def _raise_timeout(*_):
    raise TimeoutError


@pytest.mark.simulated(memory=GIB)
@pytest.mark.parametrize("has_callback", [False, True])
def test_a_signal_handlers_exception_always_reaches_the_program(has_callback, capfd):
    optimizer = torch.optim.SGD(create_parameters(1), momentum=0.9)
    filler = allocate_bytes(torch.cuda.mem_get_info()[0] - 20 * MIB)
    if has_callback:
        spillway.add_pressure_callback(lambda *_: sum(range(2000)))
    signal.signal(signal.SIGALRM, _raise_timeout)

    def allocate_until_timeout(seconds):
        signal.setitimer(signal.ITIMER_REAL, seconds)
        while signal.getitimer(signal.ITIMER_REAL)[0] > 0:
            allocate_bytes(64 * MIB)
        for _ in range(100):
            time.sleep(0.01)

    for trial in range(200):
        with pytest.raises(TimeoutError):
            allocate_until_timeout(0.001 + trial * 1e-6)
    assert signal.getsignal(signal.SIGALRM) is _raise_timeout
    assert "TimeoutError" not in capfd.readouterr().err
    del filler, optimizer
