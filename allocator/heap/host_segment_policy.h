// Decides the sizes of pinned segments and which blocks may share one, so that pinned memory stays
// within 1.25 times the peak of live host bytes plus 256 MiB. Pure arithmetic: no driver calls.
//
// A segment can be unpinned only as a whole, so its smallest block can keep all of it pinned. Its
// *potential waste* is its size less that block's. The sum of that is kept within the allowance, a
// quarter of the peak plus a constant. Unpinning the idle segments then always restores the limit.
//
// No policy can both do that and never unpin in steady state: a step that uses one large block and
// then many small ones needs them to share a segment. So if the evictions repeat while the peak
// does not grow, blocks may share any segment until the peak grows again.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "base/pool.h"

namespace spillway {

/// `size` is a multiple of kHostBlockUnit, and `demand` is the live bytes with that block included.
class HostSegmentPolicy {
 public:
  [[nodiscard]] Bytes get_pinned_limit(Bytes demand) const {
    return std::max(peak_, demand) + get_allowance(demand);
  }

  [[nodiscard]] bool may_place(Range segment, Bytes size, Bytes demand,
                               std::size_t segment_count) const {
    if (repeat_count_ >= kSteadyStateRepeats || segment_count >= kMaxSegmentCount) return true;
    const auto recorded = potential_waste_.find(segment.begin);
    const Bytes increase =
        (segment.size - size)
            .saturating_sub(recorded != potential_waste_.end() ? recorded->second : 0_B);
    return increase <= get_allowance(demand).saturating_sub(total_potential_waste_);
  }

  /// Small blocks share segments, which grow with `pinned`. A large block gets whole pages. Either
  /// gets exactly `size` once the allowance is spent.
  [[nodiscard]] Bytes choose_segment_size(Bytes size, Bytes demand, Bytes pinned,
                                          std::size_t segment_count) const {
    const Bytes paged = round_up(size, kPage);
    const Bytes shared =
        std::min(round_down(pinned / kPinnedPerSharedByte, kPage), kLargestSharedSegment);
    for (const Bytes candidate : {std::max(paged, shared), paged}) {
      if (may_place({.size = candidate}, size, demand, segment_count)) return candidate;
    }
    return size;
  }

  /// For paged blocks, whose free neighbours coalesce within a large segment.
  [[nodiscard]] static Bytes choose_pool_segment_size(Bytes size, Bytes pinned) {
    const Bytes share = std::min(pinned / kPinnedPerSharedByte, kLargestPoolSegment);
    return round_up(size * std::max<std::uint64_t>(share.count / size.count, 1), kPage);
  }

  void record_placement(Range segment, Bytes size, Bytes demand) {
    Bytes& waste = potential_waste_[segment.begin];
    const Bytes increase = (segment.size - size).saturating_sub(waste);
    waste += increase;
    total_potential_waste_ += increase;
    peak_ = std::max(peak_, demand);
    if (peak_ > baseline_peak_.scale(kPeakGrowthFactor)) {
      baseline_peak_ = peak_;
      evictions_.clear();
      last_eviction_iteration_.reset();
      repeat_count_ = 0;
    }
  }

  /// The segment that begins at `begin` has no block.
  void record_idle(Address begin) {
    if (const auto entry = potential_waste_.extract(begin))
      total_potential_waste_ -= entry.mapped();
  }

  /// The idle segments were unpinned to keep a request within the limit.
  void record_eviction(Bytes size, Bytes demand, std::uint32_t iteration) {
    if (evictions_.size() == kMaxEvictionHistory) evictions_.clear();
    const bool is_same_request = !evictions_.emplace(size, demand).second;
    const bool is_later_iteration = last_eviction_iteration_.value_or(iteration) != iteration;
    last_eviction_iteration_ = iteration;
    if (is_same_request || is_later_iteration) ++repeat_count_;
  }

 private:
  static constexpr Bytes kLargestSharedSegment = 64_MiB;
  static constexpr Bytes kLargestPoolSegment = 4_GiB;
  static constexpr std::uint64_t kPinnedPerSharedByte = 8;
  /// Half of the 256 MiB. The other half covers the rounding of blocks to kHostBlockUnit.
  static constexpr Bytes kBaseAllowance = 128_MiB;
  /// Beyond this, blocks share segments regardless. Each segment takes two of the process's memory
  /// mappings, of which Linux allows 65,530 by default.
  static constexpr std::size_t kMaxSegmentCount = 4096;
  static constexpr std::uint64_t kSteadyStateRepeats = 3;
  static constexpr double kPeakGrowthFactor = 1.125;
  static constexpr std::size_t kMaxEvictionHistory = 1024;

  [[nodiscard]] Bytes get_allowance(Bytes demand) const {
    return (std::max(peak_, demand) / 4) + kBaseAllowance;
  }

  /// Never reset, because many programs reset the statistics' peaks in every step.
  Bytes peak_;
  /// By the start of each segment. It may be too high, since frees are not recorded.
  std::map<Address, Bytes> potential_waste_;
  Bytes total_potential_waste_;

  // The evictions since the peak was `baseline_peak_`.
  Bytes baseline_peak_;
  std::set<std::pair<Bytes, Bytes>> evictions_;
  std::optional<std::uint32_t> last_eviction_iteration_;
  std::uint64_t repeat_count_ = 0;
};

}  // namespace spillway
