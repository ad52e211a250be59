// One GPU's blocks in pinned host memory. Memory is pinned in segments, and no block crosses from
// one to the next, because a copy cannot.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "heap/block_store.h"
#include "heap/host_segment_policy.h"
#include "heap/pinned_memory.h"

namespace spillway {

/// Paged blocks come and go in every iteration, in sizes that may change, so they share any
/// segment.
enum class HostAllocReason : std::uint8_t { kOverflow, kMove, kPaging };

/// Any thread may call it. Its lock comes before a device heap's.
class HostHeap {
 public:
  /// `on_live_bytes` gets each new total, under the lock.
  HostHeap(int ordinal, RegionDirectory& directory, PinnedMemory& pinned, const Config& config,
           std::function<void(Bytes)> on_live_bytes);

  /// Throws HostAllocError.
  Address allocate(Bytes requested, const Stream& stream, HostAllocReason reason);
  /// As `DeviceHeap::try_free`.
  bool try_free(Region& region, Address address);

  /// Calls `action(BlockStore&)` under the lock.
  auto with_blocks(const auto& action) {
    const HeapLock lock(mutex_);
    return action(blocks_);
  }

  /// Unpins the idle segments. Returns false if the device stayed busy for too long.
  bool empty_cache();
  /// Returns the live blocks that were allocated before the iteration that ends now.
  std::vector<Range> end_iteration();
  /// Recomputes every total, and throws std::logic_error at the first broken invariant.
  void validate();

 private:
  /// Whether a block may go only where `segment_policy_` allows, or in any span that fits.
  enum class Fit : std::uint8_t { kWithinPolicy, kAny };

  /// The free and pending memory, once every stream has finished with it.
  struct UnusedMemory {
    Bytes largest_range;
    /// In segments that have no live block.
    Bytes releasable;
  };

  [[nodiscard]] Range find_segment(Address address) const SPILLWAY_REQUIRES(mutex_);
  [[nodiscard]] Bytes get_demand(Bytes size) const SPILLWAY_REQUIRES(mutex_);
  [[nodiscard]] Bytes get_pinned_bytes() const SPILLWAY_REQUIRES(mutex_);
  [[nodiscard]] UnusedMemory measure_unused_memory() const SPILLWAY_REQUIRES(mutex_);
  [[nodiscard]] bool is_within_policy(const Span& span, Bytes size) const SPILLWAY_REQUIRES(mutex_);
  [[nodiscard]] Bytes choose_segment_size(Bytes size, Bytes headroom, Fit fit) const
      SPILLWAY_REQUIRES(mutex_);
  [[nodiscard]] Span* find_best_fit(const StreamState& owner, Bytes size, Fit fit) const
      SPILLWAY_REQUIRES(mutex_);
  Span* find_span(StreamState& owner, Bytes size, Fit fit) SPILLWAY_REQUIRES(mutex_);
  Span* grow(const HeapLock& lock, StreamState& owner, Bytes size, Fit fit)
      SPILLWAY_REQUIRES(mutex_);
  Span* wait_for_span(const HeapLock& lock, StreamState& owner, Bytes size, Fit fit,
                      Deadline deadline) SPILLWAY_REQUIRES(mutex_);
  Span* enforce_pinned_limit(const HeapLock& lock, StreamState& owner, Bytes size, Fit fit)
      SPILLWAY_REQUIRES(mutex_);
  Span* pin_segment(const HeapLock& lock, StreamState& owner, Bytes size) SPILLWAY_REQUIRES(mutex_);
  bool unpin_idle_segments(const HeapLock& lock, Deadline deadline) SPILLWAY_REQUIRES(mutex_);

  const int ordinal_;
  PinnedMemory& pinned_;
  const std::function<void(Bytes)> on_live_bytes_;

  SpinLock mutex_;
  BlockStore blocks_ SPILLWAY_GUARDED_BY(mutex_);
  /// By the start of each pinned segment, the unavailable span that follows it.
  std::map<Address, Span*> guard_spans_ SPILLWAY_GUARDED_BY(mutex_);
  HostSegmentPolicy segment_policy_ SPILLWAY_GUARDED_BY(mutex_);
  /// The size of the segments that threads are pinning now, outside the lock.
  Bytes pinning_bytes_ SPILLWAY_GUARDED_BY(mutex_);
  /// Until it completes, the device is known to be stalled and the pinned limit is not waited for.
  FenceValue timed_out_fence_ SPILLWAY_GUARDED_BY(mutex_) = FenceValue::kComplete;
  std::uint32_t iteration_ SPILLWAY_GUARDED_BY(mutex_) = 0;
};

}  // namespace spillway
