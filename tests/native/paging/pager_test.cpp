#include <random>

#include "support/paging_fixture.h"

namespace spillway {
namespace {

using testing::HasSubstr;

class Paging : public PagingTest {
 protected:
  std::vector<Tensor*> create_weights(std::size_t count) {
    std::vector<Tensor*> weights(count);
    for (Tensor*& weight : weights) weight = &create_tensor(4_MiB);
    return weights;
  }

  /// A forward pass that saves an activation for each weight, and a backward pass.
  void run_iteration(const std::vector<Tensor*>& weights, Bytes activation_size) {
    std::vector<Tensor*> activations;
    for (Tensor* const weight : weights) {
      run_operator(1, {{weight}});
      activations.push_back(&create_tensor(activation_size));
    }
    for (const auto& [weight, saved] :
         std::views::zip(weights, activations) | std::views::reverse) {
      run_operator(2, {{weight}, {saved}});
      EXPECT_FALSE(is_on_host(*weight) || is_on_host(*saved));
      free_tensor(*saved);
    }
  }
};

TEST_F(Paging, ASteadyIterationPinsNothingAndNeverBlocksTheHost) {
  const std::vector<Tensor*> weights = create_weights(48);
  for (int iteration = 0; iteration < 4; ++iteration) run_iteration(weights, 2_MiB);
  const Counters before = get_counters();
  const std::uint64_t pin_count = simulated_gpu_calls("cuMemHostRegister");
  CUstream compute = nullptr;
  simulated_gpu_stall(compute);
  run_iteration(weights, 2_MiB);
  simulated_gpu_resume(compute);
  EXPECT_EQ(simulated_gpu_calls("cuMemHostRegister"), pin_count);
  EXPECT_EQ(get_counters().overflowed, before.overflowed);
  EXPECT_LE(get_counters().moved_to_host - before.moved_to_host, 2_MiB * 48)
      << "a weight that was not written was copied again";
}

TEST_F(Paging, APlannedBufferIsFetchedBeforeItsOperator) {
  const std::vector<Tensor*> weights = create_weights(48);
  int demand_fetch_count = 0;
  for (int iteration = 0; iteration < 4; ++iteration) {
    demand_fetch_count = 0;
    for (Tensor* const weight : weights) {
      if (!weight->buffer->device_block) ++demand_fetch_count;
      run_operator(1, {{weight}});
    }
  }
  EXPECT_EQ(demand_fetch_count, 0);
  EXPECT_EQ(stop_count, 0);
}

TEST_F(Paging, APrefetchIsCancelledByAWriteOrAnEviction) {
  const std::vector<Tensor*> weights = create_weights(48);
  for (int iteration = 0; iteration < 4; ++iteration) {
    for (Tensor* const weight : weights) run_operator(1, {{weight}});
  }
  const auto is_prefetched = [](Tensor* each) { return each->buffer->is_prefetched(); };
  ASSERT_GT(std::ranges::count_if(weights, is_prefetched), 1);
  Tensor* const written = *std::ranges::find_if(weights, is_prefetched);
  get_pager().keep_address(written->buffer, true);
  run_operator(2, {{written, true}}, nullptr, AccessPattern::kInPlace);
  get_pager().keep_address(written->buffer, false);
  run_operator(2, {{written}});

  for (Tensor* const weight : weights) run_operator(1, {{weight}});
  free_tensor(create_tensor(122_MiB));
  EXPECT_TRUE(std::ranges::none_of(weights, is_prefetched));
}

TEST_F(Paging, ACleanBuffersMemoryIsNotReusedUnderAnotherStreamsRead) {
  Tensor& weight = create_tensor(70_MiB);
  free_tensor(create_tensor(70_MiB));
  run_operator(1, {{&weight}});
  run_operator(1, {{&weight}}, create_stream());
  EXPECT_FALSE(is_on_host(create_tensor(70_MiB)));
}

TEST_F(Paging, OnlyAnOperatorsOwnTensorsCauseOverflow) {
  Tensor& first = create_tensor(70_MiB);
  Tensor& second = create_tensor(70_MiB);
  EXPECT_TRUE(is_on_host(first));
  EXPECT_EQ(overflow_count, 1);
  run_operator(1, {{&second}}, nullptr, AccessPattern::kRepeated,
               [this] { EXPECT_TRUE(is_on_host(create_tensor(70_MiB))); });
  EXPECT_EQ(overflow_count, 2);
}

TEST_F(Paging, AGuardKeepsABufferOnTheDevice) {
  const std::vector<Tensor*> weights = create_weights(5);
  get_allocator().expose_address(weights[0]->address);
  get_allocator().record_stream(weights[1]->address, to_lasting_stream(create_stream()));
  get_pager().invalidate_buffer(weights[2]->buffer, /*is_permanent=*/true);
  get_pager().invalidate_buffer(weights[3]->buffer, /*is_permanent=*/false);
  const auto get_locations = [&] {
    free_tensor(create_tensor(106_MiB));
    return weights | std::views::transform([&](Tensor* each) { return is_on_host(*each); }) |
           std::ranges::to<std::vector>();
  };
  EXPECT_THAT(get_locations(), testing::ElementsAre(false, false, false, false, true));
  for (Tensor* const weight : weights) get_pager().clear_buffer(weight->buffer);
  get_pager().trust_buffer(weights[0]->buffer, /*is_last_resort=*/false);
  get_pager().clear_buffer(weights[0]->buffer);
  create_tensor(110_MiB);
  EXPECT_THAT(get_locations(), testing::ElementsAre(true, false, false, true, true));
}

TEST_F(Paging, NothingIsReleasedWhileAnExtensionIsRunning) {
  Tensor& weight = create_tensor(70_MiB);
  may_release = false;
  EXPECT_TRUE(is_on_host(create_tensor(70_MiB)));
  EXPECT_FALSE(is_on_host(weight));
}

TEST_F(Paging, AStalledStreamKeepsAClearedBufferWithoutADeadlock) {
  start_paging({.timeout = std::chrono::milliseconds(20)});
  Tensor& weight = create_tensor(70_MiB);
  CUstream unknown = create_stream();
  order_after(unknown, nullptr);
  simulated_gpu_stall(unknown);
  get_pager().invalidate_buffer(weight.buffer, /*is_permanent=*/false);
  launch(weight, true, unknown);
  get_pager().clear_buffer(weight.buffer);
  EXPECT_TRUE(is_on_host(create_tensor(70_MiB)));
  simulated_gpu_resume(unknown);
}

TEST_F(Paging, PagingStopsOnceTheJobHasFitted) {
  std::vector<Tensor*> weights = create_weights(16);
  run_iteration(weights, 8_MiB);
  for (int iteration = 0; iteration < 100 && stop_count == 0; ++iteration) {
    run_iteration(weights, 2_MiB);
  }
  EXPECT_FALSE(get_pager().is_active());
  EXPECT_EQ(get_state().get_statistics().host.requested_bytes.current, 0);
  EXPECT_FALSE(std::ranges::any_of(tensors, &Tensor::is_watched));
  const std::uint64_t copy_count = simulated_gpu_calls("cuMemcpy");
  run_iteration(weights, 2_MiB);
  EXPECT_EQ(simulated_gpu_calls("cuMemcpy"), copy_count);
}

TEST_F(Paging, PagingDoesNotStopWhileAHeldBufferIsOnTheHost) {
  const std::vector<Tensor*> weights = create_weights(2);
  Tensor& held = create_tensor(70_MiB);
  free_tensor(create_tensor(70_MiB));
  get_pager().hold_address(held.buffer);
  for (int iteration = 0; iteration < 60; ++iteration) run_iteration(weights, 2_MiB);
  EXPECT_TRUE(is_on_host(held) && get_pager().is_active());
  get_pager().release_buffers({&held.buffer, 1});
  for (int iteration = 0; iteration < 60; ++iteration) run_iteration(weights, 2_MiB);
  EXPECT_FALSE(is_on_host(held) || get_pager().is_active());
}

TEST_F(Paging, EmptyingTheCacheInEachIterationPinsNothingAgain) {
  const std::vector<Tensor*> weights = create_weights(8);
  std::uint64_t pin_count = 0;
  for (int iteration = 0; iteration < 6; ++iteration) {
    pin_count = simulated_gpu_calls("cuMemHostRegister");
    run_iteration(weights, 20_MiB);
    get_state().empty_cache();
  }
  EXPECT_EQ(simulated_gpu_calls("cuMemHostRegister"), pin_count);
  const auto get_pinned = [&] { return get_state().get_statistics().host.reserved_bytes.current; };
  const std::uint64_t pinned_bytes = get_pinned();
  get_state().empty_cache();
  EXPECT_LT(get_pinned(), pinned_bytes);
}

TEST_F(Paging, AFullHostIsAnErrorThatLosesNothing) {
  start_paging({.host_limit = 140_MiB});
  try {
    create_weights(100);
    FAIL() << "the host budget had no effect";
  } catch (const OutOfMemory& error) {
    EXPECT_THAT(error.what(), HasSubstr("host budget"));
  }
  EXPECT_GE(tensors.size(), 55);
  for (Tensor& tensor : tensors) run_operator(1, {{&tensor, true}});
}

TEST(SlowdownMonitor, OnlyALastingSlowdownIsExcessive) {
  SlowdownMonitor monitor(10);
  StallTotals totals;
  const auto run_iteration = [&](double elapsed, double stalled) {
    totals = {totals.elapsed + Seconds(elapsed), totals.stalled + Seconds(stalled)};
    monitor.end_iteration(totals);
    return monitor.get_excessive_slowdown();
  };
  EXPECT_FALSE(run_iteration(100, 99)) << "a spike";
  EXPECT_FALSE(run_iteration(10, 8));
  for (int iteration = 0; iteration < 29; ++iteration) EXPECT_FALSE(run_iteration(1, 0.95));
  EXPECT_THAT(run_iteration(1, 0.95), testing::Optional(testing::DoubleNear(20, 0.01)));
}

/// A loop of random operators, which repeats with changes so that the plan is often wrong. The
/// simulator reports any race, and the fixture any stale value.
class RandomPaging : public PagingTest, public testing::WithParamInterface<unsigned> {
 protected:
  void run_random_operator(std::mt19937_64& loop, std::mt19937_64& noise) {
    const std::uint64_t signature = loop();
    std::mt19937_64 random(noise() % 12 == 0 ? noise() : signature);
    if (random() % 16 == 0) {
      CUstream next = streams_[random() % streams_.size()];
      order_after(next, std::exchange(stream_, next));
    }
    const auto choose_tensor = [&] {
      return &*std::next(tensors.begin(), static_cast<std::ptrdiff_t>(random() % tensors.size()));
    };
    const auto allocate = [&] { create_tensor(Bytes{(1 + (random() % 96)) << 17U}, stream_); };
    const std::uint64_t kind = random() % 32;
    if (tensors.size() < 30) {
      allocate();
    } else if (kind < 2) {
      // The program orders every use of a tensor before its free, on the stream that allocated it.
      Tensor& tensor = tensors.back();
      order_after(tensor.buffer->original_stream, stream_);
      free_tensor(tensor);
    } else if (kind == 2) {
      run_foreign_access(*choose_tensor(), random() % 2 == 0);
    } else if (kind == 3) {
      for (Tensor& tensor : tensors) get_pager().clear_buffer(tensor.buffer);
    } else {
      std::vector<Operand> operands{{choose_tensor(), random() % 3 == 0}};
      if (Tensor* const other = choose_tensor(); other != operands[0].tensor) {
        operands.emplace_back(other, false);
      }
      // Odd seeds inject driver errors.
      const bool has_failure = GetParam() % 2 == 1 && kind % 4 == 1;
      const char* const call = kFailingCalls.at(noise() % kFailingCalls.size());
      simulated_gpu_fail(call, noise() % 3, has_failure ? 1 : 0, CUDA_ERROR_UNKNOWN);
      run_operator(signature, operands, stream_,
                   kind < 8 ? AccessPattern::kInPlace : AccessPattern::kRepeated, [&] {
                     if (kind % 4 != 0) return;
                     free(get_allocator().allocate_with_paging(1_MiB * (1 + (random() % 24)),
                                                               to_lasting_stream(stream_)));
                   });
      simulated_gpu_fail(call, 0, 0, CUDA_ERROR_UNKNOWN);
    }
  }

  /// It launches on a stream that it ordered beforehand, as an extension may.
  void run_foreign_access(Tensor& tensor, bool is_write) {
    CUstream unknown = streams_.back() == stream_ ? streams_.front() : streams_.back();
    order_after(unknown, stream_);
    const BufferAccess access{tensor.buffer, 0, true};
    get_pager().hold_buffers({0, AccessPattern::kRepeated, stream_, true, true, {&access, 1}});
    get_pager().release_buffers({&tensor.buffer, 1});
    launch(tensor, is_write, unknown);
    stream_ = unknown;
  }

  static constexpr auto kFailingCalls = std::to_array<const char*>(
      {"cuMemcpyAsync", "cuEventRecord", "cuStreamWaitEvent", "cuEventQuery"});

  std::vector<CUstream> streams_;
  CUstream stream_ = nullptr;
};

TEST_P(RandomPaging, KeepsEveryValueWithNoRace) {
  streams_ = {nullptr, create_stream(), create_stream()};
  std::mt19937_64 noise(GetParam());
  for (int iteration = 0; iteration < 8 && !HasFailure(); ++iteration) {
    std::mt19937_64 loop(GetParam());
    for (int index = 0; index < 60 && !HasFailure(); ++index) {
      run_random_operator(loop, noise);
    }
    get_state().validate();
  }
  EXPECT_GT(get_counters().moved_to_device, kGpuSize);
}

INSTANTIATE_TEST_SUITE_P(Seeds, RandomPaging, testing::Range(0U, 8U));

}  // namespace
}  // namespace spillway
