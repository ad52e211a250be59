#include "paging/eviction_plan.h"

#include <random>
#include <ranges>

#include "support/heap_fixture.h"

namespace spillway {
namespace {

using testing::ElementsAre;

TEST(EvictionPlan, NothingIsEvictedIfTheDemandFits) {
  const std::vector demand{4_MiB, 8_MiB};
  const std::vector<IdleInterval> intervals{{.begin = 0, .length = 2, .size = 4_MiB}};
  EXPECT_THAT(plan_evictions(demand, intervals, 8_MiB), ElementsAre(false));
}

TEST(EvictionPlan, TheActivationsThatAreNeededLastAreEvicted) {
  // Each operator of a forward pass saves 1 MiB, which the backward pass uses in reverse.
  std::vector demand(32, 0_B);
  std::vector<IdleInterval> intervals;
  for (std::uint64_t layer = 0; layer < 4; ++layer) {
    demand[layer] = demand[7 - layer] = 1_MiB * (layer + 1);
    intervals.push_back({.begin = layer + 1, .length = 6 - (2 * layer), .size = 1_MiB});
  }
  EXPECT_THAT(plan_evictions(demand, intervals, 2_MiB), ElementsAre(true, true, false, false));
}

TEST(EvictionPlan, BuffersThatAreUsedOnceAreEvictedByPriority) {
  const std::vector demand(16, 16_MiB);
  std::vector<IdleInterval> intervals(16);
  for (std::uint32_t index = 0; index < 16; ++index) {
    intervals[index] = {index + 1, 15, 1_MiB, /*priority=*/index % 2 == 0 ? 1 + index : 0};
  }
  const std::vector<bool> is_evicted = plan_evictions(demand, intervals, 9_MiB);
  for (std::size_t index = 0; index < 16; ++index) EXPECT_EQ(is_evicted[index], index % 2 == 0);
}

TEST(EvictionPlan, AnOperatorExceedsTheCapacityOnlyIfEveryIdleBufferIsEvicted) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937_64 random(seed);
    const std::uint64_t count = 1 + (random() % 40);
    std::vector<Bytes> demand(count);
    for (Bytes& each : demand) each = 1_MiB * (random() % 100);
    std::vector<IdleInterval> intervals(random() % 60);
    for (IdleInterval& each : intervals) {
      each = {random() % (count + 1), 1 + (random() % (count + 2)), 1_MiB * (1 + (random() % 9)),
              static_cast<std::uint32_t>(random() % 3)};
    }
    const std::vector<bool> is_evicted = plan_evictions(demand, intervals, 40_MiB);
    for (std::uint64_t now = 0; now < count; ++now) {
      Bytes evicted;
      Bytes idle;
      for (const auto& [interval, is_chosen] : std::views::zip(intervals, is_evicted)) {
        if ((now + (2 * count) - interval.begin) % count >= interval.length) continue;
        idle += interval.size;
        if (is_chosen) evicted += interval.size;
      }
      EXPECT_GE(evicted, std::min(idle, demand[now].saturating_sub(40_MiB))) << "seed " << seed;
    }
  }
}

}  // namespace
}  // namespace spillway
