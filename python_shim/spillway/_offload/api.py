"""The public spill interface: pressure callbacks, marking tensors, and rebalancing."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from spillway import _native, _signals
from spillway._stats import get_device_index
from spillway._torch import references

if TYPE_CHECKING:
    import torch

PressureCallback = Callable[[int, int], object]

_callbacks: list[PressureCallback] = []


class Balance(NamedTuple):
    spilling: bool
    """While false, rebalancing has nothing to do until the next pressure callback."""
    incurable_bytes: int
    """The bytes by which the iteration exceeds the device without its weights, optimizer state
    and marked tensors."""


def _notify_callbacks(device: int, shortfall: int) -> None:
    for callback in _callbacks.copy():
        _signals.call_printing_errors(callback, device, shortfall)


@functools.cache
def add_native_callback(callback: PressureCallback) -> None:
    """Register `callback` with the library permanently. The cache keeps it alive.

    An exception from it is raised on the main thread.
    """
    _native.add_pressure_callback(callback)


def add_pressure_callback(callback: PressureCallback) -> None:
    """Call `callback(device, shortfall_in_bytes)` when an allocation does not fit on a device.

    It runs on the allocating thread, before the allocation overflows or fails, and outside all of
    Spillway's locks. If it frees memory, the allocation is retried. It must not rebalance: the
    running operation may hold any tensor's address. An exception from it is printed.
    """
    if not callable(callback):
        raise TypeError(f"a pressure callback must be callable, and {callback!r} is not")
    add_native_callback(_notify_callbacks)
    _callbacks.append(callback)


def remove_pressure_callback(callback: PressureCallback) -> None:
    if callback not in _callbacks:
        raise ValueError(f"{callback!r} is not a pressure callback")
    _callbacks.remove(callback)


def _require_dense(tensor: "torch.Tensor") -> "torch.Tensor":
    dense = references.unwrap_dense(tensor)
    if dense is None or not dense.is_cuda:
        raise ValueError(f"expected a dense CUDA tensor, not {references.describe_value(tensor)}")
    return dense


def _is_paging_installed() -> bool:
    from spillway._torch import address_hooks

    return _native.is_active() and _native.may_spill() and address_hooks.install_hooks()


def mark_spillable(tensor: "torch.Tensor", *, last_resort: bool = False) -> None:
    """Let `tensor`, with all its views, be paged even though its address has been read.

    The caller guarantees that no code caches its `data_ptr()`. Tensors marked `last_resort` are
    evicted after all others. This does nothing if Spillway is not active.
    """
    dense = _require_dense(tensor)
    if _is_paging_installed():
        _native.trust_tensor(dense, is_last_resort=last_resort)


def _mark_block_immovable(dense: "torch.Tensor", *, ignore_errors: bool) -> None:
    if (address := references.get_block_address(dense)) and _native.is_active():
        _native.mark_immovable(address, ignore_errors=ignore_errors)


def mark_immovable(tensor: "torch.Tensor") -> None:
    """Keep `tensor` at its address until it is freed. This overrides any other mark."""
    _mark_block_immovable(_require_dense(tensor), ignore_errors=False)


def try_to_mark_immovable(tensor: "torch.Tensor") -> None:
    """Like `mark_immovable`, but ignore memory that is not Spillway's, which never moves."""
    if (dense := references.unwrap_dense(tensor)) is not None and dense.is_cuda:
        _mark_block_immovable(dense, ignore_errors=True)


def is_on_host(tensor: "torch.Tensor") -> bool:
    """Return whether `tensor` is a CUDA tensor whose memory has spilled to the host."""
    dense = references.unwrap_dense(tensor)
    return (
        dense is not None
        and dense.is_cuda
        and _native.is_on_host(references.get_block_address(dense))
    )


def rebalance(
    device: "torch.device | str | int | None" = None, *, iteration_ended: bool = True
) -> Balance:
    """Move just enough spillable tensors to the host for the recent peak to fit, or back again.

    Call it between operations. An optimizer's step calls it automatically.
    """
    if not _native.is_active():
        return Balance(spilling=False, incurable_bytes=0)
    if _is_paging_installed():
        _native.scan_tensors()
    balance = _native.rebalance(get_device_index(device), iteration_ended)
    return Balance(balance.spilling, balance.incurable_bytes)
