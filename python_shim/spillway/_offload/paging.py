"""Decides whether a job may page, and prepares the adapter for it when it starts."""

import functools
import gc
import sys
import time
from collections.abc import Callable

import torch

from spillway import _native, _signals
from spillway._offload import api, frameworks, running_operators
from spillway._torch import address_hooks, compat

_FIRST_RETRY_SECONDS = 2


def _track_all_tensors() -> None:
    """Track what the hooks miss: subclasses, and older tensors such as a CPU model's parameters."""
    for value in gc.get_objects():
        if issubclass(type(value), torch.Tensor):
            _native.track_tensor(value)


_track_all_tensors_once = functools.cache(_track_all_tensors)


def _call_uncompiled(function: Callable[[], None]) -> None:
    """The library may call back from a compiled region, where Dynamo would trace `function`."""
    call = _signals.call_printing_errors
    (compat.disable_dynamo(call) if "torch._dynamo" in sys.modules else call)(function)


class _Startup:
    def __init__(self) -> None:
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self._next_attempt_time = 0.0

    def __call__(self) -> None:
        if time.monotonic() >= self._next_attempt_time:
            _call_uncompiled(self._try_to_confirm)

    def _try_to_confirm(self) -> None:
        _track_all_tensors()
        if running_operators.wait_for_launches(_native.get_spilling_devices()):
            _native.confirm_monitoring()
        else:  # a stream or a thread may be waiting for this one
            self._next_attempt_time = time.monotonic() + self._retry_seconds
            self._retry_seconds *= 2


class _Policy:
    def __init__(self) -> None:
        self._is_overflow_held = False

    def __call__(self, device: int, _shortfall: int) -> None:
        if (is_searching := frameworks.is_increasing_batch_size()) != self._is_overflow_held:
            _native.hold_overflow(is_searching)
            self._is_overflow_held = is_searching
        if _native.needs_model(device) and (_has_model(device) or frameworks.is_loading_model()):
            _native.record_model(device)


def _has_model(device: int) -> bool:
    if not address_hooks.install_hooks():
        return False
    if _native.has_parameter(device):
        return True
    _track_all_tensors_once()
    return _native.has_parameter(device)


def _patch_cuda_array_interface() -> None:
    """Mark exported tensors immovable: CuPy and Numba cache the address, and hold no reference."""
    get_interface = torch.Tensor.__cuda_array_interface__.fget  # type: ignore[attr-defined]

    def get_interface_and_mark(tensor: torch.Tensor) -> object:
        interface = get_interface(tensor)
        api.try_to_mark_immovable(tensor)
        return interface

    torch.Tensor.__cuda_array_interface__ = property(get_interface_and_mark)  # type: ignore[assignment,method-assign]


_startup = _Startup()  # the adapter borrows this reference


@functools.cache
def install_paging() -> None:
    api.add_native_callback(_Policy())
    if address_hooks.install_hooks():
        _patch_cuda_array_interface()
        _native.enable_paging(torch.nn.Parameter, _startup)
