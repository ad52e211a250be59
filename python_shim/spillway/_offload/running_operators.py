"""Waits for the operators that other threads began before paging started.

The adapter's monitor has not seen them. A tensor's use count reveals that it is an argument of such
an operator, but not that it is the operator's `self`.
"""

import sys
import threading
import time
from types import CodeType

from spillway import _frames, _native

# Once its streams are idle and its allocations are served, an operator launches within this time.
_LAUNCH_TIMEOUT_SECONDS = 0.5
_ALLOCATION_TIMEOUT_SECONDS = 3
_DRAIN_TIMEOUT_MILLISECONDS = 2000

_Position = tuple[CodeType, int]


def _get_active_threads() -> dict[int, _Position]:
    """Return the position of each other thread that is outside the standard library."""
    return {
        thread: (frame.f_code, frame.f_lasti)
        for thread, frame in sys._current_frames().items()
        if thread != threading.get_ident()
        and _frames.get_module_name(frame).partition(".")[0] not in sys.stdlib_module_names
    }


def wait_for_launches(devices: list[int]) -> bool:
    """Wait until other threads' running operators have launched. Return False on a timeout."""
    unobserved = _get_active_threads()
    if unobserved and not all(
        _native.synchronize_streams(device, _DRAIN_TIMEOUT_MILLISECONDS) for device in devices
    ):
        return False
    was_allocating = False
    start = last_allocation = time.monotonic()
    while (now := time.monotonic()) - start < _ALLOCATION_TIMEOUT_SECONDS:
        # A thread that handles an OOM may be in a pressure callback, so ignore its position.
        if any(map(_native.is_handling_oom, devices)):
            was_allocating, last_allocation = True, now
        elif not (unobserved or was_allocating) or now - last_allocation > _LAUNCH_TIMEOUT_SECONDS:
            return True
        time.sleep(0.001)
        unobserved = dict(unobserved.items() & _get_active_threads().items())
    return False
