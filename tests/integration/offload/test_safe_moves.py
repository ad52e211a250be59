"""A block moves only when nothing can hold its address, or use it during the move."""

import ctypes
import threading
import time

import pytest
import torch

import spillway
from support.hazards import holders
from support.hazards.common import (
    allocate_activation,
    get_parameters,
    get_state,
    limit_memory,
    run_step,
)
from support.subprocesses import MIB, create_environment, run_python

without_compute = pytest.mark.simulated(memory=512 * MIB)


def _count_evicted(optimizer):
    """Return how much of the state is on the host, after two requests that need all its memory."""
    for parameter in get_parameters(optimizer):
        for tensor in (parameter, parameter.grad):
            spillway.mark_immovable(tensor)
    for _ in range(2):  # the first starts paging
        allocate_activation(74)
        spillway.rebalance()
    return sum(map(spillway.is_on_host, get_state(optimizer)))


@without_compute
def test_state_moves_once_the_graph_is_destroyed():
    optimizer = holders.create_trained_optimizer()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        torch.ones(1, device="cuda")
    assert _count_evicted(optimizer) == 0
    del graph
    assert _count_evicted(optimizer) == 16


@without_compute
def test_accelerates_search_for_shared_tensors_pins_nothing():
    from accelerate.utils import id_tensor_storage, set_module_tensor_to_device

    optimizer = holders.create_trained_optimizer()
    assert len(set(map(id_tensor_storage, get_state(optimizer)))) == 16
    for tensor in get_state(optimizer):  # as its hooks do
        module = torch.nn.Module()
        module.register_buffer("state", tensor)
        set_module_tensor_to_device(module, "state", 0, tied_params_map={}, clear_cache=False)
    assert _count_evicted(optimizer) == 16


@without_compute
def test_a_paged_tensor_keeps_the_stack_trace_of_its_allocation():
    def create_weight():
        return torch.nn.Parameter(torch.empty(8 * MIB, device="cuda"))

    limit_memory(64)
    torch.cuda.memory._record_memory_history(stacks="python")
    weight = create_weight()
    for _ in range(2):
        allocate_activation(50)
    weight.detach().sum()
    assert spillway.stats()["moved_to_device_bytes"] == weight.nbytes
    blocks = [
        block for each in torch.cuda.memory._snapshot()["segments"] for block in each["blocks"]
    ]
    (block,) = [each for each in blocks if each["state"] == "active_allocated"]
    assert block["frames"][0]["name"] == "create_weight"


class _Weight(torch.nn.Parameter):
    pass


@without_compute
def test_a_parameter_subclass_moves_each_time_that_paging_starts():
    limit_memory(64)
    for _ in range(2):
        layer = torch.nn.Linear(1, 1, device="cuda")
        layer.weight = _Weight(torch.empty(8 * MIB, device="cuda"))
        for _ in range(2):
            allocate_activation(50)
        assert spillway.is_on_host(layer.weight)
        assert any(not spillway.rebalance().spilling for _ in range(40))
        del layer


@pytest.mark.simulated(compute=True, memory=512 * MIB, conf="spill:all")
@pytest.mark.smoke
def test_a_marked_parameter_can_be_swapped_and_moves_in_inference_mode():
    model = torch.nn.Linear(2048, 2048)  # created before the hooks are installed
    limit_memory(40)
    spillway.mark_spillable(model.cuda().weight)
    replacement = torch.nn.Parameter(torch.empty(1, device="cuda"))
    for _ in range(2):
        torch.utils.swap_tensors(model.weight, replacement)
    state = model.state_dict()
    with torch.inference_mode():
        allocate_activation(30)
        spillway.rebalance()
    assert spillway.is_on_host(state["weight"])


@without_compute
def test_a_triton_launch_pins_nothing():
    import triton
    import triton.language as tl

    @triton.jit
    def clear_first(pointer):
        tl.store(pointer, 0.0)

    optimizer = holders.create_trained_optimizer()
    for tensor in get_state(optimizer):
        clear_first[(1,)](tensor)
    assert _count_evicted(optimizer) == 16


@without_compute
def test_a_compiled_function_may_return_an_address():
    optimizer = holders.create_trained_optimizer()
    read_address = torch.compile(lambda tensor: (tensor + 1, tensor.data_ptr()), backend="eager")
    tensor = get_state(optimizer)[0]
    _, address = read_address(tensor)
    assert _count_evicted(optimizer) == 15
    assert tensor.data_ptr() == address


def test_a_stale_address_that_no_guard_detected_faults_and_corrupts_nothing():
    script = """
        import torch
        from simulated_gpu import control
        weight = torch.nn.Parameter(torch.empty(8 << 20, device="cuda"))
        weight.grad = torch.empty_like(weight)
        optimizer = torch.optim.SGD([weight], momentum=0.9)
        optimizer.step()
        address = torch._C._data_address(optimizer.state[weight]["momentum_buffer"])
        for _ in range(2):
            torch.empty(120 << 20, dtype=torch.int8, device="cuda")
        torch.cuda.synchronize()
        unrelated = [torch.empty(2 << 20, device="cuda") for _ in range(14)]
        control.launch_kernel(0, [control.Range(address, 32 << 20, True)])
    """
    assert "unmapped" in run_python(script, create_environment(memory=128 * MIB), status=70).stderr


@pytest.mark.simulated(memory=512 * MIB, conf="spill:all")
@pytest.mark.parametrize("is_monitored", [False, pytest.param(True, marks=pytest.mark.smoke)])
def test_the_input_of_another_threads_operator_does_not_move(is_monitored):
    """No use count covers `self`. The thread pauses while `table.add` allocates its output."""
    stopped, finish = threading.Event(), threading.Event()
    limit_memory(64)
    table = torch.empty(10 * MIB, device="cuda")

    def stop_other_thread(_device, _shortfall):
        if threading.current_thread() is thread:
            stopped.set()
            finish.wait(60)

    def is_table_evicted():
        for _ in range(2):
            allocate_activation(50)
        return spillway.is_on_host(table)

    thread = threading.Thread(target=lambda: table.add(1), daemon=True)
    spillway.add_pressure_callback(stop_other_thread)
    if is_monitored:
        allocate_activation(100)
        spillway.rebalance()
    thread.start()
    assert stopped.wait(60)
    assert not is_table_evicted()
    finish.set()
    thread.join()
    time.sleep(0 if is_monitored else 2)  # until the next attempt to start
    assert is_table_evicted()


@without_compute
def test_the_operator_monitor_stops_when_spilling_stops():
    threading.Thread(target=lambda: time.sleep(600), daemon=True).start()
    optimizer = holders.create_trained_optimizer()
    for step in range(19):
        run_step(optimizer, step, 0 if step else 56)
    assert spillway.stats()["overflowed_bytes"] > 0
    has_callbacks = ctypes.CDLL("libtorch_cpu.so")._ZN2at18hasGlobalCallbacksEv
    has_callbacks.restype = ctypes.c_bool
    assert not has_callbacks()


@pytest.mark.simulated(check=True, memory=512 * MIB, conf="wait:100ms")
def test_a_stalled_stream_delays_moves_and_not_the_job():
    from simulated_gpu import control

    optimizer = holders.create_trained_optimizer()
    control.stall((busy_stream := torch.cuda.Stream()).cuda_stream)
    assert _count_evicted(optimizer) == 0
    run_step(optimizer, 1)
    control.resume(busy_stream.cuda_stream)
    assert _count_evicted(optimizer) == 16
