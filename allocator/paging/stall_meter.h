// Measures on the GPU's clock how long the program's streams wait for transfers, or run kernels on
// host memory.
#pragma once

#include <chrono>
#include <deque>
#include <optional>
#include <vector>

#include "driver/device.h"

namespace spillway {

using Seconds = std::chrono::duration<double>;

struct StallTotals {
  /// From the start of the first stall to the end of the last one that has finished.
  Seconds elapsed{};
  Seconds stalled{};
};

/// Needs the pager's lock. A driver error only loses a measurement.
class StallMeter {
 public:
  explicit StallMeter(driver::Device& device) : device_(device) {}

  /// Returns false, having done nothing, if a stall has already begun.
  bool begin_stall(CUstream stream) noexcept;
  /// Does nothing unless a stall has begun.
  void end_stall() noexcept;
  StallTotals poll_totals() noexcept;

 private:
  struct Stall {
    CUstream stream;
    CUevent begin;
    CUevent end;
  };

  CUevent record_event(CUstream stream);

  driver::Device& device_;
  std::optional<Stall> open_stall_;
  std::deque<Stall> pending_stalls_;
  CUevent last_end_ = nullptr;
  std::vector<CUevent> spare_events_;
  StallTotals totals_;
};

/// Measures a stall for a scope, unless one has begun already.
class ScopedStall {
 public:
  ScopedStall(StallMeter& meter, CUstream stream)
      : meter_(meter), has_begun_(meter.begin_stall(stream)) {}
  ScopedStall(const ScopedStall&) = delete;
  ScopedStall& operator=(const ScopedStall&) = delete;
  ~ScopedStall() {
    if (has_begun_) meter_.end_stall();
  }

 private:
  StallMeter& meter_;
  bool has_begun_;
};

}  // namespace spillway
