"""Releases cuBLAS workspaces that were allocated on the host.

Up to 2.14, and with TORCH_CUBLAS_WORKSPACE_CACHE=1, PyTorch keeps one for each handle and stream.
The autograd thread allocates its own at the first peak, when an overflow is most likely.
"""

from spillway import _native, _stats
from spillway._torch import compat

_stuck_bytes_by_device: dict[int, int] = {}


def release_host_workspaces(device: int) -> None:
    """Call after an iteration. PyTorch allocates the workspaces again when it needs them."""
    stuck_bytes = _stats.stats(device)["stuck_host_bytes"]
    if stuck_bytes > _stuck_bytes_by_device.get(device, 0):
        # A graph may use the workspace of any stream but the default one.
        has_graphs = _native.has_graphs(device)
        clear = compat.clear_stream_workspaces if has_graphs else compat.clear_all_workspaces
        if clear.exists() and not _native.call_between_operators(clear.get()):
            return
    _stuck_bytes_by_device[device] = stuck_bytes
