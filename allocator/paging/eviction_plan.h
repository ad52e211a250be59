// Chooses the buffers to evict in an iteration that repeats. Pure arithmetic.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/units.h"

namespace spillway {

/// The operators between two uses of a buffer. They may continue into the next iteration.
struct IdleInterval {
  /// The index of the first, modulo the length of the iteration.
  std::uint64_t begin;
  /// If it is at least the length of the iteration, the buffer is idle throughout.
  std::uint64_t length;
  Bytes size;
  /// Orders the intervals that last for most of the iteration. Zero if it has none.
  std::uint32_t priority = 0;
};

/// Returns whether to evict the buffer of each interval, so that no operator's `demand` exceeds
/// `capacity` where that is possible. It evicts the buffer whose next use is farthest (Belady).
///
/// Buffers that are used once in an iteration all relieve about the same operators, and that rule
/// would choose adjacent ones, whose transfers then saturate the link in one part of the iteration.
/// So these are evicted first, by `priority`.
std::vector<bool> plan_evictions(std::span<const Bytes> demand,
                                 std::span<const IdleInterval> intervals, Bytes capacity);

}  // namespace spillway
