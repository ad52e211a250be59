// Turns stall times into a slowdown, and decides when it has been too high for too long. Pure
// arithmetic.
#pragma once

#include <algorithm>
#include <optional>

#include "paging/stall_meter.h"

namespace spillway {

class SlowdownMonitor {
 public:
  static constexpr Seconds kMinDuration{30};
  static constexpr int kMinIterationCount = 3;
  /// Higher values cannot be measured, since nearly all the time is stalled.
  static constexpr double kMaxMeasurable = 1000;

  explicit SlowdownMonitor(double max_slowdown) : max_slowdown_(max_slowdown) {}

  /// Returns the slowdown since the last result, or nothing if too little time was measured.
  std::optional<double> end_iteration(const StallTotals& totals) {
    const Seconds elapsed = totals.elapsed - previous_.elapsed;
    if (elapsed < kMinInterval) return std::nullopt;
    const Seconds stalled = totals.stalled - std::exchange(previous_, totals).stalled;
    slowdown_ = elapsed / std::max(elapsed - stalled, elapsed / kMaxMeasurable);
    const bool is_slow = slowdown_ > max_slowdown_;
    slow_time_ = is_slow ? slow_time_ + elapsed : Seconds{};
    slow_iteration_count_ = is_slow ? slow_iteration_count_ + 1 : 0;
    return slowdown_;
  }

  /// The last slowdown, if it has exceeded the maximum for long enough to end the job.
  [[nodiscard]] std::optional<double> get_excessive_slowdown() const {
    const bool is_lasting =
        slow_time_ >= kMinDuration && slow_iteration_count_ >= kMinIterationCount;
    return is_lasting ? std::optional(slowdown_) : std::nullopt;
  }

  void reset() {
    slow_time_ = {};
    slow_iteration_count_ = 0;
  }

 private:
  static constexpr Seconds kMinInterval{0.01};

  double max_slowdown_;
  StallTotals previous_;
  double slowdown_ = 1;
  Seconds slow_time_{};
  int slow_iteration_count_ = 0;
};

}  // namespace spillway
