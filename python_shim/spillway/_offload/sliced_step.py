"""Runs the elementwise updates of `torch.optim` a slice at a time.

A `foreach` or fused update takes all the parameters and state at once, and the former creates a
temporary as large as the parameters. In slices the temporary is small, and the rest can be paged.
The arithmetic is PyTorch's own, so the results are the same.
"""

import collections
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from spillway._offload import slices
from spillway._offload.slices import ParamTensors, Slice
from spillway._torch import compat

_MAX_SLICE_BYTES = 128 << 20

_get_signature = functools.cache(inspect.signature)


class Update:
    """One call of a function such as `_multi_tensor_adam`."""

    def __init__(self, function: Callable[..., None], kind: str, args: Any, kwargs: Any) -> None:
        self._function = function
        self._kind = kind
        self._args = args
        self._kwargs = kwargs
        self._errors: list[BaseException] = []

    @functools.cached_property
    def _arguments(self) -> dict[str, Any]:
        return _get_signature(self._function).bind(*self._args, **self._kwargs).arguments

    def run_unsliced(self) -> None:
        self._function(*self._args, **self._kwargs)

    def run_sliced(self) -> None:
        """Run the update in slices, or unsliced if slices could give a different result."""
        params = slices.group_by_parameter(self._arguments, is_foreach=self._kind == "multi_tensor")
        if params is None:
            self.run_unsliced()
            return
        # PyTorch updates by parameter, or else by device and dtype, and stops at an error.
        groups: dict[object, list[ParamTensors]] = collections.defaultdict(list)
        for index, param in enumerate(params):
            parameter = param.tensors["params"]
            key = index if self._kind == "single_tensor" else (parameter.device, parameter.dtype)
            groups[key].append(param)
        for group in groups.values():
            self._run_group(group)
            if self._errors:
                try:
                    raise self._errors[0]
                finally:
                    self._errors.clear()  # their tracebacks refer to this object

    def _run_group(self, params: list[ParamTensors]) -> None:
        """Run every slice even if one raises, so all elements end as in an unsliced update."""
        total_memory = torch.cuda.get_device_properties(params[0].device).total_memory
        for batch in slices.split_into_slices(params, min(total_memory // 512, _MAX_SLICE_BYTES)):
            self._run_slice(batch)

    def _run_slice(self, batch: Slice) -> None:
        with batch.forward_versions():
            try:
                self._function(
                    **self._arguments | {name: [*each] for name, each in batch.lists.items()}
                )
            except BaseException as error:
                self._errors.append(error)


def _wrap_update(function: Callable[..., None], kind: str, run: Callable[[Update], None]) -> Any:
    @functools.wraps(function)
    def run_through_policy(*args: Any, **kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            function(*args, **kwargs)
        else:
            run(Update(function, kind, args, kwargs))

    return run_through_policy


def wrap_updates(run: Callable[[Update], None]) -> None:
    """Replace each elementwise update function of `torch.optim` with a call to `run`."""
    for kind, function in compat.UPDATE_FUNCTIONS:
        if function.exists():  # compat has warned about any that does not
            function.replace(_wrap_update(function.get(), kind, run))
