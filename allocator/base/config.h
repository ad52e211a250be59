// What a user may tune in the allocator.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

#include "base/units.h"

namespace spillway {

enum class LogLevel : std::uint8_t { kDebug, kInfo, kWarning, kOff };

enum class SpillMode : std::uint8_t { kAuto, kAll, kOff };

struct Config {
  /// How much a heap may grow to avoid remapping, as a share of the peak of live bytes.
  double slack = 0.01;
  /// How long to wait for other streams when memory is short, and in `empty_cache`. Also the
  /// timeout for another process's pinning, when its outcome decides a request.
  std::chrono::milliseconds timeout = std::chrono::seconds(60);

  SpillMode spill = SpillMode::kAuto;
  /// Under SpillMode::kAuto, a job that paging slows by more than this factor ends with an error.
  double max_slowdown = 10;
  /// The most that this process pins. By default, its share of what the host has free.
  std::optional<Bytes> host_limit;
  /// The job's ranks on this machine according to its launcher, including those yet to start.
  unsigned local_rank_count = 1;
  /// Device memory left to other libraries while spilling. By default it follows the GPU's size.
  std::optional<Bytes> headroom;
};

}  // namespace spillway
