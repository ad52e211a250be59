"""`--timing`: the simulated durations of operators and copies, as CUDA events report them."""

import pytest
import torch
import torch.nn.functional as F

import spillway
from support.spill_helpers import allocate_filler
from support.subprocesses import GIB, MIB, allocate_bytes

# The `h100` profile, per millisecond.
_FLOP_RATE = 650e9
_MEMORY_RATE = 2.6e9
_PCIE_RATE = 50e6

_SIZE = 8192
_PRODUCT_MS = 2 * _SIZE**3 / _FLOP_RATE

on_h100 = pytest.mark.simulated(timing="h100", allocator="native")


def _measure_ms(action):
    """Time a second call, which allocates from the cache."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(2):
        torch.cuda.synchronize()
        start.record()
        action()
        torch.cuda.synchronize()
        end.record()
    end.synchronize()
    return start.elapsed_time(end)


def _approx_ms(expected):
    return pytest.approx(expected, rel=0.01, abs=0.03)


def _create_matrix(*shape):
    return torch.empty(shape or (_SIZE, _SIZE), dtype=torch.bfloat16, device="cuda")


def _check_product_time(flop_rate):
    matrix = _create_matrix()
    assert _measure_ms(lambda: matrix @ matrix) == _approx_ms(2 * _SIZE**3 / flop_rate)


@pytest.mark.smoke
@on_h100
def test_a_matrix_product_takes_the_time_of_its_flops():
    _check_product_time(_FLOP_RATE)


@pytest.mark.simulated(timing="rtx4090")
def test_the_other_profile_applies_under_spillway():
    _check_product_time(150e9)
    source, target = torch.empty(GIB, dtype=torch.int8, pin_memory=True), allocate_bytes(GIB)
    assert _measure_ms(lambda: target.copy_(source)) == _approx_ms(GIB / 24e6)


@pytest.mark.smoke
@on_h100
def test_composite_operators_take_the_same_time_in_inference_mode():
    matrix, heads = _create_matrix(), _create_matrix(4, 32, 2048, 128)
    attention_ms = 4 * heads.numel() * 2048 / _FLOP_RATE
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert _measure_ms(lambda: F.linear(matrix, matrix)) == _approx_ms(_PRODUCT_MS)
            attend = F.scaled_dot_product_attention
            assert _measure_ms(lambda f=attend: f(heads, heads, heads)) == _approx_ms(attention_ms)
            transpose_ms = 2 * matrix.nbytes / _MEMORY_RATE
            assert _measure_ms(lambda: matrix.t().contiguous()) == _approx_ms(transpose_ms)


@on_h100
def test_the_backward_pass_and_convolutions_are_timed():
    left, right = (_create_matrix().requires_grad_() for _ in range(2))
    gradient = _create_matrix()
    elapsed_ms = _measure_ms(lambda: torch.autograd.grad(left @ right, (left, right), gradient))
    assert elapsed_ms == _approx_ms(3 * _PRODUCT_MS)
    images, filters = _create_matrix(64, 512, 128, 128), _create_matrix(512, 512, 3, 3)
    expected_ms = 2 * images.numel() * 512 * 9 / _FLOP_RATE
    assert _measure_ms(lambda: F.conv2d(images, filters, padding=1)) == _approx_ms(expected_ms)


@on_h100
def test_other_operators_take_the_time_of_the_bytes_that_they_access():
    block, table = allocate_bytes(4 * GIB), _create_matrix(1 << 20, 1024)
    indices = torch.zeros(1 << 17, dtype=torch.long, device="cuda")
    for index, (action, byte_count) in enumerate(
        [
            (lambda: block + block, 12 * GIB),
            (lambda: block.add_(1), 8 * GIB),
            (lambda: torch.add(block, 1, out=block), 8 * GIB),
            (lambda: block[:1].expand(4 * GIB) + 1, 4 * GIB),
            (block.clone, 8 * GIB),  # a cudaMemcpyAsync, which must not be counted twice
            (block.zero_, 4 * GIB),
            (lambda: torch.ones_like(block), 4 * GIB),
            (lambda: F.embedding(indices, table), 513 * MIB),
            (lambda: block.view(2, -1).t(), 0),
        ]
    ):
        assert _measure_ms(action) == _approx_ms(byte_count / _MEMORY_RATE), index


@on_h100
def test_copies_overlap_with_kernels_and_queue_in_each_direction():
    matrix, streams = _create_matrix(), [torch.cuda.Stream() for _ in range(2)]
    device = [allocate_bytes(GIB) for _ in streams]
    host = [torch.empty(GIB, dtype=torch.int8, pin_memory=True) for _ in streams]
    copy_ms = GIB / _PCIE_RATE

    def run_concurrently(targets, sources, product_count=0):
        for stream, target, source in zip(streams, targets, sources, strict=True):
            with stream:
                target.copy_(source, non_blocking=True)
        for _ in range(product_count):
            matrix @ matrix

    assert _measure_ms(lambda: run_concurrently(device, host)) == _approx_ms(2 * copy_ms)
    assert _measure_ms(lambda: run_concurrently(host, device)) == _approx_ms(2 * copy_ms)
    both_ways = [device[0], host[1]], [host[0], device[1]]
    assert _measure_ms(lambda: run_concurrently(*both_ways, 10)) == _approx_ms(copy_ms)
    assert _measure_ms(lambda: run_concurrently(*both_ways, 20)) == _approx_ms(20 * _PRODUCT_MS)


@on_h100
def test_pageable_copies_take_pcie_time():
    pageable = torch.empty(256 * MIB, dtype=torch.int8)
    assert _measure_ms(lambda: pageable.cuda().cpu()) == _approx_ms(512 * MIB / _PCIE_RATE)


@on_h100
def test_kernels_on_different_streams_share_the_gpu():
    matrix, streams = _create_matrix(), [torch.cuda.Stream() for _ in range(3)]

    def multiply_on_each_stream():
        for stream in streams:
            with stream:
                matrix @ matrix

    assert _measure_ms(multiply_on_each_stream) == _approx_ms(3 * _PRODUCT_MS)


@on_h100
def test_the_host_runs_ahead_by_a_bounded_number_of_launches():
    matrix, first = _create_matrix(), torch.cuda.Event()
    matrix @ matrix
    first.record()
    for _ in range(100):
        matrix @ matrix
    assert not first.query()
    matrix = _create_matrix(1 << 16, 1 << 16)
    matrix @ matrix  # 0.9 s, in which the host could launch 170,000 kernels
    first.record()
    for _ in range(1100):
        matrix[0, :8].zero_()
    assert first.query()


@on_h100
def test_a_graph_takes_its_time_at_each_replay():
    matrix, graph = _create_matrix(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        matrix @ matrix @ matrix
    assert _measure_ms(graph.replay) == _approx_ms(2 * _PRODUCT_MS)


@pytest.mark.simulated(timing="h100", conf="spill:all", memory=GIB, host_memory=16 * GIB)
def test_an_operand_on_the_host_is_read_over_pcie_for_each_tile():
    inputs, output = _create_matrix(1024, _SIZE), _create_matrix(1024, _SIZE)
    total = _create_matrix(1024, _SIZE)
    filler = allocate_filler(free_mib=64)
    for tensor in (inputs, output, total, weight := _create_matrix()):
        spillway.mark_immovable(tensor)
    assert spillway.is_on_host(weight)
    pass_ms = weight.nbytes / _PCIE_RATE
    assert _measure_ms(lambda: torch.mm(inputs, weight, out=output)) == _approx_ms(8 * pass_ms)
    assert _measure_ms(lambda: torch.mm(inputs[:1], weight, out=output[:1])) == _approx_ms(pass_ms)
    broadcast_ms = total.nbytes / _PCIE_RATE
    assert _measure_ms(lambda: total.add_(weight[0])) == _approx_ms(broadcast_ms)
    del filler


@pytest.mark.simulated(timing="h100", compute=True, memory=GIB)
def test_timing_combines_with_computing():
    block = torch.ones(32 * MIB, device="cuda")
    elapsed_ms = _measure_ms(lambda: [block.add_(1) for _ in range(10)])
    assert elapsed_ms == _approx_ms(20 * block.nbytes / _MEMORY_RATE)
    assert block[-1].item() == 21
