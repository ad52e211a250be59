"""Runs one job with one offloading tool, and prints its warm step time as JSON."""

import contextlib
import gc
import json
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from offloading.jobs import JOBS, SEQUENCE_LENGTH, Job

_WARM_UP_STEP_COUNT = 4
_TIMED_STEP_COUNT = 2
_GPU = torch.device("cuda", 0)


def _apply_cpu_offload(model: Any) -> None:
    import accelerate

    accelerate.cpu_offload(model, _GPU)


def _apply_group_offloading(model: Any) -> None:
    from diffusers.hooks.group_offloading import apply_group_offloading

    apply_group_offloading(
        model, _GPU, offload_type="leaf_level", use_stream=True, record_stream=True
    )


_WEIGHT_OFFLOADERS = {
    "cpu_offload": _apply_cpu_offload,
    "group_offloading": _apply_group_offloading,
}


def create_model(job: Job, tool: str) -> Any:
    config = AutoConfig.for_model("llama", use_cache=False, **job.model_config)
    # No value affects the time, so the weights are not initialized.
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu" if tool in _WEIGHT_OFFLOADERS else _GPU)
    model.tie_weights()
    model.requires_grad_(job.mode == "full").train(job.mode != "forward")
    if job.is_checkpointed:
        model.gradient_checkpointing_enable()
    if tool in _WEIGHT_OFFLOADERS:
        _WEIGHT_OFFLOADERS[tool](model)
    if job.mode == "lora":
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=16), autocast_adapter_dtype=False)
        # peft creates an adapter where its base layer is, which may be the host.
        for name, module in model.named_modules():
            if name.endswith(("lora_A", "lora_B")):
                module.to_empty(device=_GPU)
    return model


def create_step(job: Job, tool: str, model: Any) -> Callable[[], torch.Tensor]:
    """Return a function that runs one step, and returns a scalar that depends on all of it."""
    tokens = torch.arange(job.batch_size * SEQUENCE_LENGTH, device=_GPU).view(job.batch_size, -1)

    @torch.no_grad()
    def run_forward() -> Any:
        return model(input_ids=tokens).logits[:, -1].sum()

    if job.mode == "forward":
        return run_forward
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, fused=True)

    def train() -> Any:
        with contextlib.ExitStack() as stack:
            if tool == "save_on_cpu":
                stack.enter_context(torch.autograd.graph.save_on_cpu(pin_memory=True))
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return train


def time_step(run_step: Callable[[], object]) -> float:
    """Return the milliseconds until the GPU is idle again."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    run_step()
    torch.cuda.synchronize()  # a tool may leave copies on other streams
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def measure_job(job: Job, tool: str) -> dict[str, float]:
    gc.collect()  # an earlier job's model
    torch.cuda.reset_peak_memory_stats()
    run_step = create_step(job, tool, create_model(job, tool))
    times = [time_step(run_step) for _ in range(_WARM_UP_STEP_COUNT + _TIMED_STEP_COUNT)]
    step_ms = statistics.fmean(times[_WARM_UP_STEP_COUNT:])
    return {"step_ms": round(step_ms, 2), "peak_bytes": torch.cuda.max_memory_allocated()}


def main() -> None:
    job_name, tool = sys.argv[1:]
    try:
        print(json.dumps(measure_job(JOBS[job_name], tool)))
    except torch.OutOfMemoryError:
        print(json.dumps(None))


if __name__ == "__main__":
    main()
