"""Jobs give native results bit for bit while their tensors are paged."""

import importlib.util

import pytest
import torch

from support.hazards import bypasses
from support.hazards.common import MIB, run_under_both

pytestmark = pytest.mark.gpu(compute=True, memory=1024 * MIB)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "needed_mib"),
    [
        ("train_with_accumulation", 250),
        ("train_with_reentrant_checkpointing", 170),
        pytest.param("train_lora", 90, marks=pytest.mark.smoke),
        ("train_routed_experts", 135),
        pytest.param("train_compiled", 125, marks=pytest.mark.smoke),
        pytest.param("generate_text", 90, marks=pytest.mark.smoke),
        ("denoise_images", 90),
    ],
)
def test_a_job_in_a_third_of_its_memory(name, needed_mib, findings):
    from support.hazards import paged_jobs

    library = {"train_lora": "peft", "denoise_images": "diffusers"}.get(name, "torch")
    if importlib.util.find_spec(library) is None:
        findings["not run"] = f"{library} is not installed"
        return
    job = getattr(paged_jobs, name)
    (expected, peak_mib), (actual, _), stats = run_under_both(
        paged_jobs.run_in_a_third, job, needed_mib
    )
    findings |= {"peak MiB": peak_mib, **stats}
    assert actual == expected
    assert peak_mib >= needed_mib
    assert stats["moved_to_device_bytes"] > needed_mib * MIB
    assert stats["overflowed_bytes"] < stats["moved_to_device_bytes"] / 4


@pytest.mark.smoke
@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "arguments"),
    [
        (bypasses.write_in_place, ["fill_in_place"]),
        (bypasses.allocate_after_reading_an_address, []),
        (bypasses.cache_addresses_while_paging, []),
    ],
)
def test_an_extension(program, arguments, compare_program):
    assert compare_program(program, *arguments)[1]["moved_to_device_bytes"] > 200 * MIB


def test_an_extension_that_only_the_materializer_reveals(compare_program):
    # Before 2.13, Spillway recognizes such an extension by its type check, which this one lacks.
    name = "fill_without_pybind" if torch.__version__ >= "2.13" else "fill_in_place"
    assert compare_program(bypasses.write_in_place, name)[1]["moved_to_device_bytes"] > 200 * MIB


@pytest.mark.parametrize(
    "program",
    [
        bypasses.keep_weights_on_ctx,
        bypasses.change_storages,
        bypasses.save_tied_weights,
        bypasses.write_in_torchscript,
        bypasses.record_the_stream_that_fetches,
    ],
)
def test_python_code_that_bypasses_autograd_or_the_dispatcher(program, compare_program):
    assert compare_program(program)[1]["moved_to_device_bytes"] > 100 * MIB
