// Decides how many bytes belong on the host, and which blocks. Pure arithmetic.
#pragma once

#include <algorithm>
#include <deque>
#include <optional>
#include <vector>

#include "base/config.h"
#include "heap/device_heap.h"
#include "offload/block_attributes.h"

namespace spillway {

/// Large blocks leave this free while spilling, for small ones and for kernels that load late.
inline Bytes compute_reserve(Bytes limit) {
  return std::clamp(round_up(limit / 256, kPage), 4_MiB, 256_MiB);
}

/// The most that the heap holds while spilling, unless a request would fail otherwise.
inline Bytes compute_ceiling(Bytes capacity, Bytes reserve, const Config& config) {
  const Bytes default_headroom = std::clamp(capacity / 32, 4_MiB, 1_GiB);
  return capacity.saturating_sub(std::max(reserve, config.headroom.value_or(default_headroom)));
}

/// The peaks of recent iterations. The window doubles each time that blocks were restored too
/// soon, so that a rare long batch does not make them thrash.
class PeakHistory {
 public:
  void add_peak(Bytes peak) {
    peaks_.push_back(peak);
    if (peaks_.size() <= window_size_) return;
    const Bytes previous_max = get_max_peak();
    peaks_.pop_front();
    has_max_expired_ |= get_max_peak() < previous_max;
  }
  [[nodiscard]] Bytes get_max_peak() const {
    return peaks_.empty() ? 0_B : std::ranges::max(peaks_);
  }

  void record_move(bool to_host) {
    if (to_host && was_restored_on_expiry_)
      window_size_ = std::min(2 * window_size_, kMaxWindowSize);
    if (to_host) has_max_expired_ = false;
    was_restored_on_expiry_ = has_max_expired_;
  }

  /// It is measured only while memory is short, so it is kept for as long as spilling lasts.
  Bytes max_stranded;

 private:
  static constexpr std::size_t kMaxWindowSize = 4096;

  std::size_t window_size_ = 16;
  bool has_max_expired_ = false;
  bool was_restored_on_expiry_ = false;
  std::deque<Bytes> peaks_;
};

/// The targets of one rebalance. `movable_host_bytes` below is what is on the host after it.
class RebalancePlan {
 public:
  /// `stuck_bytes` are on the host and cannot move.
  RebalancePlan(const MemoryDemand& demand, const PeakHistory& history, Bytes stuck_bytes,
                Bytes reserve, const Config& config)
      : min_capacity_((demand.peak + demand.stranded + reserve).saturating_sub(stuck_bytes)),
        capacity_(demand.capacity),
        ceiling_(compute_ceiling(capacity_, reserve, config)) {
    // The heap needs its slack to reach a steady state with no driver calls.
    const Bytes margin = std::max(capacity_.scale(config.slack), history.max_stranded + kPage);
    needed_ = (std::max(demand.peak, history.get_max_peak()) + margin).saturating_sub(stuck_bytes);
  }

  [[nodiscard]] Bytes get_target_host_bytes() const { return needed_.saturating_sub(ceiling_); }
  /// The headroom shrinks if too little could move.
  [[nodiscard]] Bytes get_soft_limit(Bytes movable_host_bytes) const {
    return std::max(ceiling_, needed_.saturating_sub(movable_host_bytes));
  }
  /// By how much the last peak still exceeds the device.
  [[nodiscard]] Bytes get_shortfall(Bytes movable_host_bytes) const {
    return min_capacity_.saturating_sub(movable_host_bytes + capacity_);
  }

 private:
  Bytes min_capacity_;
  Bytes capacity_;
  Bytes ceiling_;
  Bytes needed_;
};

/// Selects blocks one at a time, since a mover may decline. `blocks` are in address order, so that
/// equal ones are evicted together and free whole pages.
class EvictionSelector {
 public:
  explicit EvictionSelector(std::vector<MovableBlock> blocks) : blocks_(std::move(blocks)) {
    std::ranges::stable_sort(blocks_, std::greater{}, &MovableBlock::size);
  }

  /// In the first class that has any, the largest block within `missing`, or else the smallest.
  std::optional<MovableBlock> select_eviction(Bytes missing) {
    for (const auto eviction_class : {EvictionClass::kSpillable, EvictionClass::kLastResort}) {
      auto chosen = blocks_.end();
      for (auto block = blocks_.begin(); block != blocks_.end(); ++block) {
        if (block->on_host || block->attributes.eviction_class != eviction_class) continue;
        if (chosen == blocks_.end() || block->size < chosen->size) chosen = block;
        if (block->size <= missing) break;
      }
      if (chosen != blocks_.end()) return remove_block(chosen);
    }
    return std::nullopt;
  }

  /// In the last class that has one, the largest block within `spare`.
  std::optional<MovableBlock> select_restore(Bytes spare) {
    for (const auto eviction_class : {EvictionClass::kLastResort, EvictionClass::kSpillable}) {
      const auto chosen = std::ranges::find_if(blocks_, [&](const MovableBlock& block) {
        return block.on_host && block.attributes.eviction_class == eviction_class &&
               block.size <= spare;
      });
      if (chosen != blocks_.end()) return remove_block(chosen);
    }
    return std::nullopt;
  }

 private:
  MovableBlock remove_block(std::vector<MovableBlock>::iterator block) {
    const MovableBlock removed = *block;
    blocks_.erase(block);
    return removed;
  }

  std::vector<MovableBlock> blocks_;
};

}  // namespace spillway
