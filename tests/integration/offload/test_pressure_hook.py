"""Pressure callbacks, `mark_spillable`, and the blocks that must not move."""

import ctypes
import os

import pytest
import torch

import spillway
from support.fork_runner import run_forked
from support.spill_helpers import (
    allocate_filler,
    create_model,
    get_optimizer_state,
    get_spilled_bytes,
    train_model,
    with_compute,
)
from support.subprocesses import MIB, create_environment, get_log_lines, run_python


def _allocate_block(mib, value=0):
    return torch.full((mib * MIB,), value, dtype=torch.int8, device="cuda")


@with_compute
def test_a_callback_can_free_memory_and_its_exceptions_are_logged(capfd):
    cache = [_allocate_block(400)]
    calls = []

    def drop_cache(device, shortfall):
        calls.append((device, shortfall, spillway.stats()["live_bytes"]))
        cache.clear()

    def raise_key_error(*_):
        raise KeyError("raised by the callback")

    for callback in (raise_key_error, drop_cache):
        spillway.add_pressure_callback(callback)
    assert not spillway.is_on_host(_allocate_block(200))
    assert calls == [(0, 88 * MIB, 400 * MIB)]
    assert "raised by the callback" in capfd.readouterr().err

    for callback in (raise_key_error, drop_cache):
        spillway.remove_pressure_callback(callback)
    with pytest.raises(torch.OutOfMemoryError, match="has no model on the GPU, and no optimizer"):
        _allocate_block(600)
    assert len(calls) == 1

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    cache.append(_allocate_block(400))
    spillway.add_pressure_callback(drop_cache)
    spillway.add_pressure_callback(raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        [_allocate_block(200) for _ in range(2)]

    with pytest.raises(TypeError, match="must be callable"):
        spillway.add_pressure_callback(None)
    with pytest.raises(ValueError, match="is not a pressure callback"):
        spillway.remove_pressure_callback(raise_key_error)
    with pytest.raises(ValueError, match="not a Tensor on cpu"):
        spillway.mark_spillable(torch.ones(3))


@pytest.mark.simulated(compute=True, memory=128 * MIB, gpus=2, conf="spill:all")
def test_a_marked_tensor_moves_with_its_views_and_is_usable_on_the_host():
    table, fixed = _allocate_block(40, 1), _allocate_block(40, 2)
    view = table[5:9]
    for tensor in (table, fixed):
        spillway.mark_spillable(tensor)
    spillway.mark_immovable(fixed)
    assert spillway.is_on_host(_allocate_block(100))
    assert spillway.rebalance().incurable_bytes > 0
    assert [spillway.is_on_host(each) for each in (table, view, fixed)] == [True, True, False]

    view += 2
    assert table[4:6].tolist() == table.to("cuda:1")[4:6].tolist() == [1, 3]
    table[:2] = torch.tensor([7, 8], dtype=torch.int8, device="cuda:1")
    if (child := os.fork()) == 0:
        del table, view
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

    assert any(not spillway.rebalance().spilling for _ in range(20))
    assert not spillway.is_on_host(table)
    assert table[:6].tolist() == [7, 8, 1, 1, 1, 3]


class Momentum(torch.optim.Optimizer):
    """It reads its state's addresses, and so might cache them."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if not self.state[parameter]:
                self.state[parameter]["sum"] = torch.zeros_like(parameter)
            self.state[parameter]["sum"].data_ptr()
            parameter -= 1e-3 * self.state[parameter]["sum"].add_(parameter.grad)


def _get_addresses(optimizer):
    """Read the addresses without `data_ptr()`, which would make the tensors immovable."""
    return [torch._C._data_address(tensor) for tensor in get_optimizer_state(optimizer)]


def _train_constrained(model, optimizer):
    """Train with no free memory for a third of the gradients. Return whether any state moved."""
    before = _get_addresses(optimizer)
    filler = allocate_filler(free_mib=20)
    train_model(model, optimizer, 2)
    assert spillway.stats()["overflowed_bytes"] > 0
    del filler
    return _get_addresses(optimizer) != before


def _create_trained_job(optimizer_class, **options):
    model = create_model().cuda()
    optimizer = optimizer_class(model.parameters(), **options)
    train_model(model, optimizer, 1)
    return model, optimizer


class _Subclass(torch.optim.Adam):
    pass


@with_compute
def test_any_optimizers_state_moves_unless_its_address_was_read():
    assert not _train_constrained(*_create_trained_job(Momentum))
    assert _train_constrained(*_create_trained_job(_Subclass))


@pytest.mark.simulated(compute=True, memory=512 * MIB, conf="movable:Momentum")
def test_an_optimizer_can_be_named_as_movable():
    assert _train_constrained(*_create_trained_job(Momentum))


@pytest.mark.simulated(memory=512 * MIB)
@pytest.mark.parametrize(
    "export",
    [
        torch.utils.dlpack.to_dlpack,
        lambda tensor: torch.from_dlpack(tensor[1:]),
        lambda tensor: tensor.detach().__dlpack__(),
        lambda tensor: tensor.__cuda_array_interface__,
    ],
    ids=["capsule", "view", "detached", "array-interface"],
)
def test_exported_state_keeps_its_address_after_the_export_has_ended(export):
    model, optimizer = _create_trained_job(torch.optim.Adam)
    exports = [export(tensor) for tensor in get_optimizer_state(optimizer) if tensor.is_cuda]
    assert not _train_constrained(model, optimizer)
    del exports
    assert not _train_constrained(model, optimizer)


@pytest.mark.simulated(memory=512 * MIB, conf="movable:Adam")
def test_state_that_is_named_movable_moves_once_its_export_has_ended():
    model, optimizer = _create_trained_job(torch.optim.Adam)
    exports = [
        tensor.detach().__dlpack__() for tensor in get_optimizer_state(optimizer) if tensor.is_cuda
    ]
    assert not _train_constrained(model, optimizer)
    del exports
    assert _train_constrained(model, optimizer)


@pytest.mark.simulated(memory=512 * MIB)
def test_the_state_of_a_captured_step_keeps_its_address():
    model, optimizer = _create_trained_job(torch.optim.Adam, fused=True, capturable=True)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    runtime = ctypes.CDLL(None)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        handle = ctypes.c_void_p(stream.cuda_stream)
        assert runtime.cudaStreamBeginCapture(handle, 0) == 0
        optimizer.step()
        assert runtime.cudaStreamEndCapture(handle, ctypes.byref(ctypes.c_void_p())) == 0
    optimizer.zero_grad()
    assert not _train_constrained(model, optimizer)


@pytest.mark.simulated(memory=512 * MIB)
def test_a_compiled_step_still_spills():
    model = create_model(layer_count=1, width_multiplier=13).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    train_model(model, optimizer, 1)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    assert _train_constrained(model, optimizer)
    assert get_spilled_bytes(optimizer) > 0


_OVERSIZED_JOB = """
import sys, torch
if sys.argv[1] == "install":
    import spillway; spillway.install()
if sys.argv[1] == "pluggable":
    torch.cuda.memory.change_current_allocator(
        torch.cuda.memory.CUDAPluggableAllocator(sys.argv[2], "spillway_malloc", "spillway_free"))
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(8)))
optimizer = torch.optim.AdamW(model.parameters())  # before CUDA starts
model.cuda()
for step in range(6):
    model(torch.empty(int(sys.argv[3]), 2048, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    print(step)
"""


@pytest.mark.parametrize("activation", ["preload", "install", "pluggable"])
@pytest.mark.smoke
def test_each_activation_method_spills_and_warns_once(activation):
    env = create_environment("spillway" if activation == "preload" else "native", memory=448 * MIB)
    child = run_python(_OVERSIZED_JOB, env, activation, spillway.library_path(), "8")
    _active, warning, *amounts = get_log_lines(child)
    assert "warning: GPU 0 is full" in warning
    assert amounts
    assert all("times as long (measured)" in line for line in amounts)


def test_an_exhausted_host_budget_raises_out_of_memory_error():
    env = create_environment(memory=448 * MIB, host_memory=64 * MIB)
    child = run_forked(_OVERSIZED_JOB, env, "preload", "", "8", status=1)
    assert "torch.OutOfMemoryError" in child.stderr
    assert "the host budget of 48.00 MiB is spent" in child.stderr
