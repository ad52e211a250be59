"""The Python interface to libspillway.so and its adapter. No other module calls them directly.

`spillway._bindings` is generated from allocator/api/python_bindings.h, which documents each C
function, by cmake/generate_bindings.py.
Python objects are passed to C by `id`, which in CPython is their address.
"""

import ctypes
import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import spillway._bindings as _bindings

Balance: TypeAlias = _bindings.Balance
ReplayEvent: TypeAlias = _bindings.ReplayEvent
TrainingPhase: TypeAlias = _bindings.TrainingPhase
PEAK_SNAPSHOT_POOL_ID: int = _bindings.PEAK_SNAPSHOT_POOL_ID
REPLAY_END_OF_STEP: int = _bindings.REPLAY_END_OF_STEP

_Status = _bindings.Status
_LIBRARY_NAME = "libspillway.so"

# ---- Loading ----


class _Functions:
    """The functions of a shared library. Each gets its prototype when it is first used."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    def __getattr__(self, name: str) -> Any:
        function = self._library[name]
        function.restype, function.argtypes = _bindings.PROTOTYPES[name]
        setattr(self, name, function)
        return function


def get_library_path() -> Path:
    return Path(_bindings.__file__).with_name(_LIBRARY_NAME)


@functools.cache
def _load_library() -> _Functions:
    """Return the functions of libspillway.so. They release the GIL."""
    try:
        # If a copy was preloaded from another path, that copy owns the memory.
        return _Functions(ctypes.CDLL(_LIBRARY_NAME, mode=os.RTLD_NOLOAD))
    except OSError:
        return _Functions(ctypes.CDLL(str(get_library_path())))


@functools.cache
def _load_adapter() -> _Functions:
    """Return the functions of the installed adapter. They run with the GIL held."""
    handle = ctypes.c_void_p()
    check_status(_load_library().spillway_internal_get_adapter(handle))
    return _Functions(ctypes.PyDLL("adapter", handle=handle.value))


@functools.cache
def _load_replay_adapter() -> _Functions:
    """Load the adapter without installing it. Its functions release the GIL."""
    return _Functions(ctypes.CDLL(str(build_adapter())))


def check_status(status: int) -> None:
    """Raise this thread's last error unless `status` is SPILLWAY_OK."""
    if status != _Status.OK:
        message = _load_library().spillway_last_error().decode(errors="replace")
        raise (ValueError if status == _Status.INVALID_ARGUMENT else RuntimeError)(message)


# ---- Settings and activation ----


def check_settings() -> None:
    check_status(_load_library().spillway_check_settings())


def parse_device_size(text: str) -> int:
    size = _load_library().spillway_internal_parse_size(os.fsencode(text))
    if not 2 << 20 <= size <= 4 << 40:
        raise ValueError(f"{text!r} is not a size from 2MiB to 4TiB, such as 80GiB")
    return size


def log_warning(summary: str, detail: str) -> None:
    _load_library().spillway_internal_log_warning(summary.encode(), detail.encode())


def install() -> bool:
    """Return False if Spillway is unavailable, in which case the library has logged why."""
    status = _load_library().spillway_install()
    if status == _Status.UNAVAILABLE:
        return False
    check_status(status)
    return True


def is_active() -> bool:
    return _load_library().spillway_is_active()


def build_adapter() -> Path:
    """Compile the adapter for this interpreter's PyTorch unless it is cached. Return its path."""
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        raise RuntimeError(f"PyTorch is not installed for {sys.executable}")
    adapter_path = ctypes.c_char_p()
    torch_lib = os.fsencode(Path(torch.origin).parent / "lib")
    check_status(_load_library().spillway_build_adapter(torch_lib, adapter_path))
    return Path(os.fsdecode(adapter_path.value or b""))


def get_malloc_address() -> int | None:
    return ctypes.cast(_load_library().spillway_malloc, ctypes.c_void_p).value


# ---- Memory and statistics ----


def allocate_block(size: int) -> int:
    """Allocate `size` bytes on the default stream of GPU 0, and return the address."""
    block = ctypes.c_void_p()
    check_status(_load_library().spillway_allocate(size, _bindings.Stream(), block))
    return block.value or 0


def free_block(address: int) -> None:
    check_status(_load_library().spillway_deallocate(address))


def get_stats(device: int) -> dict[str, int]:
    stats = _bindings.Stats()
    check_status(_load_library().spillway_get_stats(device, stats, ctypes.sizeof(stats)))
    return {name: getattr(stats, name) for name, _ in stats._fields_}


def get_available_bytes(device: int) -> int:
    """Return the idle bytes of `device`, plus the bytes by which its heap may still grow."""
    size = ctypes.c_uint64()
    check_status(_load_library().spillway_internal_get_available_bytes(device, size))
    return size.value


def _read_array(function: Any, item_type: Any, device: int) -> list[Any]:
    """Call `function(device, items, capacity)` with a larger array until all items fit."""
    capacity = 4096
    while (count := function(device, items := (item_type * capacity)(), capacity)) > capacity:
        capacity = 2 * count
    return items[:count]


def get_usage_samples(device: int) -> list[Any]:
    """Return the `spillway_usage_sample` structures of `device`, oldest first."""
    function = _load_library().spillway_internal_get_usage_samples
    return _read_array(function, _bindings.UsageSample, device)


def get_mappings(device: int) -> list[tuple[int, int]]:
    """Return the address and size of each physical handle of `device`, in address order."""
    function = _load_library().spillway_internal_get_mappings
    mappings = _read_array(function, _bindings.Mapping, device)
    return [(mapping.address, mapping.size) for mapping in mappings]


def get_host_budget() -> int:
    size = ctypes.c_uint64()
    check_status(_load_library().spillway_internal_get_host_budget(size))
    return size.value


def run_pinning_test(size: int) -> None:
    check_status(_load_library().spillway_internal_test_pinning(size))


# ---- Out-of-memory handling ----


def add_pressure_callback(callback: Callable[[int, int], object]) -> None:
    """The library borrows `callback`, so the caller must keep it alive."""
    library = _load_library()
    trampoline = library.spillway_internal_call_python_pressure_callback
    check_status(library.spillway_add_pressure_callback(trampoline, id(callback)))


def set_oom_context_provider(provider: Callable[[int, int], None]) -> None:
    """The library borrows `provider(device, address)`, which calls `write_oom_context`."""
    _load_library().spillway_internal_set_oom_context_provider(id(provider))


def write_oom_context(address: int, phase: int, optimizer_state_bytes: int) -> None:
    context = _bindings.OomContext.from_address(address)
    context.phase, context.optimizer_state_bytes = phase, optimizer_state_bytes


def is_handling_oom(device: int) -> bool:
    return _load_library().spillway_internal_is_handling_oom(device)


# ---- Spilling ----


def may_spill() -> bool:
    return _load_library().spillway_internal_may_spill()


def is_named_movable(optimizer_class: str) -> bool:
    return _load_library().spillway_internal_is_named_movable(optimizer_class.encode())


def begin_training() -> None:
    check_status(_load_library().spillway_begin_training())


def hold_overflow(is_held: bool) -> None:
    check_status(_load_library().spillway_hold_overflow(is_held))


def is_on_host(address: int) -> bool:
    return _load_library().spillway_is_on_host(address)


def needs_model(device: int) -> bool:
    return _load_library().spillway_internal_needs_model(device)


def record_model(device: int) -> None:
    check_status(_load_library().spillway_internal_record_model(device))


def mark_immovable(address: int, *, ignore_errors: bool) -> None:
    status = _load_library().spillway_mark_immovable(address)
    if not ignore_errors:
        check_status(status)


def rebalance(device: int, iteration_ended: bool) -> Balance:
    balance = Balance()
    check_status(_load_library().spillway_rebalance(device, iteration_ended, balance))
    return balance


def get_spilling_devices() -> list[int]:
    mask = _load_library().spillway_internal_get_spilling_devices()
    return [device for device in range(mask.bit_length()) if mask >> device & 1]


def has_graphs(device: int) -> bool:
    return _load_library().spillway_internal_has_graphs(device)


def synchronize_streams(device: int, timeout_milliseconds: int) -> bool:
    """Wait for every stream that can access the memory of `device`. Return False on a timeout."""
    return _load_library().spillway_internal_synchronize(device, timeout_milliseconds)


# ---- The adapter ----


def install_hook(name: str, slot_address: int, tensor_type: type) -> bool:
    slot = ctypes.byref(ctypes.c_void_p.from_address(slot_address))
    return _load_adapter().spillway_adapter_install_hook(name.encode(), slot, id(tensor_type))


def enable_paging(parameter_type: type, prepare: Callable[[], None]) -> None:
    """The adapter borrows `prepare`."""
    _load_adapter().spillway_adapter_enable_paging(id(parameter_type), id(prepare))


def confirm_monitoring() -> None:
    _load_adapter().spillway_adapter_confirm_monitoring()


def track_tensor(tensor: object) -> None:
    _load_adapter().spillway_adapter_track_tensor(id(tensor))


def has_parameter(device: int) -> bool:
    return _load_adapter().spillway_adapter_has_parameter(device)


def trust_tensor(tensor: object, *, is_last_resort: bool) -> None:
    _load_adapter().spillway_adapter_trust_tensor(id(tensor), is_last_resort)


def mark_optimizer_state(tensor: object) -> None:
    _load_adapter().spillway_adapter_mark_optimizer_state(id(tensor))


def scan_tensors() -> None:
    _load_adapter().spillway_adapter_scan_tensors()


def call_between_operators(c_function: Any) -> bool:
    """Call `c_function(NULL)` and return True, unless an operator is running."""
    return _load_adapter().spillway_adapter_call_between_operators(c_function)


def replay_events(events: bytes, c_launch: Any, end_step: Callable[[], None] | None) -> int:
    """Replay packed ReplayEvents. Return the number of calls, or 0 if the GPU is too small."""
    call_count = _load_replay_adapter().spillway_adapter_replay(
        ctypes.cast(ctypes.c_char_p(events), ctypes.POINTER(ReplayEvent)),
        len(events) // ctypes.sizeof(ReplayEvent),
        c_launch,
        None if end_step is None else ctypes.CFUNCTYPE(None)(end_step),
    )
    if call_count < 0:
        raise RuntimeError("the replay failed")
    return call_count
