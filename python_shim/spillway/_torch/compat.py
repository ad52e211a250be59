"""Every private PyTorch name that the package uses, and the features that depend on each.

`probe_all_features` runs as CUDA starts, and logs a warning for each feature that lacks a name.
Importing this module does not import PyTorch: a name is resolved when it is first used.
"""

import ctypes
import enum
import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from spillway import _native


class Feature(enum.Enum):
    """Each value states what is lost without the feature."""

    OPTIMIZER_TRACKING = "optimizers are not detected, so spill:auto will spill only for a model"
    EARLY_OPTIMIZERS = "an optimizer created before CUDA starts will not enable spill:auto"
    OPTIMIZER_POLICY = "optimizer steps will not be sliced, and movable: will have no effect"
    SLICING = "optimizer steps that use a missing update function will not be sliced"
    TENSOR_MOVES = "no tensor will move between the device and the host"
    BLOCK_ADDRESSES = (
        "is_on_host, mark_spillable and mark_immovable will fail, and out-of-memory messages "
        "will omit the optimizer state"
    )
    DTENSORS = "optimizer steps on DTensors will not be sliced"
    TRAINING_PHASE = "out-of-memory messages may name the wrong training phase"
    WORKSPACE_RELEASE = "cuBLAS workspaces that overflow will stay on the host"
    PLUGGABLE_ALLOCATOR = "CUDAPluggableAllocator will not install Spillway's full allocator"
    TENSOR_SHARING = "a process must call spillway.install() before it receives a CUDA tensor"
    RECORDING = "recording and spillway.report() will not work"
    REPLAY = "`spillway replay` will not work"


_requirements: dict[Feature, list["_Requirement"]] = {feature: [] for feature in Feature}


class _Requirement:
    """A name that `features` need. A release of PyTorch older than `since` may lack it."""

    def __init__(self, name: str, features: tuple[Feature, ...], since: tuple[int, int]) -> None:
        self.name = name
        self._since = since
        for feature in features:
            _requirements[feature].append(self)

    def get(self) -> Any:
        raise NotImplementedError

    def exists(self) -> bool:
        try:
            self.get()
        except (AttributeError, ImportError, OSError):
            return False
        return True

    def is_missing(self) -> bool:
        if self.exists():
            return False
        major, minor, *_ = sys.modules["torch"].__version__.split(".")
        return (int(major), int(minor)) >= self._since


class PrivateName(_Requirement):
    """An attribute, written `module:name` or `module:Class.name`. Calls are forwarded to it."""

    def __init__(self, path: str, *features: Feature, since: tuple[int, int] = (0, 0)) -> None:
        super().__init__(path.replace(":", "."), features, since)
        self._module, _, attributes = path.partition(":")
        *self._classes, self.attribute = attributes.split(".")

    @functools.cached_property
    def _owner(self) -> Any:
        return functools.reduce(getattr, self._classes, importlib.import_module(self._module))

    def get(self) -> Any:
        return getattr(self._owner, self.attribute)

    def replace(self, value: object) -> None:
        setattr(self._owner, self.attribute, value)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return getattr(self._owner, self.attribute)(*args, **kwargs)


class _CudaSymbol(_Requirement):
    """A C++ function of libtorch_cuda.so, by its mangled name."""

    def __init__(self, symbol: str, feature: Feature, since: tuple[int, int] = (0, 0)) -> None:
        super().__init__(symbol, (feature,), since)

    def get(self) -> Any:
        return _load_torch_cuda()[self.name]


class _StepFlag(_Requirement):
    """The attribute that PyTorch sets on an optimizer class's `step` for its first instance."""

    def __init__(self) -> None:
        super().__init__("torch.optim.Optimizer.step.hooked", (Feature.EARLY_OPTIMIZERS,), (0, 0))

    def exists(self) -> bool:
        # There may be no instance yet, so inspect the function that sets the flag.
        patch = getattr(sys.modules["torch"].optim.Optimizer, "_patch_step_function", None)
        return "hooked" in getattr(getattr(patch, "__code__", None), "co_names", ())

    def is_set(self, step: object) -> bool:
        return hasattr(step, "hooked")


@functools.cache
def _load_torch_cuda() -> ctypes.CDLL:
    return ctypes.CDLL("libtorch_cuda.so", os.RTLD_NOLOAD)


def _declare_getter(path: str, *features: Feature) -> Callable[[Any], Any]:
    """Declare a class's attribute, and return a function that reads it from an instance."""
    attribute = PrivateName(path, *features).attribute
    return lambda instance: getattr(instance, attribute)


@functools.cache
def _warn_missing(feature: Feature, names: str) -> None:
    version = sys.modules["torch"].__version__
    _native.log_warning(feature.value, f"PyTorch {version} has no {names}")


@functools.cache
def probe_feature(feature: Feature) -> bool:
    """Return whether PyTorch has every name that `feature` needs. If not, warn once."""
    missing = [each.name for each in _requirements[feature] if each.is_missing()]
    if missing:
        _warn_missing(feature, ", ".join(missing))
    return not missing


def probe_all_features() -> None:
    for feature in Feature:
        probe_feature(feature)


_MOVES, _POLICY = Feature.TENSOR_MOVES, Feature.OPTIMIZER_POLICY

# ---- Tensors and storages ----

get_data_address = PrivateName("torch._C:_data_address", Feature.BLOCK_ADDRESSES, _POLICY, _MOVES)
get_storage_impl = _declare_getter("torch:UntypedStorage._cdata", _POLICY, _MOVES)
get_tensor_impl = _declare_getter("torch:Tensor._cdata", _MOVES)
get_version = _declare_getter("torch:Tensor._version", _POLICY)


def get_local_tensor(dtensor: object) -> object:
    """Return the shard of a DTensor, or None. Probed on use, since DTensor is slow to import."""
    shard = getattr(dtensor, "_local_tensor", None)
    if shard is None:
        _warn_missing(Feature.DTENSORS, "torch.distributed.tensor.DTensor._local_tensor")
    return shard


# ---- The functions that return a tensor's address, by the adapter's name for their hook ----

tensor_base_class = PrivateName("torch._C:TensorBase", _MOVES)
disable_torch_dispatch = PrivateName("torch._C:_DisableTorchDispatch", _MOVES)
disable_torch_function = PrivateName("torch._C:DisableTorchFunction", _MOVES)
ADDRESS_METHODS = {
    "Tensor.data_ptr": PrivateName("torch._C:TensorBase.data_ptr", _MOVES),
    "UntypedStorage.data_ptr": PrivateName("torch._C:StorageBase.data_ptr", _MOVES),
    "Tensor.const_data_ptr": PrivateName(
        "torch._C:TensorBase.const_data_ptr", _MOVES, since=(2, 16)
    ),
}
DLPACK_FUNCTIONS = {
    name: PrivateName(f"torch._C:{name}", _MOVES) for name in ("_to_dlpack", "_to_dlpack_versioned")
}
DLPACK_EXCHANGE_APIS = {
    name: PrivateName(f"torch._C:{name}", _MOVES, since=(2, 16))
    for name in ("_dlpack_exchange_api", "_const_dlpack_exchange_api")
}

# ---- Optimizers ----

disable_dynamo = PrivateName("torch._compile:_disable_dynamo", Feature.OPTIMIZER_TRACKING)
"""Unlike `torch.compiler.disable`, it defers the slow import of Dynamo until the first call."""
step_flag = _StepFlag()
_step_code = PrivateName("torch.optim:Optimizer._optimizer_step_code", _POLICY)

_UPDATE_KINDS = {
    **dict.fromkeys(("adagrad", "adam", "sgd"), ("single_tensor", "multi_tensor", "fused")),
    **dict.fromkeys(
        ("adadelta", "adamax", "asgd", "nadam", "radam", "rmsprop", "rprop"),
        ("single_tensor", "multi_tensor"),
    ),
}
UPDATE_FUNCTIONS = [
    (kind, PrivateName(f"torch.optim.{algorithm}:_{kind}_{algorithm}", Feature.SLICING))
    for algorithm, kinds in _UPDATE_KINDS.items()
    for kind in kinds
]
"""The elementwise update functions of `torch.optim`, each with its kind."""

init_group = PrivateName("torch.optim:Adam._init_group", Feature.TRAINING_PHASE)
run_backward = PrivateName("torch.autograd.graph:_engine_run_backward", Feature.TRAINING_PHASE)


def call_after_each_step(callback: Callable[[Any], None]) -> None:
    """Call `callback(optimizer)` after each step, and before the step's post-hooks."""
    original = _step_code.get()

    def _optimizer_step_code(self: Any) -> None:  # the profiler reads `self`
        original(self)
        callback(self)

    _step_code.replace(_optimizer_step_code)


# ---- The allocator ----

create_pluggable_allocator = PrivateName(
    "torch._C:_cuda_customAllocator", Feature.PLUGGABLE_ALLOCATOR
)
change_current_allocator = PrivateName(
    "torch._C:_cuda_changeCurrentAllocator", Feature.PLUGGABLE_ALLOCATOR
)
rebuild_cuda_tensor = PrivateName(
    "torch.multiprocessing.reductions:rebuild_cuda_tensor", Feature.TENSOR_SHARING
)
set_allocator_settings = PrivateName("torch._C:_accelerator_setAllocatorSettings", Feature.REPLAY)
clear_all_workspaces = _CudaSymbol(
    "_ZN2at4cuda21clearCublasWorkspacesEv", Feature.WORKSPACE_RELEASE
)
clear_stream_workspaces = _CudaSymbol(
    "_ZN2at4cuda30clearCublasWorkspacesForStreamEP11CUstream_st", Feature.WORKSPACE_RELEASE, (2, 12)
)

# ---- Memory history ----

attach_oom_observer = PrivateName("torch._C:_cuda_attach_out_of_memory_observer", Feature.RECORDING)
record_memory_history = PrivateName("torch.cuda.memory:_record_memory_history", Feature.RECORDING)
take_snapshot = PrivateName("torch.cuda.memory:_snapshot", Feature.RECORDING)
_memory_snapshot = PrivateName("torch._C:_cuda_memorySnapshot", Feature.RECORDING)
_queued_calls = PrivateName("torch.cuda:_queued_calls", Feature.RECORDING)


def take_pool_snapshot(pool_id: tuple[int, int]) -> Any:
    """Return the snapshot, with traces, of one pool."""
    # PyTorch 2.11 releases a reference that it only borrowed. An extra reference is harmless.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(pool_id[0]))
    return _memory_snapshot((*pool_id, True))


def call_after_cuda_init(function: Callable[[], None]) -> None:
    """For use while CUDA starts, when `_lazy_call` would wait for a lock that this thread holds."""
    _queued_calls.get().append((function, []))
