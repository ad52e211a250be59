// The log messages about spilling.
#pragma once

#include <algorithm>
#include <format>
#include <functional>
#include <string>

#include "base/config.h"
#include "base/format_bytes.h"

namespace spillway {

using LogCallback = std::function<void(LogLevel, const std::string&)>;

class SpillLog {
 public:
  SpillLog(int ordinal, LogCallback log) : ordinal_(ordinal), log_(std::move(log)) {}

  void log_first_overflow(Bytes requested) const {
    log_(LogLevel::kWarning,
         std::format("warning: GPU {} is full, so spilling to pinned host memory starts, with {}. "
                     "The next few iterations are the slowest.",
                     ordinal_, requested));
  }

  /// Logs only if `host_bytes` has changed by a quarter. Calls must be serialized.
  void log_host_bytes(Bytes host_bytes) {
    if (std::max(host_bytes, logged_) <= std::min(host_bytes, logged_).scale(1.25)) return;
    logged_ = host_bytes;
    log_(LogLevel::kInfo, host_bytes == 0_B
                              ? std::format("all of GPU {}'s state is back on the GPU", ordinal_)
                              : std::format("GPU {} keeps {} on the host, which adds {}", ordinal_,
                                            host_bytes, format_cost(host_bytes)));
  }

 private:
  /// The time to transfer `size` in each direction at once, at 42 GB/s (measured) and 19
  /// (published).
  static std::string format_cost(Bytes size) {
    const auto format_time = [size](double bytes_per_millisecond) {
      const double milliseconds = static_cast<double>(size.count) / bytes_per_millisecond;
      return std::format("{:.{}f}", milliseconds, milliseconds < 10 ? 1 : 0);
    };
    return std::format("about {} ms a step on PCIe 5, or {} on PCIe 4", format_time(42e6),
                       format_time(19e6));
  }

  int ordinal_;
  LogCallback log_;
  Bytes logged_;
};

}  // namespace spillway
