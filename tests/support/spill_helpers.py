"""Small training runs for the spill tests, and a filler tensor that forces them to spill."""

import hashlib

import pytest
import torch

import spillway
from support.subprocesses import MIB
from workloads import spill_cost
from workloads.spill_cost import STEP_OPTIONS

WIDTH = 512
"""A layer's weight is 1 MiB."""

with_compute = pytest.mark.simulated(compute=True, memory=512 * MIB)
each_step_implementation = pytest.mark.parametrize(
    "step_options", STEP_OPTIONS.values(), ids=STEP_OPTIONS
)


def allocate_filler(free_mib):
    """Allocate all of the GPU's free memory except `free_mib`."""
    return spill_cost.allocate_filler(free_mib * MIB)


def create_model(layer_count=12, width_multiplier=8):
    """Return a model of about `layer_count + 2 * width_multiplier` MiB, in mixed tensor sizes."""
    torch.manual_seed(0)
    sizes = [WIDTH] * (layer_count + 1) + [width_multiplier * WIDTH + 3, WIDTH]
    return torch.nn.Sequential(*map(torch.nn.Linear, sizes, sizes[1:]))


def compute_loss(model, step=0):
    inputs = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(step))
    return model(inputs.cuda()).square().mean()


def train_model(model, optimizer, step_count):
    for step in range(step_count):
        compute_loss(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()


def get_optimizer_state(optimizer):
    return [v for state in optimizer.state.values() for v in state.values() if torch.is_tensor(v)]


def compute_digest(tensors):
    hasher = hashlib.sha256()
    for tensor in tensors:
        local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        assert local.isfinite().all()
        hasher.update(local.detach().cpu().flatten().view(torch.uint8).numpy())
    return hasher.hexdigest()


def get_training_state(model, optimizer):
    return [*model.parameters(), *get_optimizer_state(optimizer)]


def get_spilled_bytes(optimizer):
    return sum(
        tensor.nbytes for tensor in get_optimizer_state(optimizer) if spillway.is_on_host(tensor)
    )


def assert_same_when_constrained(*runs):
    """Each run pairs a function that trains and returns tensors with a `free_mib` that spills."""
    expected_digests = [compute_digest(run()) for run, _ in runs]
    assert spillway.stats()["peak_host_bytes"] == 0
    for (run, free_mib), expected in zip(runs, expected_digests, strict=True):
        filler = allocate_filler(free_mib)
        tensors = run()
        assert any(map(spillway.is_on_host, tensors)), run
        assert compute_digest(tensors) == expected, run
        del filler, tensors
