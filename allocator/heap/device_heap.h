// The memory of one GPU: its lock, and the inline paths of allocation and freeing.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "heap/block_store.h"
#include "heap/lifetime_predictor.h"
#include "heap/miss_handler.h"
#include "heap/page_table.h"

namespace spillway {

struct MemoryDemand {
  /// Of the live bytes on the device and the host together.
  Bytes peak;
  /// The most that was stranded at a time when memory was short.
  Bytes stranded;
  /// What the heap holds, plus what it could still get.
  Bytes capacity;
};

struct DeviceSnapshot {
  MemoryBreakdown breakdown;
  HeapStats stats;
};

/// Any thread may call it.
class DeviceHeap {
 public:
  /// Creates no context, and takes no memory from the device.
  DeviceHeap(int ordinal, RegionDirectory& directory, const Config& config);

  [[nodiscard]] int get_ordinal() const { return ordinal_; }
  [[nodiscard]] Bytes get_total_memory() const { return total_memory_; }
  [[nodiscard]] bool is_integrated() const { return is_integrated_; }

  /// `requested` is not zero, and `stream` is of this device. Throws DeviceOomError.
  Address allocate(Bytes requested, const Stream& stream,
                   ReservePolicy policy = ReservePolicy::kKeep) {
    const HeapLock lock(mutex_);
    StreamState& owner = blocks_.streams.get_local_state(stream);
    if (requested > misses_.limits.hard) [[unlikely]] {
      misses_.throw_oom(requested, policy, false);
    }
    const Bytes size = round_up(requested, kBlockUnit);
    const Pool pool = get_pool_for(size);
    if (!owner.pending_free_sizes.empty()) [[unlikely]] {
      poll_exact_fit(owner, size);
    }
    Span* free_span = owner.bins[pool].find(size);
    if (free_span == nullptr) [[unlikely]] {
      free_span = misses_.handle_miss(lock, owner, requested, policy);
    }

    Span* block = nullptr;
    if (pool == Pool::kSmall) {
      block = blocks_.spans.take({.span = free_span, .end = End::kFront}, size);
    } else {
      const bool long_lived = lifetimes_.predict_long_lived(size);
      block = blocks_.spans.take(choose_split_point(owner.bins[pool], free_span, size, long_lived),
                                 size);
      block->long_lived = long_lived;
      block->allocated_at = lifetimes_.advance_clock();
    }
    return blocks_.mark_allocated(*block, requested);
  }

  /// `region` is this heap's, and contains `address`. Returns false, having done nothing, if the
  /// block has attributes.
  bool try_free(Region& region, Address address) {
    const HeapLock lock(mutex_);
    Span& block = BlockStore::get_live_block(region, address);
    if (block.has_attributes) [[unlikely]] {
      return false;
    }
    if (block.pool == Pool::kLarge) {
      block.long_lived = false;
      lifetimes_.record_lifetime(block.size, block.allocated_at,
                                 blocks_.stats.pools[Pool::kLarge].allocation.current);
    }
    blocks_.free(region, block);
    return true;
  }

  /// Calls `action(BlockStore&)` under the lock.
  auto with_blocks(const auto& action) {
    const HeapLock lock(mutex_);
    return action(blocks_);
  }
  /// Calls `action(PageTable&)` under the lock.
  auto with_pages(const auto& action) {
    const HeapLock lock(mutex_);
    return action(pages_);
  }
  /// Calls `action(driver::Device&)` under the lock.
  auto with_device(const auto& action) {
    const HeapLock lock(mutex_);
    return action(blocks_.streams.get_device());
  }

  /// Whether `allocate` would find a free span at once.
  bool has_cached_block(Bytes requested, const Stream& stream);
  /// Makes that so if it can without waiting. `stream` is not capturing.
  CacheResult try_to_cache(Bytes requested, const Stream& stream, ReservePolicy policy);
  /// Releases all idle memory to the driver. Returns false if the device stayed busy for so long
  /// that some is still held.
  bool empty_cache();
  void enable_peer_access(int peer);

  // ---- Streams and graphs ----

  /// Whether a graph is being captured, on `stream` or on any registered stream.
  bool is_capturing(const Stream& stream);
  /// The fence completes after the work now queued on every stream.
  FenceValue issue_fence();
  /// Polls the fence. Returns false after `timeout`, or the `wait` setting if that is shorter.
  bool wait_for_fence(FenceValue fence, std::chrono::milliseconds timeout);
  /// While `referenced`, the pages in use now keep their addresses after they are freed, unless
  /// memory is short or the cache is emptied. PyTorch unmaps them at the same times.
  void set_graph_referenced(bool referenced);

  // ---- Limits ----

  void set_memory_fraction(double fraction);
  double get_memory_fraction();
  MissHandler::Limits get_limits();
  void set_reserve(Bytes reserve);
  /// Also releases the idle memory above `limit`.
  void set_soft_limit(std::optional<Bytes> limit);

  // ---- Statistics ----

  DeviceSnapshot take_snapshot();
  /// What is live, and what PyTorch's native allocator holds.
  Bytes get_used_bytes();
  /// What is idle, and what the heap could still get.
  Bytes get_available_bytes();
  MemoryDemand get_demand();
  /// Measures the peak and the stranded bytes again, starting from those of `floor`.
  void reset_demand(const MemoryDemand& floor = {});
  void set_host_bytes(Bytes live);
  void set_native_stats(const NativeStats& native);
  void set_trace_listener(TraceListener* listener);
  /// Of the time for which there has been a trace listener.
  std::vector<UsageSampler::Sample> get_usage_samples();

  /// Recomputes every total, and throws std::logic_error at the first broken invariant.
  void validate();

 private:
  void poll_exact_fit(const StreamState& owner, Bytes size) SPILLWAY_REQUIRES(mutex_);

  SpinLock mutex_;
  BlockStore blocks_ SPILLWAY_GUARDED_BY(mutex_);
  PageTable pages_ SPILLWAY_GUARDED_BY(mutex_);
  MissHandler misses_ SPILLWAY_GUARDED_BY(mutex_);
  LifetimePredictor lifetimes_ SPILLWAY_GUARDED_BY(mutex_);
  double memory_fraction_ SPILLWAY_GUARDED_BY(mutex_) = 1.0;

  const int ordinal_;
  const Bytes total_memory_;
  const bool is_integrated_;
};

}  // namespace spillway
