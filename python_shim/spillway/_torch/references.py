"""Finds the dense tensor, and the block, that hold a value's elements."""

import sys
from typing import TYPE_CHECKING

from spillway._torch import compat

if TYPE_CHECKING:
    import torch


def unwrap_dense(value: object) -> "torch.Tensor | None":
    """Return the dense strided tensor that holds the elements of `value`, or None."""
    import torch

    if type(value) is not torch.Tensor:
        distributed = sys.modules.get("torch.distributed.tensor")
        if type(value) is getattr(distributed, "DTensor", None):
            value = compat.get_local_tensor(value)
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
        return None
    return value if type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ else None


def describe_value(value: object) -> str:
    type_name = f"a {type(value).__name__}"
    return f"{type_name} on {value.device}" if hasattr(value, "device") else type_name


def get_block_address(tensor: "torch.Tensor") -> int:
    """Return the address of a dense tensor's storage. Unlike `data_ptr()`, this allows moves."""
    address: int = compat.get_data_address(tensor)
    return address
