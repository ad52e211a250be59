// The cost model: the simulated duration of each driver call and transfer.
#pragma once

#include <chrono>
#include <cstddef>

namespace simulator {

using Duration = std::chrono::nanoseconds;
using std::chrono_literals::operator""ns;
using std::chrono_literals::operator""us;
using std::chrono_literals::operator""ms;

/// Measured on an H200 by `./dev gpu-check`, and rounded. docs/simulator.md gives the method.
struct Costs {
  Duration reserve_addresses = 2us;
  Duration create = 9us;
  Duration map = 6us;
  Duration set_access = 23us;  // for each handle and device
  Duration unmap = 20us;       // for each handle
  Duration release = 10us;
  Duration malloc = 38us;
  Duration free = 37us;
  Duration release_per_mib = 260ns;
  // Bandwidths in GB/s, which equals bytes per nanosecond.
  double pinning = 3.1;
  double copy = 42.4;  // with both directions busy
  double kernel_read = 51.1;
  double kernel_write = 52.6;

  [[nodiscard]] Duration get_release_time(std::size_t bytes) const {
    return release_per_mib * static_cast<Duration::rep>(bytes >> 20U);
  }
};

/// Returns the defaults, or the values in SIMULATED_GPU_COSTS: every field, in declaration order.
const Costs& get_costs();

inline Duration compute_transfer_time(std::size_t bytes, double rate) {
  return Duration(static_cast<Duration::rep>(static_cast<double>(bytes) / rate));
}

// These are chosen to be strict, not measured: the host runs a thousand launches ahead of the
// device, and even an event on an idle stream does not complete immediately.
inline constexpr Duration kLaunchTime = 5us;
inline constexpr Duration kOperationLatency = 5ms;
inline constexpr Duration kEventLatency = 3us;
inline constexpr Duration kFirstPollTime = 1us;

/// For each stream. It is undocumented; stackoverflow.com/q/53970187 measured it with three
/// streams.
inline constexpr std::size_t kLaunchQueueDepth = 1024;

}  // namespace simulator
