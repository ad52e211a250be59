// The state machine of one GPU's spilling. It has no lock, and calls nothing.
#pragma once

#include <cstdint>
#include <utility>

#include "base/units.h"

namespace spillway {

class SpillState {
 public:
  ///   kFitting --overflow--> kSpilling --all state is back--> kRecovered
  ///                              ^------------overflow------------'
  enum class Phase : std::uint8_t { kFitting, kSpilling, kRecovered };

  /// Under `spill:auto`, overflow ends after this many incurable iterations in a row.
  static constexpr int kMaxIncurableIterations = 3;

  [[nodiscard]] Phase get_phase() const { return phase_; }
  [[nodiscard]] bool is_training() const { return is_training_; }
  [[nodiscard]] bool has_given_up() const { return incurable_count_ >= kMaxIncurableIterations; }
  /// By how much the last iteration overflowed beyond what moving blocks could resolve.
  [[nodiscard]] Bytes get_incurable_bytes() const { return incurable_bytes_; }

  /// Returns whether the previous job was failing, so that its demand says nothing of this one.
  bool begin_training() {
    is_training_ = true;
    incurable_count_ = 0;
    is_history_stale_ |= is_failing_;
    return std::exchange(is_failing_, false);
  }

  /// Returns the previous phase.
  Phase record_overflow() {
    has_iteration_overflowed_ = true;
    return std::exchange(phase_, Phase::kSpilling);
  }

  void record_oom_error() { is_failing_ = true; }

  /// Returns whether the history of peaks is another job's.
  bool begin_rebalance() { return std::exchange(is_history_stale_, false); }

  /// `shortfall`: the bytes over capacity, with the blocks where they are now. `fits`: whether the
  /// job needs nothing on the host, and has no movable block there.
  void end_iteration(Bytes shortfall, bool fits) {
    incurable_bytes_ = std::exchange(has_iteration_overflowed_, false) ? shortfall : 0_B;
    is_failing_ = incurable_bytes_ > 0_B;
    incurable_count_ = is_failing_ ? incurable_count_ + 1 : 0;
    if (fits) phase_ = Phase::kRecovered;
  }

 private:
  Phase phase_ = Phase::kFitting;
  bool is_training_ = false;
  bool has_iteration_overflowed_ = false;
  bool is_failing_ = false;
  bool is_history_stale_ = false;
  int incurable_count_ = 0;
  Bytes incurable_bytes_;
};

}  // namespace spillway
