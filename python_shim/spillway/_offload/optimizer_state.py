"""The optimizer policy: slices a step, marks its state, and ends the iteration."""

import collections
import functools
import threading
import weakref
from collections.abc import Callable

import torch
from torch.optim import Optimizer

from spillway import _native, _signals
from spillway._offload import api, frameworks, sliced_step, workspaces
from spillway._torch import address_hooks, compat, optimizer_registry, references


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _mark_state(optimizer: Optimizer) -> None:
    if not address_hooks.install_hooks():
        return
    is_trusted = _native.is_named_movable(
        f"{type(optimizer).__module__}.{type(optimizer).__name__}"
    )
    for tensor in optimizer_registry.iterate_state(optimizer):
        _native.mark_optimizer_state(tensor)
        if is_trusted:
            _native.trust_tensor(tensor, is_last_resort=False)


def _can_fit_temporary(optimizer: Optimizer) -> bool:
    """Return whether the temporary of a `foreach` update would fit now."""
    if optimizer.defaults.get("fused"):
        return True
    for group in optimizer.param_groups:
        sizes: collections.Counter[torch.device] = collections.Counter()
        for shard in map(references.unwrap_dense, group["params"]):
            if shard is not None and shard.is_cuda:
                sizes[shard.device] += shard.nbytes
        for device, size in sizes.items():
            margin = torch.cuda.get_device_properties(device).total_memory / 64
            if size + margin > _native.get_available_bytes(device.index):
                return False
    return True


class _StepState(threading.local):
    """The step that this thread is running."""

    optimizer: "weakref.ref[Optimizer] | None" = None
    outer_optimizer: "weakref.ref[Optimizer] | None" = None
    """The optimizer whose closure runs this step."""
    finished_id: int | None = None


class _Policy:
    def __init__(self) -> None:
        self._step = _StepState()
        self._stepped_keys: set[tuple[int, int]] = set()
        self._temporary_fits: dict[int, tuple[weakref.ref[Optimizer], bool]] = {}

    def before_step(self, optimizer: Optimizer) -> None:
        step = self._step
        if step.optimizer is None or step.optimizer() is not optimizer:
            step.outer_optimizer, step.optimizer = step.optimizer, weakref.ref(optimizer)
        step.finished_id = None

    def run_update(self, update: sliced_step.Update) -> None:
        """Run `update`. By now the state exists and the closure has run."""
        optimizer = self._step.optimizer and self._step.optimizer()
        if not optimizer or _is_capturing():
            update.run_unsliced()
            return
        if not _native.get_spilling_devices() and self._check_temporary_fits(optimizer):
            update.run_unsliced()
        else:
            _signals.call_deferring_signals(update.run_sliced)

    def _check_temporary_fits(self, optimizer: Optimizer) -> bool:
        cached = self._temporary_fits.get(id(optimizer))
        if cached is None or cached[0]() is not optimizer:
            cached = (weakref.ref(optimizer), _can_fit_temporary(optimizer))
            self._temporary_fits[id(optimizer)] = cached
        return cached[1]

    def after_step(self, optimizer: Optimizer) -> None:
        step = self._step
        if step.optimizer is not None and step.optimizer() is optimizer:
            step.optimizer, step.outer_optimizer = step.outer_optimizer, None
        if _is_capturing():  # perhaps by another library, whose graphs Spillway does not track
            for tensor in optimizer_registry.iterate_state(optimizer):
                api.try_to_mark_immovable(tensor)
            return
        devices = _native.get_spilling_devices()
        # A subclass that calls its base's step can run the hooks twice.
        if not devices or step.finished_id == id(optimizer):
            return
        step.finished_id = id(optimizer)
        self._temporary_fits.clear()  # to be checked again once spilling ends
        _mark_state(optimizer)
        if not self._is_new_iteration(optimizer):
            return
        incurable_bytes = 0
        for device in devices:
            incurable_bytes += api.rebalance(device).incurable_bytes
            workspaces.release_host_workspaces(device)
        if incurable_bytes and frameworks.is_decreasing_batch_size():
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. This batch size is {incurable_bytes / 2**30:.2f} GiB too "
                "large even with the weights and optimizer state on the host, so try a smaller one."
            )

    def _is_new_iteration(self, optimizer: Optimizer) -> bool:
        """Return whether this step repeats one of the current iteration, and so starts the next.

        An iteration may step several optimizers, or one optimizer for each part of a model.
        """
        first = next((p for group in optimizer.param_groups for p in group["params"]), None)
        key = (id(optimizer), id(first))
        is_new = not self._stepped_keys or key in self._stepped_keys
        if is_new:
            self._stepped_keys.clear()
        self._stepped_keys.add(key)
        return is_new


@functools.cache
def install_policy() -> Callable[[Optimizer], None]:
    """Install the policy's hooks, and return the function to call before each step."""
    policy = _Policy()
    sliced_step.wrap_updates(policy.run_update)
    compat.call_after_each_step(compat.disable_dynamo(lambda each: policy.after_step(each)))
    return policy.before_step
