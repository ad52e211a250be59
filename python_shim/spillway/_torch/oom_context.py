"""Provides the training phase and the size of the optimizer state for out-of-memory messages."""

import functools
import math

from torch.optim import Optimizer

from spillway import _frames, _native, _signals, _stats
from spillway._native import TrainingPhase
from spillway._torch import compat, optimizer_registry, references


def _count_started_steps(optimizer: Optimizer) -> float:
    for state in optimizer.state.values():
        count = state.get("step") if isinstance(state, dict) else None
        # Reading a counter on the GPU would synchronize with the device.
        return math.inf if count is None or getattr(count, "is_cuda", False) else float(count)
    return 0


def _get_training_phase(optimizers: list[Optimizer]) -> TrainingPhase:
    steps = max(map(_count_started_steps, optimizers), default=0)
    for frame in _frames.walk_all_stacks():
        name, module = frame.f_code.co_name, _frames.get_module_name(frame)
        if name == "state_dict":
            return TrainingPhase.SAVING
        if name == compat.init_group.attribute:
            return TrainingPhase.FIRST_UPDATE
        if name in ("forward", "backward", compat.run_backward.attribute):
            break  # an outer `step` frame would only be running its closure
        if name == "step" and ("optim" in module or module.startswith("deepspeed")):
            return TrainingPhase.LATER_UPDATE if steps > 1 else TrainingPhase.FIRST_UPDATE
    return TrainingPhase.LATER_ITERATION if steps else TrainingPhase.FIRST_ITERATION


@functools.lru_cache(maxsize=1)
def _count_state_bytes(device: int, _fingerprint: object) -> int:
    sizes = {}
    for optimizer in optimizer_registry.get_optimizers():
        for tensor in optimizer_registry.iterate_state(optimizer):
            if tensor.get_device() == device:
                address = references.get_block_address(tensor)
                sizes[address, tensor.storage_offset()] = tensor.nbytes
    return sum(size for (address, _), size in sizes.items() if not _native.is_on_host(address))


def _get_fingerprint(optimizer: Optimizer) -> object:
    """Return a cache key that changes when the optimizer's state is created or replaced."""
    newest = next(reversed(optimizer.state.values()), None)
    values = newest.values() if isinstance(newest, dict) else ()
    return id(optimizer), len(optimizer.state), *map(id, values)


def _write_context(device: int, address: int) -> None:
    optimizers = optimizer_registry.get_optimizers()
    fingerprint = (_stats.stats(device)["host_bytes"], *map(_get_fingerprint, optimizers))
    phase = _get_training_phase(optimizers)
    _native.write_oom_context(address, phase, _count_state_bytes(device, fingerprint))


def _provide_context(device: int, address: int) -> None:
    if optimizer_registry.has_instances():
        # An exception here must not replace the out-of-memory error.
        _signals.call_printing_errors(_write_context, device, address)


def register_provider() -> None:
    _native.set_oom_context_provider(_provide_context)
