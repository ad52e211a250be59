"""Tracks the optimizers of this process, as they are constructed or stepped."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from spillway import _native
from spillway._torch import compat, references

# No weak reference here has a callback: a signal handler's exception would be lost in it.
_optimizers: dict[int, weakref.ref[Optimizer]] = {}


def get_optimizers() -> list[Optimizer]:
    alive = (reference() for reference in _optimizers.copy().values())
    # A wrapper may have no state of its own.
    return [
        optimizer
        for optimizer in alive
        if optimizer and isinstance(vars(optimizer).get("state"), dict)
    ]


def iterate_state(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    """Yield each dense CUDA tensor of the optimizer's state."""
    for state in list(optimizer.state.values()):
        values = state.values() if isinstance(state, dict) else ()
        for tensor in map(references.unwrap_dense, values):
            if tensor is not None and tensor.is_cuda:
                yield tensor


def has_instances(optimizer_class: type[Optimizer] = Optimizer) -> bool:
    """Return whether `optimizer_class` or any subclass has ever been instantiated."""
    return compat.step_flag.is_set(optimizer_class.step) or any(
        map(has_instances, optimizer_class.__subclasses__())
    )


def _register(optimizer: Optimizer) -> None:
    registered = _optimizers.get(id(optimizer))
    if registered is None or registered() is not optimizer:
        _optimizers[id(optimizer)] = weakref.ref(optimizer)


def _begin_training() -> None:
    if _native.is_active():  # false in a forked child
        _native.begin_training()


def track_optimizers(before_step: Callable[[Optimizer], None] | None) -> None:
    construct = Optimizer.__init__

    @compat.disable_dynamo
    def after_construction(optimizer: Optimizer) -> None:
        _register(optimizer)
        _begin_training()

    @functools.wraps(construct)
    def construct_and_register(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        after_construction(self)

    @compat.disable_dynamo
    def register_before_step(optimizer: Optimizer, *_: object) -> None:
        _register(optimizer)
        if before_step is not None:
            before_step(optimizer)

    Optimizer.__init__ = construct_and_register  # type: ignore[method-assign]
    register_optimizer_step_pre_hook(register_before_step)
    if has_instances():
        _begin_training()
