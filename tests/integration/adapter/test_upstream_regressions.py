"""Regression tests for bugs of other allocators, each named after its public issue."""

import concurrent.futures
import ctypes
import os

import pytest
import torch

import spillway
from support.subprocesses import (
    GIB,
    MIB,
    allocate_bytes,
    create_environment,
    get_log_lines,
    run_python,
)

_BACKEND = "import torch; torch.ones(8, device='cuda'); print(torch.cuda.get_allocator_backend())"


def _get_control():
    from simulated_gpu import control

    return control


@pytest.mark.simulated(check=True)
def test_vllm_52951_a_new_stream_for_each_call_strands_nothing():
    for _ in range(24):
        with torch.cuda.stream(torch.cuda.Stream()):
            allocate_bytes(2 * GIB).zero_()
        torch.cuda.synchronize()
    assert torch.cuda.max_memory_reserved() == 2 * GIB


@pytest.mark.simulated(check=True, memory=GIB)
def test_pytorch_191302_frees_that_wait_on_a_stream_are_searched_before_failing():
    block = allocate_bytes(900 * MIB)
    with torch.cuda.stream(side_stream := torch.cuda.Stream()):
        block.zero_()
    block.record_stream(side_stream)
    del block
    assert spillway.stats()["waiting_bytes"] == 900 * MIB
    allocate_bytes(900 * MIB).zero_()


@pytest.mark.parametrize("variable", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_pytorch_123548_native_tuning_flags_are_harmless(variable):
    script = """
        import torch
        for size in range(100, 300, 7):
            torch.empty(size << 20, dtype=torch.int8, device="cuda")
        print(torch.cuda.get_allocator_backend(), torch.cuda.max_memory_reserved() >> 20)
        torch._C._accelerator_setAllocatorSettings("backend:native,expandable_segments:True")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            torch.ones(8, device="cuda")
        graph.replay()
    """
    flags = "max_split_size_mb:32,garbage_collection_threshold:0.6,roundup_power2_divisions:2"
    env = create_environment(env={variable: f"{flags},expandable_segments:True,backend:native"})
    assert run_python(script, env).stdout == "spillway 296\n"


@pytest.mark.simulated(compute=True, memory=256 * MIB)
def test_pytorch_188008_a_mapping_that_fails_halfway_is_rolled_back():
    live_tensor = torch.ones(MIB, device="cuda")
    for entry in ("cuMemCreate", "cuMemMap", "cuMemSetAccess"):
        _get_control().inject_failure(
            entry, _get_control().OUT_OF_MEMORY, skip=entry != "cuMemSetAccess", count=99
        )
        with pytest.raises(torch.OutOfMemoryError):
            allocate_bytes(200 * MIB)
        _get_control().inject_failure(entry, 0, count=0)
        assert allocate_bytes(200 * MIB).fill_(1)[-1] + live_tensor[-1] == 2
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == _get_control().get_used_bytes() == live_tensor.nbytes


@pytest.mark.simulated(check=True, gpus=2)
def test_pytorch_196258_empty_cache_waits_for_a_peer_that_uses_the_pages():
    block = allocate_bytes(64 * MIB, "cuda:1")
    block.copy_(allocate_bytes(64 * MIB, "cuda:0"))  # runs on GPU 0's stream
    del block
    torch.cuda.empty_cache()
    assert _get_control().get_used_bytes(1) == 0


@pytest.mark.simulated(compute=True)
def test_pytorch_165685_sending_a_tensor_needs_no_ptrace_permission():
    # For a non-dumpable process, pidfd_getfd and /proc/PID/fd require CAP_SYS_PTRACE.
    assert ctypes.CDLL(None).prctl(4, 0) == 0  # PR_SET_DUMPABLE
    tensor = torch.full((2,), 7, dtype=torch.uint8, device="cuda")
    script = f"""
        import ctypes, os, torch
        header, capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(header, capabilities) == 0
        assert not os.access("/proc/{os.getpid()}/fd/0", os.R_OK)
        torch.cuda.init()
        print(torch.UntypedStorage._new_shared_cuda(*{tensor.untyped_storage()._share_cuda_()}).tolist())
    """
    assert run_python(script, os.environ).stdout == "[7, 7]\n"


def _create_custom_allocator_pool(segments):
    runtime = ctypes.CDLL(None)

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)
    def allocate_segment(size):
        if runtime.cudaMalloc(ctypes.byref(address := ctypes.c_void_p()), ctypes.c_size_t(size)):
            runtime.cudaGetLastError()
            return None
        segments[address.value] = size
        return address.value

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def free_segment(address):
        del segments[address]
        runtime.cudaFree(ctypes.c_void_p(address))

    functions = (allocate_segment, free_segment)
    addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
    return torch.cuda.MemPool(torch._C._cuda_customAllocator(*addresses)), functions


@pytest.mark.simulated
def test_pytorch_147851_a_pool_uses_its_custom_allocator():
    allocate_bytes(GIB)
    pool, _functions = _create_custom_allocator_pool(segments := {})
    with torch.cuda.use_mem_pool(pool):
        weights = allocate_bytes(100 * MIB)
    assert segments == {weights.data_ptr(): 100 * MIB}
    assert [segment["address"] for segment in pool.snapshot()] == [weights.data_ptr()]
    del weights, pool
    assert segments == {}


@pytest.mark.simulated
def test_pytorch_159674_freed_memory_is_reclaimed_while_a_pool_is_active():
    pool, _functions = _create_custom_allocator_pool(segments := {})
    allocate_bytes(60 * GIB)
    with torch.cuda.use_mem_pool(pool):
        allocate_bytes(60 * GIB)
        allocate_bytes(70 * GIB)
    assert list(segments.values()) == [70 * GIB]
    assert pool.use_count() == 1
    del pool
    assert segments == {}


@pytest.mark.parametrize(
    ("entry", "failure_count", "backend"),
    [
        ("cuMemSetAccess", 2, "spillway"),
        ("cuMemAddressReserve", 12, "spillway"),
        ("cuMemCreate", 99, "native"),
        ("cuMemAddressReserve", 999, "native"),
    ],
)
def test_pytorch_192330_a_failed_driver_call_is_retried_or_logged(entry, failure_count, backend):
    preamble = "from simulated_gpu import control\n"
    preamble += f"control.inject_failure({entry!r}, 801, count={failure_count})\n"
    child = run_python(
        preamble + _BACKEND + "; print(torch.cuda.max_memory_allocated())", create_environment()
    )
    assert child.stdout.split() == [backend, "512"]
    messages = [line for line in get_log_lines(child) if "stepped aside" in line and entry in line]
    assert len(messages) == (backend == "native")


@pytest.mark.simulated(gpus=8)
def test_pytorch_192269_streams_do_not_exhaust_the_address_space():
    for device in range(8):
        for _ in range(32):
            with torch.cuda.stream(torch.cuda.Stream(device)):
                allocate_bytes(1), allocate_bytes(64 * MIB)
    assert _get_control().count_calls("cuMemAddressReserve") == 2 * 8


def test_pytorch_140687_install_after_cuda_initialization_suggests_spillway_run():
    script = _BACKEND + "; import spillway; spillway.install()"
    child = run_python(script, create_environment("native"), status=1)
    assert "RuntimeError: CUDA has already started" in child.stderr
    assert "`spillway run`" in child.stderr


@pytest.mark.simulated(memory=4 * GIB)
def test_transformers_7232_a_growing_concatenation_strands_nothing_and_appears_in_the_trace():
    def gather_predictions(gathered):
        return torch.cat([gathered, allocate_bytes(25 * MIB + 1)])

    def run_evaluation():
        gathered = allocate_bytes(0)
        while True:
            gathered = gather_predictions(gathered)

    torch.cuda.memory._record_memory_history(stacks="python")
    with pytest.raises(torch.OutOfMemoryError):
        run_evaluation()
    assert torch.cuda.max_memory_allocated() > 0.98 * 4 * GIB
    (error,) = [
        e for e in torch.cuda.memory._snapshot()["device_traces"][0] if e["action"] == "oom"
    ]
    assert error["frames"][0]["name"] == "gather_predictions"


@pytest.mark.simulated(gpus=2, other_process_bytes=[1200 * MIB] * 3, memory=4 * GIB)
def test_ffcv_190_no_context_is_left_on_gpu_0_and_those_that_exist_are_listed():
    torch.cuda.set_device(1)
    blocks = [allocate_bytes(64 * MIB)]
    blocks[0].record_stream(torch.cuda.Stream())

    def free_without_setting_device():
        blocks.clear()
        torch.cuda.empty_cache()
        return spillway.stats(0), torch.cuda.memory_stats(0)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(free_without_setting_device).result()
    assert not torch._C._cuda_hasPrimaryContext(0)
    with pytest.raises(torch.OutOfMemoryError, match=r"( +process \d+ .* holds 1\.17 GiB\n){3}"):
        allocate_bytes(GIB, "cuda:0")


@pytest.mark.simulated(memory=8 * GIB)
def test_torchtitan_660_other_libraries_can_allocate():
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, device="cuda") for _ in range(40)))
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in (64, 900, 300, 1000, 700):
        model(torch.empty(batch, 4096, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert spillway.stats()["host_bytes"] > 0
    block = ctypes.c_void_p()
    assert ctypes.CDLL(None).cudaMalloc(ctypes.byref(block), ctypes.c_size_t(200 * MIB)) == 0


@pytest.mark.simulated(
    memory=GIB, host_memory=16 * GIB, conf="spill:all", env={"LOCAL_WORLD_SIZE": "4"}
)
def test_vllm_56410_pinning_is_exact_and_within_this_ranks_share():
    block = allocate_bytes(2 * GIB + 2 * MIB)
    assert _get_control().get_totals().pinned_bytes == block.nbytes
    with pytest.raises(torch.OutOfMemoryError, match=r"the host budget of 3\.00 GiB is spent"):
        allocate_bytes(block.nbytes)


@pytest.mark.simulated(memory=GIB, conf="spill:all")
def test_deepspeed_2977_a_pinning_failure_raises_out_of_memory_error():
    _get_control().inject_failure("cuMemHostRegister", _get_control().OUT_OF_MEMORY)
    with pytest.raises(
        torch.OutOfMemoryError, match=r"pinning 2\.00 GiB of host memory was denied"
    ):
        allocate_bytes(2 * GIB)
    assert not spillway.is_on_host(allocate_bytes(MIB))


@pytest.mark.simulated(memory=GIB, conf="spill:all")
def test_lora_easy_training_scripts_267_spilling_logs_a_warning(capfd):
    blocks = [allocate_bytes(2 * GIB) for _ in range(2)]
    (warning,) = [line for line in capfd.readouterr().err.splitlines() if "warning" in line]
    assert "spilling to pinned host memory starts, with 2.00 GiB" in warning
    assert "slowest" in warning
    assert spillway.stats()["host_bytes"] == sum(block.nbytes for block in blocks)
