// Serves a request for which its stream has no free span: by remapping idle handles, by growing, or
// by waiting for other streams. It also releases idle handles.
#pragma once

#include <exception>
#include <optional>

#include "heap/block_store.h"
#include "heap/growth_budget.h"
#include "heap/page_table.h"
#include "heap/placement.h"

namespace spillway {

/// The device cannot hold a request.
struct DeviceOomError : std::exception {
  Bytes shortfall;
  /// `DeviceHeap::get_used_bytes` at the time.
  Bytes used_bytes;
  bool reserve_would_help = false;
  bool timed_out = false;
};

/// The driver would not map the device's first page, with or without optional flags.
class MappingError : public std::runtime_error {
 public:
  using runtime_error::runtime_error;
};

/// Whether a large block may use the reserve. kKeepHeadroom also keeps the soft limit.
enum class ReservePolicy : std::uint8_t { kKeep, kUse, kKeepHeadroom };

/// kPending: freed memory is still waiting for streams, and may suffice afterwards.
enum class CacheResult : std::uint8_t { kCached, kPending, kFull };

/// Needs the device heap's lock.
class MissHandler {
 public:
  /// Bounds on the reserved bytes.
  struct Limits {
    /// What the memory fraction allows.
    Bytes hard;
    /// The heap grows past it only to avoid failing.
    Bytes soft = kMaxBlockSize;
    /// Large blocks leave this much free, except under ReservePolicy::kUse.
    Bytes reserve;
  };

  MissHandler(BlockStore& blocks, PageTable& pages, const Config& config);

  /// Returns a free span of `owner` that is large enough, or throws DeviceOomError.
  Span* handle_miss(const HeapLock& lock, StreamState& owner, Bytes requested,
                    ReservePolicy policy);
  /// As `handle_miss`, but it neither waits nor throws DeviceOomError.
  CacheResult try_to_cache(StreamState& owner, Bytes size, ReservePolicy policy);
  [[noreturn]] void throw_oom(Bytes requested, ReservePolicy policy, bool timed_out);

  /// Returns false if the device stayed busy until `deadline`, so that some are still held.
  bool release_cached_blocks(const HeapLock& lock, Deadline deadline);
  void release_above_soft_limit();

  /// How much the heap could grow now.
  Bytes get_growth_limit();
  /// What is live, and what PyTorch's native allocator holds.
  [[nodiscard]] Bytes get_used_bytes() const;
  /// Also samples the statistics of stranded memory.
  MemoryBreakdown measure_breakdown();
  /// The idle handles that `user` can use, or all if that is null. Smaller free spans come first.
  [[nodiscard]] std::vector<IdleHandle> find_idle_handles(const StreamState* user) const;

  Limits limits;
  /// The most that was stranded at a time when memory was short.
  Bytes max_stranded;

 private:
  enum class MissPolicy : std::uint8_t { kAllowGrowth, kMinimizeGrowth };

  struct Request {
    StreamState& owner;
    Bytes size;
    ReservePolicy reserve_policy;
  };

  bool poll_streams(const StreamState* requester);
  Span* try_to_find(const Request& request, MissPolicy policy);
  void reserve_region(Bytes size);
  void take_over_spans(const TargetRange& target, StreamState& owner);
  bool map_target(const TargetRange& target, const Request& request, MissPolicy policy);
  void release_mismatched(const TargetRange& target, const StreamState& owner, Bytes growth);
  Bytes get_growth_limit_for(Bytes size, ReservePolicy policy);
  [[nodiscard]] bool has_releasable_memory() const;

  BlockStore& blocks_;
  PageTable& pages_;
  driver::Device& device_;
  HeapStats& stats_;
  GrowthBudget budget_;
  /// Growth that idle handles could not cover because of their size, less what was released for it.
  Bytes mismatched_growth_;
  bool has_mapped_ = false;
};

}  // namespace spillway
