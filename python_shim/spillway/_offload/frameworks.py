"""Recognizes the functions of other libraries that affect whether a job may spill."""

from spillway import _frames

_INCREASING_SEARCHES = {
    ("lightning.pytorch.tuner.batch_size_scaling", "_scale_batch_size"),
    ("pytorch_lightning.tuner.batch_size_scaling", "_scale_batch_size"),
}
_DECREASING_SEARCHES = {("accelerate.utils.memory", "decorator")}
_MODEL_LOADERS = {
    ("diffusers.models.modeling_utils", "from_pretrained"),
    ("safetensors.torch", "load_file"),
    ("torch.nn.modules.module", "_apply"),
    ("torch.serialization", "load"),
    ("transformers.modeling_utils", "from_pretrained"),
}


def _is_any_running(functions: set[tuple[str, str]]) -> bool:
    """Return whether any thread is in one of `functions`, each given as (module, name)."""
    names = {name for _, name in functions}
    return any(
        (_frames.get_module_name(frame), frame.f_code.co_name) in functions
        for frame in _frames.walk_all_stacks()
        if frame.f_code.co_name in names
    )


def is_increasing_batch_size() -> bool:
    """Return whether a search is raising the batch size until it runs out of memory."""
    return _is_any_running(_INCREASING_SEARCHES)


def is_decreasing_batch_size() -> bool:
    """Return whether a search is lowering the batch size until it fits."""
    return _is_any_running(_DECREASING_SEARCHES)


def is_loading_model() -> bool:
    return _is_any_running(_MODEL_LOADERS)
