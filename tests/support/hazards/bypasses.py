"""Programs that access paged tensors without the dispatcher."""

import ctypes
import io
from typing import Any

import torch

from support.hazards.common import (
    MIB,
    compute_digest,
    create_parameters,
    delay_stream,
    limit_memory,
)
from support.subprocesses import load_extension


def _create_paged_weights() -> list[torch.Tensor]:
    """Return 96 MiB of frozen weights, for a limit of 40."""
    limit_memory(40)
    weights = [each.requires_grad_(False) for each in create_parameters(24, mib=4)]
    for _ in range(3):
        _sum_all(weights)
    return weights


def _sum_all(weights: list[torch.Tensor]) -> list[int]:
    return torch.stack([each.view(torch.int32)[::97].sum() for each in weights]).tolist()


def load_address_user() -> ctypes.CDLL:
    return load_extension("address_user.cpp", ("libtorch_cpu.so", "libtorch_python.so"))


def _call(function: Any, *arguments: Any) -> None:
    function(*(ctypes.py_object(each) if torch.is_tensor(each) else each for each in arguments))


def write_in_place(function_name: str) -> list[list[int]]:
    """Each write lands on a page that has a clean copy on the host, or a transfer in flight."""
    function = getattr(load_address_user(), function_name)
    weights = _create_paged_weights()
    sums = []
    for value in range(1, 4):
        for index, weight in enumerate(weights):
            weight.max()
            if index % 3 == value % 3:
                _call(function, weights[(index + value - 1) % len(weights)], value)
        sums += [_sum_all(weights), _sum_all(weights)]
    for weight in weights[:3]:  # a saver holds the address for some time afterwards
        weight.max()
        torch.save(weight, io.BytesIO())
        _call(function, weight, 7)
    sums += [_sum_all(weights) for _ in range(4)]
    return sums


def allocate_after_reading_an_address() -> list[int]:
    extension = load_address_user()
    weights = _create_paged_weights()
    for source, target in zip(weights[:6], weights[6:], strict=False):
        _call(extension.copy_after_allocating, source, target, ctypes.c_size_t(26 * MIB))
        _sum_all(weights)
    return _sum_all(weights)


def cache_addresses_while_paging() -> list[int]:
    weights = _create_paged_weights()
    extension = load_address_user()  # after paging has started
    for weight in weights[::6]:
        weight.max()
        _call(extension.cache_address, weight)
    for _ in range(3):
        _sum_all(weights)
    extension.fill_cached(7)
    return _sum_all(weights)


class _MultiplyByFrozenWeight(torch.autograd.Function):
    """It keeps the weight on `ctx`, as bitsandbytes does."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.weight = weight.view(1024, 1024)
        return inputs @ ctx.weight / 32

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient @ ctx.weight.T / 32, None


def keep_weights_on_ctx() -> str:
    weights = _create_paged_weights()
    inputs = torch.ones(4, 1024, device="cuda", requires_grad=True)
    for _ in range(3):
        hidden = inputs
        for weight in weights:
            hidden = _MultiplyByFrozenWeight.apply(hidden, weight)
        hidden.square().sum().backward()
    return compute_digest([inputs.grad])


def change_storages() -> list[Any]:
    """Resizes, lazy clones and sparse tensors replace or share a storage's memory."""
    weights = _create_paged_weights()
    for weight in weights[:4]:
        weight.untyped_storage().resize_(5 * MIB)
    clones = [torch._lazy_clone(weight) for weight in weights[4:7]]
    indices = torch.arange(MIB, device="cuda")[None]
    sparse = torch.sparse_coo_tensor(indices, weights[7], check_invariants=False)
    del indices
    for step in range(3):
        for tensor in (*weights[:5], clones[1]):
            tensor.add_(step)
        sparse.mul_(2)
        _sum_all(weights)
    return [_sum_all([*weights, *clones]), compute_digest([sparse])]


def write_in_torchscript() -> list[int]:
    """The interpreter's stack holds a temporary below the arguments of `add_`."""
    unit = torch.jit.CompilationUnit("def add(a, b): return a.sum() + b.add_(1.0).sum()\n")
    weights, other = _create_paged_weights(), torch.ones(4, device="cuda")
    for weight in weights:
        weight.max()
        unit.add(other, weight)
    _sum_all(weights)
    return _sum_all(weights)


def record_the_stream_that_fetches() -> float:
    """The heap ignores `record_stream` for the stream of a tensor's current block."""
    weights = _create_paged_weights()
    side_stream, main_stream = torch.cuda.Stream(), torch.cuda.current_stream()

    def fill_memory() -> None:
        _sum_all([weights[0] + 1 for _ in range(12)])

    with torch.cuda.stream(side_stream):
        batch = torch.ones(MIB, device="cuda")
    main_stream.wait_stream(side_stream)
    fill_memory()
    batch.record_stream(main_stream)
    fill_memory()
    with torch.cuda.stream(side_stream):
        batch.max()
    torch.cuda.synchronize()
    delay_stream()
    total = batch.sum()
    del batch
    with torch.cuda.stream(side_stream):
        torch.full((MIB,), 7.0, device="cuda")
    return total.item()


def save_tied_weights() -> list[Any]:
    """Savers find tied weights by comparing addresses, which must not change meanwhile."""
    import safetensors.torch

    weights = _create_paged_weights()
    state = {str(index): weight for index, weight in enumerate(weights)}
    torch.save(state | {"tied": weights[0][:8]}, checkpoint := io.BytesIO())
    loaded = torch.load(io.BytesIO(checkpoint.getvalue()))
    is_tied = loaded["tied"].untyped_storage() is loaded["0"].untyped_storage()
    return [is_tied, _sum_all(list(loaded.values())), safetensors.torch.save(state)[-99:]]
