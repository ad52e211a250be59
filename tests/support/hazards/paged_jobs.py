"""Small jobs of each kind that paging covers. Each returns a digest of its results."""

import copy
import gc
from collections.abc import Callable
from typing import Any

import torch
import transformers

import spillway
from support.hazards.common import MIB, compute_digest, limit_memory

_VOCABULARY_SIZE = 512


def _create_model(model_type: str = "llama", **options: Any) -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 6} | options
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=_VOCABULARY_SIZE,
        num_attention_heads=4,
        num_key_value_heads=4,
        **sizes,
    )
    # Fused attention's backward pass is not deterministic.
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return model.to("cuda")


def _create_tokens(step: int, length: int = 48) -> torch.Tensor:
    generator = torch.Generator().manual_seed(step)
    return torch.randint(_VOCABULARY_SIZE, (2, length), generator=generator).cuda()


def _train(model: Any, optimizer: torch.optim.Optimizer, step_count: int = 4) -> str:
    for step in range(step_count):
        tokens = _create_tokens(step)
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return compute_digest(model.parameters())


class _SignMomentum(torch.optim.Optimizer):
    def __init__(self, parameters: Any) -> None:
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                state = self.state[parameter]
                state["sum"] = state.get("sum", 0) + parameter.grad
                parameter.sub_(state["sum"].sign(), alpha=1e-3)


def train_with_accumulation() -> str:
    """With autocast, clipping, an EMA copy, evaluation, and lengths that change in every batch."""
    model = _create_model()
    average = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters())
    losses = []
    for step in range(6):
        tokens = _create_tokens(step, 8 + step * 37 % 24)
        with torch.autocast("cuda", torch.bfloat16):
            model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        if step % 2 == 1:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                torch._foreach_lerp_([*average.parameters()], [*model.parameters()], 0.1)
                losses.append(average(input_ids=tokens, labels=tokens).loss)
    return compute_digest([*model.parameters(), *losses])


def train_with_reentrant_checkpointing() -> str:
    model = _create_model()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    return _train(model, torch.optim.AdamW(model.parameters(), fused=True))


def train_lora() -> str:
    import peft

    model = _create_model(num_hidden_layers=12)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["up_proj"]))
    return _train(
        model, torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
    )


def train_routed_experts() -> str:
    options = {"num_local_experts": 4, "num_experts_per_tok": 1, "intermediate_size": 512}
    model = _create_model("mixtral", experts_implementation="eager", **options)
    return _train(model, _SignMomentum(model.parameters()))


def train_compiled() -> str:
    model = _create_model()
    for layer in model.model.layers:
        layer.mlp.compile(backend="aot_eager")
    return _train(model, torch.optim.SGD(model.parameters(), momentum=0.9))


def generate_text() -> str:
    model = _create_model(num_hidden_layers=12).eval()
    result = model.generate(
        _create_tokens(0, 96), max_new_tokens=5, output_logits=True, return_dict_in_generate=True
    )
    return compute_digest([result.sequences, *result.logits])


def denoise_images() -> str:
    import diffusers

    torch.manual_seed(0)
    model = diffusers.UNet2DModel(16, block_out_channels=(64, 128, 192, 256)).to("cuda")
    images = torch.randn(1, 3, 16, 16).cuda()
    with torch.inference_mode():
        for timestep in range(3):
            images = images - model(images, timestep).sample
    return compute_digest([images])


def run_in_a_third(job: Callable[[], str], needed_mib: int) -> tuple[str, int]:
    """Return the digest, and the peak in MiB. `needed_mib` is the peak with no limit."""
    gc.collect()
    # cuBLAS takes up to 33 MiB for each thread on a real GPU, and that cannot move.
    torch.ones(8, 8, device="cuda", requires_grad=True).matrix_power(2).sum().backward()
    baseline_bytes = torch.cuda.memory_allocated()
    limit_memory(baseline_bytes / MIB + needed_mib / 3)
    digest = job()
    is_paged = spillway.stats()["active"]
    return digest, 0 if is_paged else (torch.cuda.max_memory_allocated() - baseline_bytes) // MIB
