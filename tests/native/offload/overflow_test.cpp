// Tests of a block that does not fit on the device.
#include "driver/capture_registry.h"
#include "support/spill_fixture.h"

namespace spillway {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using Overflow = SpillTest;

TEST_F(Overflow, ABlockIsAllocatedOnTheHostWithOneWarning) {
  const Address fits = allocate_and_write(100_MiB);
  const Address first = allocate_and_write(30_MiB);
  const Address second = allocate_and_write(31_MiB + 1_B);
  EXPECT_FALSE(get_allocator().is_on_host(fits));
  EXPECT_TRUE(get_allocator().is_on_host(first) && get_allocator().is_on_host(second));
  EXPECT_EQ(get_host_bytes(), 61_MiB + 1_B);
  EXPECT_EQ(get_totals().pinned_bytes, (62_MiB).count);
  EXPECT_EQ(get_breakdown().live, 100_MiB);
  EXPECT_THAT(log_messages,
              testing::ElementsAre(AllOf(HasSubstr("30.00 MiB"), HasSubstr("slowest"))));
}

TEST_F(Overflow, TheReserveAppliesOnlyAfterAShortfall) {
  const Address whole = allocate_and_write(kGpuSize);
  EXPECT_FALSE(get_allocator().is_on_host(whole));
  free(whole);
  get_state().empty_cache();

  free(allocate_and_write(kGpuSize + 2_MiB));
  cudaDeviceSynchronize();
  while (!get_allocator().is_on_host(allocate_and_write(2_MiB))) {
  }
  EXPECT_EQ(get_breakdown().reserved, kGpuSize - 4_MiB);
  EXPECT_FALSE(get_allocator().is_on_host(allocate_and_write(512_B)));
}

TEST_F(Overflow, PinnedMemoryIsCachedUntilEmptyCache) {
  allocate_and_write(120_MiB);
  for (int round = 0; round < 3; ++round) free(allocate_and_write(16_MiB));
  EXPECT_EQ(simulated_gpu_calls("cuMemHostRegister"), 1);
  const Address kept = allocate_and_write(20_MiB);
  EXPECT_TRUE(get_state().empty_cache());
  EXPECT_EQ(get_totals().pinned_bytes, (20_MiB).count);
  free(kept);
  EXPECT_TRUE(get_state().empty_cache());
  EXPECT_EQ(get_totals().pinned_bytes, 0);
}

TEST_F(Overflow, AHostBlockIsNotReusedUnderAnotherStream) {
  allocate_and_write(120_MiB);
  CUstream slow = create_stream();
  simulated_gpu_stall(slow);
  const Address first = allocate_and_write(16_MiB, slow);
  free(first);
  const Address second = allocate_and_write(16_MiB);
  EXPECT_NE(second, first);
  simulated_gpu_resume(slow);
}

TEST_F(Overflow, NothingIsUnpinnedUnderQueuedWork) {
  start_training({.timeout = std::chrono::milliseconds(20)});
  CUstream slow = create_stream();
  simulated_gpu_stall(slow);
  free(allocate_and_write(200_MiB, slow));
  EXPECT_FALSE(get_state().empty_cache());
  simulated_gpu_resume(slow);

  // The heap has never seen this stream.
  CUstream unknown_stream = create_stream();
  cudaDeviceSynchronize();
  simulated_gpu_stall(unknown_stream);
  simulated_gpu_launch(unknown_stream, nullptr, 0);
  EXPECT_FALSE(get_state().empty_cache());
  EXPECT_EQ(get_totals().pinned_bytes, (200_MiB).count);
  simulated_gpu_resume(unknown_stream);
}

TEST_F(Overflow, NothingOverflowsDuringACapture) {
  CUstream capturing = create_stream();
  driver::get_capture_registry().register_stream(0, capturing);
  ASSERT_EQ(cudaStreamBeginCapture(capturing, cudaStreamCaptureModeRelaxed), cudaSuccess);
  EXPECT_THAT(get_oom_message(200_MiB), HasSubstr("a graph is being captured"));
  cudaGraph_t graph = nullptr;
  EXPECT_EQ(cudaStreamEndCapture(capturing, &graph), cudaSuccess);
  driver::get_capture_registry().unregister_stream(capturing);
  cudaGraphDestroy(graph);
}

TEST_F(Overflow, EachDenialReportsItsReason) {
  start(kGpuSize);
  EXPECT_THAT(get_oom_message(200_MiB), AllOf(testing::StartsWith("CUDA out of memory."),
                                              HasSubstr("has no model on the GPU")));
  start(kGpuSize, {.spill = SpillMode::kAll});
  EXPECT_EQ(get_oom_message(200_MiB), "no error");
  get_controller().hold_overflow(true);
  EXPECT_THAT(get_oom_message(200_MiB), HasSubstr("held back"));
  start_training({.spill = SpillMode::kOff});
  EXPECT_THAT(get_oom_message(200_MiB), HasSubstr("spill:off"));
  EXPECT_EQ(get_oom_message(kGpuSize), "no error");
  start_training({.host_limit = 150_MiB});
  EXPECT_THAT(get_oom_message(200_MiB), HasSubstr("the host budget of 150.00 MiB is spent"));
  start_training({.local_rank_count = 1U << 20U});
  EXPECT_THAT(get_oom_message(200_MiB), HasSubstr("the host budget"));
  start_training({.host_limit = kMaxBlockSize});
  EXPECT_THAT(get_oom_message(kMaxBlockSize / 2), HasSubstr("could get a process killed"));
  EXPECT_EQ(get_totals().pinned_bytes, 0);
}

TEST_F(Overflow, TheReserveIsUsedBeforeAnError) {
  free(allocate_and_write(kGpuSize + 2_MiB));
  get_controller().hold_overflow(true);
  EXPECT_EQ(get_oom_message(kGpuSize), "no error");
}

TEST_F(Overflow, IdleSegmentsAreUnpinnedToStayWithinTheBudget) {
  start_training({.host_limit = 40_MiB});
  allocate_and_write(122_MiB);
  free(allocate_and_write(16_MiB));
  EXPECT_TRUE(get_allocator().is_on_host(allocate_and_write(32_MiB)));
  EXPECT_EQ(get_totals().pinned_bytes, (32_MiB).count);
}

TEST_F(Overflow, APinningFailureIsATransientOomError) {
  simulated_gpu_fail("cuMemHostRegister", 0, 1, CUDA_ERROR_OPERATING_SYSTEM);
  EXPECT_THAT(get_oom_message(200_MiB), HasSubstr("pinning 200.00 MiB of host memory was denied"));
  expect_valid_state();
  EXPECT_EQ(get_oom_message(200_MiB), "no error");
}

TEST_F(Overflow, AFailureAtAnyCallPreservesDataAndLeaksNothing) {
  for (const char* entry : {"cuMemHostRegister", "cuMemHostUnregister", "cuMemcpyAsync",
                            "cuEventRecord", "cuEventQuery", "cuCtxRecordEvent", "cuMemGetInfo",
                            "cuMemUnmap", "cuMemRelease", "cuMemMap"}) {
    for (std::uint64_t position = 0; position < 4; ++position) {
      SCOPED_TRACE(std::format("{} {}", entry, position));
      start(24_MiB, {.spill = SpillMode::kAll}, 1, true);
      cudaSetDevice(0);
      owned_blocks.clear();
      for (int block = 0; block < 3; ++block) allocate_spillable(4_MiB);
      simulated_gpu_fail(entry, position, 1, CUDA_ERROR_UNKNOWN);
      const auto run_with_retry = [&](const auto& action) {
        try {
          action();
        } catch (const std::runtime_error&) {
          expect_valid_state();
          action();
        }
        expect_contents();
      };
      run_with_retry([&] { free(allocate_and_write(16_MiB)); });
      for (int step = 0; step < 20; ++step)
        run_with_retry([&] { get_controller().rebalance(true); });
      run_with_retry([&] { get_state().empty_cache(); });
      EXPECT_GT(get_counters().moved_to_device, 0_B);
      EXPECT_EQ(get_totals().pinned_bytes, 0);
      expect_valid_state();
    }
  }
}

TEST_F(Overflow, AFailedSelfTestDisablesSpillPermanently) {
  for (const char* entry : {"cuPointerGetAttribute", "cuMemcpyHtoDAsync", "cuMemsetD8Async",
                            "cuMemcpyDtoDAsync", "cuMemcpyDtoHAsync"}) {
    start_training({});
    simulated_gpu_fail(entry, 0, 1, CUDA_ERROR_INVALID_VALUE);
    for (int attempt = 0; attempt < 2; ++attempt) {
      EXPECT_THAT(get_oom_message(200_MiB), AllOf(HasSubstr("self-test"), HasSubstr(entry)));
    }
    EXPECT_EQ(get_totals().pinned_bytes, 0);
    expect_valid_state();
  }
}

TEST_F(Overflow, ACallbackReceivesTheShortfallAndMayAllocate) {
  struct CacheOwner {
    Allocator& allocator;
    Address cache;
    std::vector<std::size_t> shortfalls;
  } listener{.allocator = get_allocator(), .cache = allocate_and_write(100_MiB)};
  const auto release_cache = [](int device, std::size_t shortfall, void* user) {
    auto& [heaps, cache, shortfalls] = *static_cast<CacheOwner*>(user);
    shortfalls.push_back(shortfall);
    heaps.free(heaps.allocate(kGpuSize, {.device = device}));  // does not call it again
    heaps.free(cache);
  };
  callbacks.add(release_cache, &listener);
  EXPECT_FALSE(get_allocator().is_on_host(allocate_and_write(64_MiB)));
  callbacks.remove(release_cache, &listener);
  allocate_and_write(kGpuSize);
  EXPECT_THAT(listener.shortfalls, testing::ElementsAre((36_MiB).count));
}

}  // namespace
}  // namespace spillway
