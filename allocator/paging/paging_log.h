// The log messages about paging.
#pragma once

#include <algorithm>
#include <array>
#include <format>
#include <ranges>
#include <string>

#include "offload/spill_log.h"
#include "paging/buffer.h"
#include "paging/slowdown_monitor.h"

namespace spillway {

/// Such as "6.00 GiB (weights 5.00 GiB, activations 1.00 GiB)".
inline std::string format_categories(const CategoryBytes& sizes) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"weights", "gradients", "optimizer state", "activations", "other"});
  std::string parts;
  for (const auto& [name, size] : std::views::zip(kNames, sizes.values)) {
    if (size > 0_B) parts += std::format("{}{} {}", parts.empty() ? "" : ", ", name, size);
  }
  return parts.empty() ? "nothing" : std::format("{} ({})", sizes.get_total(), parts);
}

inline std::string format_slowdown(double slowdown) {
  return slowdown >= SlowdownMonitor::kMaxMeasurable / 10
             ? std::format("over {:.0f}", SlowdownMonitor::kMaxMeasurable / 10)
             : std::format("{:.{}f}", slowdown, slowdown < 10 ? 2 : 0);
}

/// Calls must be serialized.
class PagingLog {
 public:
  PagingLog(int ordinal, LogCallback log) : ordinal_(ordinal), log_(std::move(log)) {}

  /// Logs a change by a quarter, but only at exponentially increasing intervals if they continue.
  void log_iteration(const CategoryBytes& on_host, double slowdown) {
    const auto has_changed = [](double previous, double current) {
      return std::max(previous, current) > 1.25 * std::min(previous, current);
    };
    const auto size = static_cast<double>(on_host.get_total().count);
    if (++skipped_count_ < interval_ ||
        !(has_changed(logged_size_, size) || has_changed(logged_slowdown_, slowdown))) {
      return;
    }
    logged_size_ = size;
    logged_slowdown_ = slowdown;
    skipped_count_ = 0;
    interval_ = std::min(2 * interval_, kMaxInterval);
    log_(LogLevel::kInfo,
         std::format("GPU {} pages {} to the host. Transfers and overflow make the job take {} "
                     "times as long (measured).",
                     ordinal_, format_categories(on_host), format_slowdown(slowdown)));
  }

  void log_stop() {
    *this = PagingLog(ordinal_, log_);
    log_(LogLevel::kInfo, std::format("the job fits on GPU {} again, so paging stops", ordinal_));
  }

  void log_error(const std::exception& error) {
    if (std::exchange(has_logged_error_, true)) return;
    log_(LogLevel::kWarning,
         std::format("warning: a transfer on GPU {} failed, so its tensor did not move: {}",
                     ordinal_, error.what()));
  }

 private:
  static constexpr std::uint64_t kMaxInterval = 1024;

  int ordinal_;
  LogCallback log_;
  double logged_size_ = 0;
  double logged_slowdown_ = 0;
  std::uint64_t skipped_count_ = 0;
  std::uint64_t interval_ = 1;
  bool has_logged_error_ = false;
};

}  // namespace spillway
