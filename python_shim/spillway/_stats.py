"""`spillway.stats()`: the memory statistics of a device."""

import sys
from typing import TYPE_CHECKING, TypedDict, cast

from spillway import _native

if TYPE_CHECKING:
    import torch


class Stats(TypedDict):
    """The fields of `spillway_stats`, and `active`. The order here is not significant."""

    active: bool
    reserved_bytes: int
    live_bytes: int
    rounding_bytes: int
    stranded_bytes: int
    waiting_bytes: int
    idle_bytes: int
    peak_reserved_bytes: int
    peak_live_bytes: int
    misses: int
    pages_moved: int
    driver_calls: int
    host_bytes: int
    peak_host_bytes: int
    pinned_bytes: int
    stuck_host_bytes: int
    overflowed_bytes: int
    moved_to_host_bytes: int
    moved_to_device_bytes: int
    private_pool_bytes: int
    stall_microseconds: int


def get_device_index(device: "torch.device | str | int | None") -> int:
    if isinstance(device, int):
        return device
    if device is None and "torch" not in sys.modules:
        return 0
    import torch

    parsed = torch.device("cuda" if device is None else device)
    if parsed.type != "cuda":
        raise ValueError(f"Spillway's memory is on CUDA devices, not on {str(parsed)!r}")
    if parsed.index is not None:
        return parsed.index
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


def stats(device: "torch.device | str | int | None" = None) -> Stats:
    """Return the statistics of `device`, by default the current one. This does not start CUDA.

    `reserved_bytes` is the sum of the live, rounding, stranded, waiting and idle bytes. Until
    Spillway has started, or if it fell back, `active` is false and the rest are 0.
    """
    values = _native.get_stats(get_device_index(device))
    return cast(Stats, dict(values, active=_native.is_active()))
