"""Installs the package's hooks. The library calls it as CUDA starts, by any activation method."""

import os

from spillway import _native, _signals
from spillway._torch import compat
from spillway._torch.compat import Feature, probe_feature


def _install_all_hooks() -> None:
    from spillway._offload import optimizer_state, paging
    from spillway._torch import oom_context, optimizer_registry

    compat.probe_all_features()
    if probe_feature(Feature.BLOCK_ADDRESSES):
        oom_context.register_provider()
    if _native.may_spill():
        paging.install_paging()
    if probe_feature(Feature.OPTIMIZER_TRACKING):
        has_policy = _native.may_spill() and probe_feature(Feature.OPTIMIZER_POLICY)
        optimizer_registry.track_optimizers(
            optimizer_state.install_policy() if has_policy else None
        )
    if os.environ.get("SPILLWAY_RECORD") and probe_feature(Feature.RECORDING):
        from spillway import _recorder

        compat.call_after_cuda_init(_recorder.start_from_environment)


def install_hooks() -> None:
    # The allocator works without the hooks, so an error in them must not end the program.
    _signals.call_deferring_signals(_signals.call_printing_errors, _install_all_hooks)
