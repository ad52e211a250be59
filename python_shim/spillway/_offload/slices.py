"""Splits the tensor lists of an optimizer's update into slices that give the same result."""

import contextlib
import dataclasses
import itertools
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from spillway._torch import compat, references

# These lists hold one number for each parameter, which every update advances.
COUNTER_LISTS = {"state_steps", "mus", "etas", "mu_products"}
# Slices begin at multiples of this, so that each element takes the same vectorized code path.
_SPLIT_ALIGNMENT_ELEMENTS = 1 << 14
_ARGUMENT_TYPES = (list, torch.Tensor, numbers.Number, type(None))

TensorLists = dict[str, list[torch.Tensor]]


@dataclasses.dataclass
class ParamTensors:
    """The entry of each tensor list for one parameter."""

    tensors: dict[str, torch.Tensor]
    shards: dict[str, torch.Tensor]
    """The dense tensors of all lists but the counters. Elements correspond in memory order."""

    def __post_init__(self) -> None:
        parameter = self.shards["params"]
        self.device = parameter.device
        self.size = parameter.nbytes


@dataclasses.dataclass
class Slice:
    lists: TensorLists
    originals: list[tuple[str, int, torch.Tensor]] = dataclasses.field(default_factory=list)
    """The list name, index and original tensor of each alias with its own version counter."""
    size: int = 0

    @contextlib.contextmanager
    def forward_versions(self) -> Iterator[None]:
        """Advance each original's version as much as the `with` body advances its alias's."""
        lists = self.lists
        old_versions = [compat.get_version(lists[name][index]) for name, index, _ in self.originals]
        yield
        torch.autograd.graph.increment_version(
            [
                original
                for (name, index, original), version in zip(
                    self.originals, old_versions, strict=True
                )
                for _ in range(compat.get_version(lists[name][index]) - version)
            ]
        )


def _build_param_tensors(tensors: dict[str, torch.Tensor]) -> ParamTensors | None:
    parameter = references.unwrap_dense(tensors["params"])
    if parameter is None or not parameter.is_cuda:
        return None
    is_contiguous = parameter.is_contiguous()
    if not is_contiguous and not torch.ops.aten.is_non_overlapping_and_dense(parameter):
        return None
    placements = getattr(tensors["params"], "placements", None)
    shards = {}
    for name, tensor in tensors.items():
        if name in COUNTER_LISTS:
            continue
        shard = references.unwrap_dense(tensor)
        if (
            shard is None
            or getattr(tensor, "placements", None) != placements
            or (shard.shape, shard.device) != (parameter.shape, parameter.device)
            or not (
                shard.is_contiguous() if is_contiguous else shard.stride() == parameter.stride()
            )
            or shard.is_conj()
            or shard.is_neg()
            or shard.is_inference()
        ):
            return None
        shards[name] = shard
    return ParamTensors(tensors, shards)


def _have_overlap(tensors: Iterable[torch.Tensor]) -> bool:
    """Return whether any two of the dense `tensors` share memory."""
    # Another thread may move a storage meanwhile, so each one's address is read once.
    addresses: dict[int, int] = {}
    ranges = []
    for tensor in filter(torch.Tensor.numel, tensors):
        storage = compat.get_storage_impl(tensor.untyped_storage())
        address = addresses.setdefault(storage, references.get_block_address(tensor))
        ranges.append((address + tensor.storage_offset() * tensor.itemsize, tensor.nbytes))
    ranges.sort()
    return any(
        begin + size > next_begin for (begin, size), (next_begin, _) in itertools.pairwise(ranges)
    )


def _get_signature(param: ParamTensors) -> tuple[object, ...]:
    return tuple((each.dtype, each.device) for each in param.tensors.values())


def group_by_parameter(arguments: dict[str, Any], *, is_foreach: bool) -> list[ParamTensors] | None:
    """Group the lists in `arguments` by parameter, or return None if slicing is not exact."""
    lists = {name: value for name, value in arguments.items() if isinstance(value, list) and value}
    if (
        arguments.get("differentiable")
        # The functional API also takes tuples, which every slice would receive unsplit.
        or not all(isinstance(value, _ARGUMENT_TYPES) for value in arguments.values())
        or torch.is_inference_mode_enabled()
        or len({len(each) for each in lists.values()}) != 1
    ):
        return None
    params = []
    for tensors in zip(*lists.values(), strict=True):
        if (param := _build_param_tensors(dict(zip(lists, tensors, strict=True)))) is None:
            return None
        params.append(param)
    scalars = [
        references.unwrap_dense(each)
        for each in itertools.chain(
            (value for value in arguments.values() if isinstance(value, torch.Tensor)),
            *(lists[name] for name in lists.keys() & COUNTER_LISTS),
        )
    ]
    if any(each is None or each.numel() != 1 for each in scalars):
        return None
    shards = (shard for param in params for shard in param.shards.values())
    if _have_overlap(itertools.chain(shards, (each for each in scalars if each is not None))):
        return None
    # One tensor of a different dtype or device makes a whole list use another kernel, or fail.
    signatures = set(map(_get_signature, params))
    if len(signatures) != len({signature[0] for signature in signatures}):
        return None
    # With counters on the GPU, a list of only 0-dim parameters uses another `foreach` kernel.
    has_device_counters = any(
        params[0].tensors[name].is_cuda for name in lists.keys() & COUNTER_LISTS
    )
    if (
        is_foreach
        and has_device_counters
        and any(param.shards["params"].dim() == 0 for param in params)
    ):
        return None
    return params


def _split_parameter(
    param: ParamTensors, size: int
) -> Iterator[tuple[dict[str, torch.Tensor], int, bool]]:
    """Yield each chunk, its bytes, and whether it advances the versions of `param`'s tensors."""
    parameter = param.shards["params"]
    length = parameter.numel()
    stride = (
        max(size // parameter.itemsize // _SPLIT_ALIGNMENT_ELEMENTS, 1) * _SPLIT_ALIGNMENT_ELEMENTS
    )
    if length <= stride and parameter is param.tensors["params"]:
        yield param.tensors, param.size, False
        return
    flat = {
        name: shard.as_strided((length,), (1,)) if shard.dim() > 0 else shard
        for name, shard in param.shards.items()
    }
    for begin in range(0, max(length, 1), stride):
        is_last = begin + stride >= length
        chunk = {
            # `.data` has a version counter of its own.
            name: (each[begin : begin + stride] if length > stride else each).data
            for name, each in flat.items()
        }
        for name in param.tensors.keys() & COUNTER_LISTS:  # only the last chunk advances them
            chunk[name] = param.tensors[name] if is_last else param.tensors[name].clone()
        yield chunk, chunk["params"].nbytes, is_last


def split_into_slices(params: list[ParamTensors], size: int) -> list[Slice]:
    """Batch small parameters and split large ones, so that each list holds about `size` bytes."""
    slices: list[Slice] = []
    for param in params:
        for chunk, chunk_bytes, advances_versions in _split_parameter(param, size):
            if not slices or slices[-1].size + chunk_bytes > size:
                slices.append(Slice({name: [] for name in chunk}))
            batch = slices[-1]
            if advances_versions:
                index = len(batch.lists["params"])
                batch.originals += [(name, index, param.tensors[name]) for name in param.shards]
            for name, tensor in chunk.items():
                batch.lists[name].append(tensor)
            batch.size += chunk_bytes
    return slices
