// The C interface: statistics.
#include <cstring>

#include "api/arguments.h"
#include "api/errors.h"
#include "api/instance.h"
#include "api/spillway.h"

using namespace spillway;

bool spillway_is_active() { return instance::running != nullptr; }

spillway_status spillway_get_stats(int device, spillway_stats* stats, size_t size) {
  const spillway_status cleared =
      translate_exceptions([&] { std::memset(&require_non_null(stats), 0, size); });
  if (cleared != SPILLWAY_OK) return cleared;
  return with_device(device, [&](DeviceState& state) {
    const auto [breakdown, heap, host, stuck_on_host, stall_time] = state.get_statistics();
    // In a private pool, all that is free is stranded: nothing else can use it.
    const Stats& all = heap.all;
    const std::uint64_t native_live =
        std::min(all.requested_bytes.native, all.allocated_bytes.native);
    const spillway_stats result{
        .reserved_bytes = breakdown.reserved.count + all.reserved_bytes.native,
        .live_bytes = breakdown.live.count + native_live,
        .rounding_bytes = breakdown.rounding.count + all.allocated_bytes.native - native_live,
        .stranded_bytes =
            breakdown.stranded.count + all.reserved_bytes.native - all.active_bytes.native,
        .waiting_bytes =
            breakdown.waiting.count + all.active_bytes.native - all.allocated_bytes.native,
        .idle_bytes = breakdown.idle.count,
        .peak_reserved_bytes = all.reserved_bytes.get_peak(),
        .peak_live_bytes = all.requested_bytes.get_peak(),
        .misses = heap.counters.misses,
        .pages_moved = heap.counters.pages_moved,
        .driver_calls = heap.counters.driver_calls,
        .host_bytes = host.requested_bytes.current,
        .peak_host_bytes = host.requested_bytes.get_peak(),
        .pinned_bytes = host.reserved_bytes.current,
        .stuck_host_bytes = std::min(stuck_on_host.count, host.requested_bytes.current),
        .overflowed_bytes = heap.counters.overflowed.count,
        .moved_to_host_bytes = heap.counters.moved_to_host.count,
        .moved_to_device_bytes = heap.counters.moved_to_device.count,
        .private_pool_bytes = all.reserved_bytes.native,
        .stall_microseconds =
            static_cast<std::uint64_t>(stall_time / std::chrono::microseconds(1))};
    std::memcpy(stats, &result, std::min(size, sizeof result));
  });
}

spillway_status spillway_reset_peaks(int device) {
  return with_device(device, [](DeviceState& state) { state.reset_peaks(); });
}

spillway_status spillway_reset_totals(int device) {
  return with_device(device, [](DeviceState& state) { state.reset_totals(); });
}
