"""Training frameworks on a GPU that forces spilling. The distributed ones run as one rank."""

import functools
import gc
import os

import pytest
import torch

import spillway
from support.spill_helpers import (
    WIDTH,
    allocate_filler,
    assert_same_when_constrained,
    create_model,
    get_optimizer_state,
    get_training_state,
    train_model,
    with_compute,
)
from support.subprocesses import MIB


def _init_single_rank(directory):
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    torch.distributed.init_process_group("gloo", f"file://{directory}/store", rank=0, world_size=1)


def _create_inputs(row_count):
    return torch.randn(row_count, WIDTH, generator=torch.Generator().manual_seed(0))


@with_compute
@pytest.mark.slow
def test_the_hugging_face_trainer_and_its_resume(tmp_path):
    import transformers

    def run_training():
        config = transformers.LlamaConfig(
            vocab_size=4000, hidden_size=256, intermediate_size=1024, num_hidden_layers=4
        )
        data = [{"input_ids": row, "labels": row} for row in torch.arange(256).view(16, 16)]
        for steps in (2, 4):
            trainer = None
            gc.collect()
            transformers.set_seed(0)
            arguments = transformers.TrainingArguments(
                tmp_path, per_device_train_batch_size=2, max_steps=steps, save_steps=2
            )
            model = transformers.LlamaForCausalLM(config)
            trainer = transformers.Trainer(model, arguments, train_dataset=data)
            trainer.train(resume_from_checkpoint=steps == 4 and str(tmp_path / "checkpoint-2"))
        return get_training_state(model, trainer.optimizer)

    assert_same_when_constrained((run_training, 84))


def _train_with_accelerate(batch_size=8, steps=4):
    import accelerate

    accelerator = accelerate.Accelerator(gradient_accumulation_steps=2)
    model = create_model()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    for _ in range(steps):
        with accelerator.accumulate(model):
            accelerator.backward(model(_create_inputs(batch_size).cuda()).square().mean())
            optimizer.step()
            optimizer.zero_grad()
    return get_training_state(model, optimizer)


@with_compute
def test_accelerate():
    assert_same_when_constrained((_train_with_accelerate, 96))


@pytest.mark.simulated(memory=96 * MIB)
def test_accelerates_batch_size_finder_selects_a_size_that_trains():
    import accelerate

    @accelerate.find_executable_batch_size(
        starting_batch_size=4096, reduce_batch_size_fn=lambda: sizes[-1] // 2
    )
    def try_batch_size(batch_size):
        sizes.append(batch_size)
        _train_with_accelerate(batch_size, steps=4)

    sizes = []
    try_batch_size()
    assert 64 <= sizes[-1] < 4096
    gc.collect()
    _train_with_accelerate(sizes[-1], steps=16)


def _create_lightning_job(batch_size, **options):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = create_model()
            self.batch_size = batch_size

        def train_dataloader(self):
            return torch.utils.data.DataLoader(_create_inputs(1 << 14), self.batch_size)

        def training_step(self, rows):
            return self.model(rows).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    output_options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return Module(), lightning.Trainer(accelerator="cuda", devices=1, **output_options, **options)


@with_compute
def test_lightning():
    import lightning

    def run_training():
        tensors = []

        class StateCollector(lightning.Callback):
            def on_train_end(self, trainer, module):  # before it moves everything to the CPU
                tensors.extend(
                    t.detach() for t in get_training_state(module, trainer.optimizers[0])
                )

        module, trainer = _create_lightning_job(8, max_steps=3, callbacks=StateCollector())
        trainer.fit(module)
        return tensors

    assert_same_when_constrained((run_training, 96))


@pytest.mark.simulated(memory=256 * MIB)
def test_lightnings_batch_size_finder_selects_a_size_that_trains(tmp_path):
    from lightning.pytorch.tuner import Tuner

    module, trainer = _create_lightning_job(8, max_steps=8, default_root_dir=tmp_path)
    assert 64 <= Tuner(trainer).scale_batch_size(module, init_val=64) < 8192
    assert spillway.stats()["overflowed_bytes"] == 0
    trainer.fit(module)
    assert trainer.global_step == 8

    filler = allocate_filler(free_mib=96)
    _train_with_accelerate()
    assert spillway.stats()["overflowed_bytes"] > 0, "overflow is still disabled after the search"
    del filler


def _train_wrapped(wrap):
    model = wrap(create_model().cuda())
    optimizer = torch.optim.AdamW(model.parameters())
    train_model(model, optimizer, 3)
    return get_training_state(model, optimizer)


def _apply_fsdp2(model):
    for module in (*model, model):
        torch.distributed.fsdp.fully_shard(module)
    return model


@with_compute
@pytest.mark.slow
def test_ddp_and_both_fsdps(tmp_path):
    from torch.distributed import fsdp

    _init_single_rank(tmp_path)
    fsdp1 = functools.partial(
        fsdp.FullyShardedDataParallel,
        auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy({torch.nn.Linear}),
    )
    assert_same_when_constrained(
        (functools.partial(_train_wrapped, torch.nn.parallel.DistributedDataParallel), 124),
        (functools.partial(_train_wrapped, fsdp1), 96),
        (functools.partial(_train_wrapped, _apply_fsdp2), 108),
    )


@with_compute
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.slow
def test_deepspeed(tmp_path, stage):
    import deepspeed

    _init_single_rank(tmp_path)

    def run_training():
        model = create_model()
        buckets = {"reduce_bucket_size": 1 << 19, "sub_group_size": 1 << 21}
        config = {
            "train_micro_batch_size_per_gpu": 8,
            "bf16": {"enabled": True},
            "zero_optimization": {"stage": stage, **buckets},
            "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}},
        }
        engine, *_ = deepspeed.initialize(
            model=model, model_parameters=model.parameters(), config=config
        )
        for _ in range(3):
            engine.backward(engine(_create_inputs(8).bfloat16().cuda()).float().square().mean())
            engine.step()
        inner = engine.optimizer.optimizer
        tensors = [*inner.state, *get_optimizer_state(inner)]
        engine.destroy()
        return tensors

    assert_same_when_constrained((run_training, 72))
