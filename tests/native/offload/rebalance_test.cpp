// Moving spillable blocks between the device and the host.
#include "support/spill_fixture.h"

namespace spillway {
namespace {

using testing::HasSubstr;

class Rebalance : public SpillTest {
 protected:
  void allocate_state(int blocks) {
    for (int block = 0; block < blocks; ++block) allocate_spillable(4_MiB);
  }
};

TEST_F(Rebalance, AJobThatFitsMovesAndPinsNothing) {
  allocate_state(16);
  for (int step = 0; step < 3; ++step) EXPECT_FALSE(run_iteration(56_MiB).spilling);
  EXPECT_EQ(simulated_gpu_calls("cuMemHost"), 0);
  EXPECT_THAT(log_messages, testing::IsEmpty());
}

TEST_F(Rebalance, OnlyTheShortfallMovesAndThenNothingChanges) {
  start_training({.headroom = 12_MiB});
  allocate_state(16);
  for (int step = 0; step < 3; ++step) EXPECT_TRUE(run_iteration(84_MiB).spilling);
  EXPECT_GE(get_host_bytes(), 20_MiB + 12_MiB);
  EXPECT_LE(get_host_bytes(), 20_MiB + 12_MiB + 4_MiB);
  const Counters steady_state = get_counters();
  const std::uint64_t mapping_calls = simulated_gpu_calls("cuMemMap");
  const std::uint64_t pinning_calls = simulated_gpu_calls("cuMemHost");
  for (int step = 0; step < 40; ++step) run_iteration(84_MiB);
  EXPECT_EQ(get_counters().overflowed, steady_state.overflowed);
  EXPECT_EQ(get_counters().moved_to_host, steady_state.moved_to_host);
  EXPECT_EQ(get_counters().moved_to_device, 0_B);
  EXPECT_EQ(simulated_gpu_calls("cuMemMap"), mapping_calls);
  EXPECT_EQ(simulated_gpu_calls("cuMemHost"), pinning_calls);
  EXPECT_LE(get_breakdown().reserved, kGpuSize - 12_MiB);
  expect_contents();
}

TEST_F(Rebalance, StateReturnsWhenThePressureEnds) {
  allocate_state(16);
  run_iteration(84_MiB);
  int steps = 0;
  while (run_iteration(8_MiB).spilling) ASSERT_LT(++steps, 20);
  EXPECT_EQ(get_host_bytes(), 0_B);
  EXPECT_EQ(get_counters().moved_to_device, get_counters().moved_to_host);
  EXPECT_THAT(log_messages.back(), HasSubstr("back on the GPU"));
  expect_contents();
}

TEST_F(Rebalance, ARareLongBatchCausesNoThrashing) {
  allocate_state(16);
  const auto run = [&](int steps) {
    for (int step = 0; step < steps; ++step) run_iteration(step % 50 == 0 ? 84_MiB : 8_MiB);
  };
  run(200);
  const Bytes moved = get_counters().moved_to_host;
  run(200);
  EXPECT_EQ(get_counters().moved_to_host, moved);
}

TEST_F(Rebalance, LastResortBlocksAreEvictedLast) {
  const OwnedBlock& master = allocate_spillable(16_MiB, EvictionClass::kLastResort);
  allocate_state(8);
  run_iteration(92_MiB);
  EXPECT_FALSE(get_allocator().is_on_host(master.address));
  run_iteration(112_MiB);
  EXPECT_TRUE(get_allocator().is_on_host(master.address));
  expect_contents();
}

TEST_F(Rebalance, ImmovableBlocksDoNotMove) {
  const OwnedBlock& immovable = allocate_spillable(8_MiB, EvictionClass::kImmovable);
  get_allocator().set_attributes(immovable.address, {.eviction_class = EvictionClass::kSpillable,
                                                     .mover = [](void*, void*) { ADD_FAILURE(); }});
  get_allocator().set_attributes(allocate_spillable(8_MiB).address,
                                 {.eviction_class = EvictionClass::kImmovable});
  get_allocator().record_stream(allocate_spillable(8_MiB).address,
                                to_lasting_stream(create_stream()));
  allocate_spillable(8_MiB).declines = true;
  allocate_spillable(4_MiB);
  run_iteration(120_MiB);
  EXPECT_EQ(get_counters().moved_to_host, 4_MiB);
  EXPECT_THROW(get_allocator().move_block(immovable.address), std::invalid_argument);
}

TEST_F(Rebalance, FreeClearsTheAttributes) {
  const Address address = allocate_spillable(8_MiB).address;
  free(address);
  ASSERT_EQ(allocate_and_write(8_MiB), address);
  run_iteration(kGpuSize);
  EXPECT_EQ(get_counters().moved_to_host, 0_B);
}

TEST_F(Rebalance, TheOldBlockIsNotReusedWhileAnyStreamReadsIt) {
  const Address old = allocate_spillable(8_MiB).address;
  CUstream slow = create_stream();
  order_after(slow, nullptr);
  simulated_gpu_stall(slow);
  EXPECT_EQ(read(slow, old, 8_MiB), CUDA_SUCCESS);
  get_allocator().move_block(old);
  EXPECT_NE(allocate_and_write(8_MiB), old);
  simulated_gpu_resume(slow);
}

TEST_F(Rebalance, ABlockIsImmovableWhileALaterGraphExists) {
  const Address oldest = allocate_spillable(4_MiB).address;
  const std::uint32_t first_graph = get_state().registry.add_graph();
  const Address middle = allocate_spillable(4_MiB).address;
  const std::uint32_t second_graph = get_state().registry.add_graph();
  EXPECT_TRUE(get_state().registry.find_movable_block(allocate_spillable(4_MiB).address));
  EXPECT_FALSE(get_state().registry.find_movable_block(middle));
  get_state().registry.remove_graph(second_graph);
  EXPECT_TRUE(get_state().registry.find_movable_block(middle));
  EXPECT_FALSE(get_state().registry.find_movable_block(oldest));
  get_state().registry.remove_graph(first_graph);
  EXPECT_TRUE(get_state().registry.find_movable_block(oldest));
}

TEST_F(Rebalance, AnAddressReadHoldsABlockUntilItIsFreed) {
  OffloadRegistry& registry = get_state().registry;
  const Address address = allocate_and_write(4_MiB);
  get_allocator().expose_address(address);
  EXPECT_EQ(registry.find_address_holder(address, false), AddressHolder::kReader);
  EXPECT_EQ(registry.find_address_holder(address, true), AddressHolder::kNone);
  free(address);
  ASSERT_EQ(allocate_and_write(4_MiB), address);
  EXPECT_EQ(registry.find_address_holder(address, false), AddressHolder::kNone);
}

TEST_F(Rebalance, TheFirstAddressIsRetiredForTheLifeOfTheBlock) {
  const Range first{.begin = allocate_spillable(32_MiB).address, .size = 32_MiB};
  const auto is_reused = [&] {
    get_state().empty_cache();
    const Address probe = allocate_and_write(64_MiB);
    free(probe);
    return first.overlaps({.begin = probe, .size = 64_MiB});
  };
  Address address = get_allocator().move_block(first.begin);
  EXPECT_FALSE(is_reused());
  address = get_allocator().move_block(address);
  EXPECT_FALSE(is_reused());
  expect_valid_state();
  free(address);
  EXPECT_TRUE(is_reused());
}

TEST_F(Rebalance, AMovedBlockIsNotReusedUnderTheStreamThatAllocatedIt) {
  CUstream allocating = create_stream();
  const Address address = allocate_and_write(8_MiB, allocating);
  get_allocator().set_attributes(address, {.eviction_class = EvictionClass::kSpillable});
  cuStreamSynchronize(allocating);
  const Address moved = get_allocator().move_block(address);
  cuStreamSynchronize(nullptr);
  simulated_gpu_stall(allocating);
  EXPECT_EQ(read(allocating, moved, 8_MiB), CUDA_SUCCESS);
  free(moved);
  EXPECT_NE(get_state().heaps.host.allocate(8_MiB, {}, HostAllocReason::kMove), moved);
  simulated_gpu_resume(allocating);
}

TEST_F(Rebalance, AFailedMoveLeavesTheBlockUnchanged) {
  OwnedBlock& block = allocate_spillable(8_MiB);
  for (const char* entry : {"cuMemHostRegister", "cuMemcpyAsync"}) {
    simulated_gpu_fail(entry, 0, 1, CUDA_ERROR_UNKNOWN);
    EXPECT_THROW(get_allocator().move_block(block.address), std::runtime_error);
    EXPECT_EQ(get_host_bytes(), 0_B);
    expect_valid_state();
    expect_contents();
  }
  block.address = get_allocator().move_block(block.address);
  allocate_and_write(122_MiB);
  EXPECT_THROW(get_allocator().move_block(block.address), OutOfMemory);
  expect_contents();
}

TEST_F(Rebalance, ThreeIncurableIterationsEndInAnErrorWithTheShortfall) {
  allocate_state(4);
  for (int step = 0; step < 2; ++step) EXPECT_GT(run_iteration(160_MiB).incurable, 0_B);
  EXPECT_EQ(run_iteration(8_MiB).incurable, 0_B);
  for (int step = 0; step < 3; ++step) run_iteration(160_MiB);
  EXPECT_THAT(get_oom_message(160_MiB),
              testing::ContainsRegex("3 iterations in a row.*is 3[2-8].00 MiB"));
  get_controller().begin_training();
  EXPECT_EQ(get_oom_message(160_MiB), "no error");

  start_training({.spill = SpillMode::kAll});
  for (int step = 0; step < 6; ++step) run_iteration(160_MiB);
}

TEST_F(Rebalance, ANewJobDiscardsAFailedJobsDemand) {
  start_training({.host_limit = 100_MiB});
  const std::array failed{allocate_and_write(100_MiB), allocate_and_write(90_MiB)};
  EXPECT_THROW(allocate_and_write(90_MiB), OutOfMemory);
  for (const Address block : failed) free(block);
  get_controller().begin_training();
  allocate_state(16);
  EXPECT_EQ(run_iteration(72_MiB).incurable, 0_B);
  EXPECT_LT(get_host_bytes(), 24_MiB);
}

TEST_F(Rebalance, StatisticsCountLongLivedOverflowedBlocks) {
  const Address filler = allocate_and_write(120_MiB);
  allocate_and_write(16_MiB);
  free(filler);
  run_iteration(8_MiB);
  run_iteration(8_MiB);
  EXPECT_EQ(get_state().get_statistics().stuck_on_host, 16_MiB);
}

}  // namespace
}  // namespace spillway
