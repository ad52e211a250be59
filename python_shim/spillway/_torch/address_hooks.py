"""Finds the C function pointers of PyTorch's bindings that the adapter replaces with hooks.

The hooks record which addresses Python code has read, and which Python tensors exist.
"""

import ctypes
import functools
from collections.abc import Iterator
from typing import Any

import torch

from spillway import _native
from spillway._torch import compat

_WORD_SIZE = ctypes.sizeof(ctypes.c_void_p)
# Offsets in words, in builds of CPython with a GIL.
_HEAD_WORDS = 2
_METHOD_DESCRIPTOR_DEFINITION = 5
_TP_DEALLOC, _TP_ALLOC = 6, 38
_DLPACK_MANAGED_TENSOR_FROM_PY_OBJECT = 3
# From typeslots.h and methodobject.h.
_PY_TP_ALLOC, _PY_TP_DEALLOC = 47, 52
_METH_NOARGS, _METH_KEYWORDS = 4, 3


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("function", ctypes.c_void_p), ("flags", ctypes.c_int))


def _read_word(address: int, index: int) -> int:
    return ctypes.c_size_t.from_address(address + index * _WORD_SIZE).value


def _call_python_api(name: str, *arguments: object) -> int:
    function = ctypes.pythonapi[name]  # a copy, so that `restype` is not shared
    function.restype = ctypes.c_size_t
    return int(function(*arguments))


def _check_layout(condition: bool, subject: str) -> None:
    if not condition:
        raise RuntimeError(f"{subject} does not have the expected layout")


def _find_function_slot(function: Any, index: int, flags: int) -> int:
    _check_layout(type(function) in (type(list.append), type(len)), repr(function))
    definition = _MethodDefinition.from_address(_read_word(id(function), index))
    _check_layout(definition.flags == flags, repr(function))
    return ctypes.addressof(definition) + _MethodDefinition.function.offset


def _find_type_slot(python_type: type, index: int, slot_id: int) -> int:
    expected = _call_python_api("PyType_GetSlot", ctypes.py_object(python_type), slot_id)
    _check_layout(_read_word(id(python_type), index) == expected, repr(python_type))
    return id(python_type) + index * _WORD_SIZE


def find_slots() -> Iterator[tuple[str, int]]:
    """Yield each hook's name and the address of the function pointer that it replaces."""
    has_gil = object.__basicsize__ == _HEAD_WORDS * _WORD_SIZE
    _check_layout(has_gil, "a free-threaded Python's object")
    with compat.disable_torch_dispatch(), compat.disable_torch_function():
        for sample, get_impl in (
            (torch.empty(0, device="cpu"), compat.get_tensor_impl),
            (torch.UntypedStorage(device="cpu"), compat.get_storage_impl),
        ):
            has_impl = _read_word(id(sample), _HEAD_WORDS) == get_impl(sample)
            _check_layout(has_impl, repr(type(sample)))

    for name, method in compat.ADDRESS_METHODS.items():
        if method.exists():
            slot = _find_function_slot(method.get(), _METHOD_DESCRIPTOR_DEFINITION, _METH_NOARGS)
            yield name, slot
    for name, function in compat.DLPACK_FUNCTIONS.items():
        yield name, _find_function_slot(function.get(), _HEAD_WORDS, _METH_KEYWORDS)
    for name, get_capsule in compat.DLPACK_EXCHANGE_APIS.items():
        if get_capsule.exists():
            capsule = ctypes.py_object(get_capsule())
            table = _call_python_api("PyCapsule_GetPointer", capsule, b"dlpack_exchange_api")
            _check_layout(ctypes.c_uint32.from_address(table).value == 1, f"{name}'s table")
            yield name, table + _DLPACK_MANAGED_TENSOR_FROM_PY_OBJECT * _WORD_SIZE
    tensor_base = compat.tensor_base_class.get()
    yield "TensorBase.tp_dealloc", _find_type_slot(tensor_base, _TP_DEALLOC, _PY_TP_DEALLOC)
    for python_type in (torch.Tensor, torch.nn.Parameter):
        yield (
            f"{python_type.__name__}.tp_alloc",
            _find_type_slot(python_type, _TP_ALLOC, _PY_TP_ALLOC),
        )


@functools.cache
def install_hooks() -> bool:
    """Install all the hooks or, with a warning, none. Return whether they are installed."""
    if not compat.probe_feature(compat.Feature.TENSOR_MOVES):
        return False
    try:
        slots = list(find_slots())
    except (AttributeError, RuntimeError, ValueError) as error:
        summary = "no tensor will move, because address reads cannot be intercepted"
        _native.log_warning(summary, str(error))
        return False
    tensor_type = compat.tensor_base_class.get()
    return all(_native.install_hook(name, slot, tensor_type) for name, slot in slots)
