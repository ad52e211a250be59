"""Programs that hold addresses, or use streams and threads, give native results while spilling.

Each runs under PyTorch's allocator with the whole GPU, and under Spillway with a memory limit.
"""

import pytest

import environments
from support.hazards import concurrency, holders, random_program
from support.hazards.common import MIB, run_under_both

pytestmark = pytest.mark.gpu(compute=True, memory=512 * MIB)


def _assert_close_on_simulator(actual, expected):
    """The `expected` values come from CPU kernels, whose rounding differs from a GPU's."""
    if environments.is_simulated():
        assert actual == pytest.approx(expected, abs=0.06)


@pytest.mark.smoke
def test_a_graph_that_reads_optimizer_state(compare_program):
    sums, _ = compare_program(holders.read_state_in_graph)
    _assert_close_on_simulator(sums, [2549.0, 4447.7, 6824.3])


def test_a_graph_that_reads_plain_parameters(compare_program):
    # Importing DeepSpeed must not make plain tensors movable. A GPU machine may not have it.
    module = "deepspeed" if environments.is_simulated() else "torch"
    losses, stats = compare_program(holders.read_plain_parameters_in_graph, module)
    _assert_close_on_simulator(losses, [4940.3, 4557.8, 4189.8])
    assert stats["moved_to_host_bytes"] > 0, "the state that was created after the capture moves"


@pytest.mark.smoke
@pytest.mark.parametrize("readers", [slice(6), slice(6, None)], ids=["methods", "exports"])
def test_a_cached_address(readers, compare_program):
    names = list(holders.ADDRESS_READERS)[readers]
    counts, stats = compare_program(holders.write_through_cached_addresses, *names)
    assert counts == (8, 0)
    assert stats["moved_to_host_bytes"] > 0, "the tensors that were not read move"


def test_an_address_that_is_read_again_in_each_iteration(compare_program):
    assert compare_program(holders.write_through_addresses_read_before_each_step)[0] == (8, 0)


@pytest.mark.parametrize("holds_view", [False, True])
def test_a_cpp_holder(holds_view, compare_program):
    counts, stats = compare_program(holders.write_through_cpp_holder, holds_view)
    assert counts == (8, 0)
    assert stats["moved_to_host_bytes"] > 0


@pytest.mark.smoke
@pytest.mark.parametrize("program", [holders.train_with_frozen_views, holders.train_after_saving])
def test_holders_that_follow_a_move_do_not_prevent_it(program, compare_program):
    assert compare_program(program)[1]["moved_to_host_bytes"] > 0


@pytest.mark.parametrize(
    "program",
    [
        concurrency.warm_up_on_side_stream,
        concurrency.snapshot_from_post_hook,
        concurrency.update_extra_state_on_side_stream,
        concurrency.train_on_two_threads,
        concurrency.step_during_another_threads_step,
    ],
)
def test_streams_and_threads(program, compare_program):
    assert compare_program(program)[1]["moved_to_host_bytes"] > 0


@pytest.mark.parametrize("seed", range(8))
def test_a_random_program(seed, findings):
    expected, actual, stats = run_under_both(random_program.run_random_program, seed)
    findings["moved_to_host_bytes"] = stats["moved_to_host_bytes"]
    assert actual == expected
    assert stats["overflowed_bytes"] > 0
