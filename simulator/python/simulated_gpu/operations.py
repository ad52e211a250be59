"""Intercepts PyTorch's CUDA operations to record their accesses, which a launch does not show."""

import functools
import itertools
import threading
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from simulated_gpu import control, cpu_execution, timing
from simulated_gpu.addresses import get_address
from simulated_gpu.arguments import find_cuda_tensors

aten = torch.ops.aten

# These allocate or describe memory and never access its contents.
_NO_KERNEL = {
    aten.empty,
    aten.empty_like,
    aten.empty_permuted,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
    aten._lazy_clone,
    aten._unsafe_view,
    aten.unsafe_split,
    aten.unsafe_split_with_sizes,
    aten.is_pinned,
    aten.is_same_size,
    aten.is_set_to,
    aten.record_stream,
    aten.resize_,
    aten.set_,
}
_OVERWRITING = {aten.copy_, aten.fill_, aten.zero_}
_COMPOSITE_KEY = torch._C.DispatchKey.CompositeImplicitAutograd


@functools.cache
def _is_composite(op: OpOverload) -> bool:
    """Whether `op` only calls other operators. In inference mode it arrives undecomposed."""
    if op.namespace != "aten" or not torch._C._dispatch_has_kernel(op.name()):
        return False
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has_kernel(_COMPOSITE_KEY) and not has_kernel(torch._C.DispatchKey.CUDA)


def _is_single_memcpy(*pair: torch.Tensor) -> bool:
    """Whether PyTorch copies one to the other with a single cudaMemcpyAsync."""
    return len({(t.dtype, t.shape, t.is_conj(), t.is_neg()) for t in pair}) == 1 and all(
        t.is_contiguous() for t in pair
    )


@functools.cache
def _find_written_parameters(op: OpOverload) -> list[tuple[int, str]]:
    return [(index, each.name) for index, each in enumerate(op._schema.arguments) if each.is_write]


def _get_written_arguments(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> Iterator[Any]:
    for index, name in _find_written_parameters(op):
        yield args[index] if index < len(args) else kwargs.get(name)


def _record_accesses(read: list[torch.Tensor], written: list[torch.Tensor]) -> None:
    """Queue a kernel that accesses `read` and `written`, on the current stream of each device."""
    ranges_by_device: dict[int, list[control.Range]] = {}
    for tensors, is_written in ((read, False), (written, True)):
        for tensor in itertools.chain.from_iterable(map(cpu_execution.get_dense_parts, tensors)):
            if tensor.numel() == 0:
                continue
            last_index = sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            extent = (last_index + 1) * tensor.element_size()
            ranges = ranges_by_device.setdefault(tensor.device.index, [])
            ranges.append(control.Range(get_address(tensor), extent, is_written))
    for device, ranges in ranges_by_device.items():
        with torch.cuda._DeviceGuard(device):
            control.launch_kernel(torch._C._cuda_getCurrentRawStream(device), ranges)


class _Interceptor(TorchDispatchMode):
    def __init__(self, actions: Collection[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._is_checked = "check" in actions
        self._is_computed = "compute" in actions
        self._is_timed = "time" in actions

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: Sequence[type[torch.Tensor]],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
            return op(*args, **kwargs)
        if any(
            tensor_type.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
            for tensor_type in types
        ):
            return NotImplemented  # A subclass such as DTensor unwraps itself and redispatches.
        # A composite view, such as `reshape`, may copy.
        if (self._is_timed or op.is_view) and _is_composite(op):
            with self:
                return op._op_dk(_COMPOSITE_KEY, *args, **kwargs)
        inputs = find_cuda_tensors((args, kwargs))
        device: Any = kwargs.get("device") or (inputs[0].device if inputs else None)
        if (
            (not inputs and (device is None or device.type != "cuda"))
            or op.is_view
            or torch.Tag.inplace_view in op.tags
            or op.overloadpacket in _NO_KERNEL
            or op.namespace != "aten"
        ):
            return op(*args, **kwargs)

        # Record accesses before computing, so that an invalid address raises instead of crashing.
        written = find_cuda_tensors(list(_get_written_arguments(op, args, kwargs)))
        if op is aten.copy_.default and _is_single_memcpy(*args[:2]):
            return op(*args, **kwargs)  # cudaMemcpyAsync records both accesses
        if self._is_checked:
            overwritten = args[0] if op.overloadpacket in _OVERWRITING else None
            _record_accesses([tensor for tensor in inputs if tensor is not overwritten], written)
        timer = timing.OperatorTimer(op) if self._is_timed else None
        if self._is_computed:
            result = cpu_execution.run_operation(op, args, kwargs, device, written)
        else:
            result = op(*args, **kwargs)
        created = [
            new for new in find_cuda_tensors(result) if all(new is not old for old in written)
        ]
        if self._is_checked:
            _record_accesses([], created)
        if timer is not None:
            timer.charge(args, kwargs, result, written + created)
        return result


def intercept_operations(actions: Collection[str]) -> None:
    """Apply `actions` ("check", "compute", "time") to every CUDA operation, in every thread."""
    if "compute" in actions:
        # The fused attention kernels have no CPU equivalent.
        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.cuda.enable_mem_efficient_sdp(False)

    def push_interceptor() -> None:
        torch._C._push_on_torch_dispatch_stack(_Interceptor(actions))

    # Dispatch modes are thread-local. Autograd's threads inherit them; Python's threads do not.
    start_thread = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def start_intercepted(thread: threading.Thread) -> None:
        push_interceptor()
        try:
            start_thread(thread)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    threading.Thread._bootstrap_inner = start_intercepted  # type: ignore[attr-defined]

    # Printing a tensor disables all dispatch modes, then runs operations to find column widths.
    format_tensor: Any = torch._tensor_str._str_intern

    def format_tensor_intercepted(*args: Any, **kwargs: Any) -> Any:
        with _Interceptor(actions):
            return format_tensor(*args, **kwargs)

    torch._tensor_str._str_intern = format_tensor_intercepted
    push_interceptor()
