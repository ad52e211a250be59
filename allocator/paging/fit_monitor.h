// Decides when a job has fitted for long enough that paging stops. Pure arithmetic.
#pragma once

#include <algorithm>
#include <optional>
#include <utility>

#include "paging/access_history.h"

namespace spillway {

/// Times and lengths are in operators.
class FitMonitor {
 public:
  /// Each start doubles the wait, so that a rare large batch does not cause thrashing.
  void record_start() {
    required_count_ = std::clamp(2 * required_count_, kMinIterationCount, kMaxIterationCount);
    last_flush_.reset();
  }

  /// The job needs more than the device has.
  void record_pressure(Position now, Position iteration_length) {
    last_pressure_ = now;
    length_at_pressure_ = iteration_length;
    iteration_count_ = 0;
  }

  void end_iteration() { ++iteration_count_; }

  /// A job need not mark its iterations, so their lengths count too.
  [[nodiscard]] bool has_fitted(Position now, Position iteration_length) const {
    const Position length = std::max(length_at_pressure_, iteration_length);
    return iteration_count_ > required_count_ ||
           now - last_pressure_ > (required_count_ + 1) * length;
  }

  /// Records an `empty_cache`. Returns whether there has been pressure since an earlier one.
  bool record_flush(Position now) {
    const std::optional<Position> previous = std::exchange(last_flush_, now);
    return previous && last_pressure_ > *previous;
  }

 private:
  static constexpr std::uint64_t kMinIterationCount = 16;
  static constexpr std::uint64_t kMaxIterationCount = 4096;

  std::uint64_t required_count_ = 0;
  Position last_pressure_ = 0;
  Position length_at_pressure_ = 0;
  /// Since the last pressure.
  std::uint64_t iteration_count_ = 0;
  std::optional<Position> last_flush_;
};

}  // namespace spillway
