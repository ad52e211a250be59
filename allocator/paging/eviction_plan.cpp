#include "paging/eviction_plan.h"

#include <algorithm>
#include <queue>
#include <ranges>

namespace spillway {
namespace {

/// The part of an interval that lies within one sweep over the iteration. An interval has two if
/// it wraps around.
struct Segment {
  std::uint32_t priority;
  /// It may be beyond the sweep.
  std::uint64_t end;
  std::size_t interval;
  std::uint64_t begin;

  auto operator<=>(const Segment&) const = default;
};

}  // namespace

std::vector<bool> plan_evictions(std::span<const Bytes> demand,
                                 std::span<const IdleInterval> intervals, Bytes capacity) {
  std::vector<bool> is_evicted(intervals.size());
  const auto peak = std::ranges::max_element(demand);
  if (peak == demand.end() || *peak <= capacity) return is_evicted;

  // The sweep starts at the peak, because a choice that is made there relieves the most operators.
  const std::uint64_t count = demand.size();
  const auto origin = static_cast<std::uint64_t>(peak - demand.begin());
  const auto get_begin = [&](const IdleInterval& interval) {
    return interval.length >= count ? 0 : ((interval.begin % count) + count - origin) % count;
  };
  std::vector<Segment> segments;
  for (const auto& [index, interval] : std::views::zip(std::views::iota(0UZ), intervals)) {
    const std::uint64_t begin = get_begin(interval);
    const std::uint64_t end = begin + interval.length;
    const bool is_long = 8 * interval.length >= 7 * count;
    const std::uint32_t priority =
        interval.length >= count ? UINT32_MAX : (is_long ? interval.priority : 0);
    segments.emplace_back(priority, end, index, begin);
    if (begin > 0 && end > count) segments.emplace_back(priority, end - count, index, 0);
  }
  std::ranges::sort(segments, {}, &Segment::begin);

  // By operator, the bytes whose eviction begins and ends there.
  std::vector<Bytes> beginning(count);
  std::vector<Bytes> ending(count);
  Bytes evicted;
  std::priority_queue<Segment> candidates;
  auto next_segment = segments.begin();
  for (std::uint64_t now = 0; now < count; ++now) {
    evicted = evicted + beginning[now] - ending[now];
    for (; next_segment != segments.end() && next_segment->begin == now; ++next_segment) {
      candidates.push(*next_segment);
    }
    const Bytes required = demand[(origin + now) % count].saturating_sub(capacity);
    for (; evicted < required && !candidates.empty(); candidates.pop()) {
      const Segment& victim = candidates.top();
      if (victim.end <= now || is_evicted[victim.interval]) continue;
      is_evicted[victim.interval] = true;
      const IdleInterval& interval = intervals[victim.interval];
      evicted += interval.size;
      if (victim.end < count) ending[victim.end] += interval.size;
      if (const std::uint64_t begin = get_begin(interval); begin > now) {
        beginning[begin] += interval.size;
      }
    }
  }
  return is_evicted;
}

}  // namespace spillway
