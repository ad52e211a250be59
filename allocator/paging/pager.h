// Pages one GPU's tensors. It is active from an overflow until the job has fitted for a while, and
// receives every access from the client meanwhile.
#pragma once

#include <atomic>
#include <expected>
#include <map>

#include "offload/controller.h"
#include "paging/fit_monitor.h"
#include "paging/paging_log.h"
#include "paging/residency.h"

namespace spillway {

/// Any thread may call it. Its lock comes before those of `offload/` and the heaps.
class Pager final : public PagerInterface {
 public:
  Pager(HeapPair& heaps, OffloadRegistry& registry, SpillController& controller,
        const Config& config, LogCallback log);
  Pager(const Pager&) = delete;
  Pager& operator=(const Pager&) = delete;
  ~Pager() = default;

  /// Without a client, it never starts.
  void set_client(PagingClient& client);
  /// Starts paging, unless it is active.
  void record_overflow(Bytes size);
  [[nodiscard]] bool is_active() const { return is_active_; }

  /// Evicts buffers so that the device heap can serve the request. Returns a denial if the request
  /// must fail instead, because the job has been too slow for too long.
  std::expected<void, SpillDenial> prepare_allocation(Bytes size, const Stream& stream) noexcept;
  /// Call between operators. It evicts trusted buffers until the recent peak fits.
  Balance rebalance(bool iteration_ended);
  /// Call once for each `empty_cache`. It is false if the job has paged since the previous one, and
  /// so would probably pin the same memory again.
  bool may_unpin();
  Seconds get_stall_time();

  std::size_t get_min_buffer_size() noexcept override;
  Buffer* add_buffer(void* owner, void* block, BufferCategory category,
                     bool is_cleared) noexcept override;
  void* remove_buffer(Buffer* buffer) noexcept override;
  void hold_buffers(const OperatorAccesses& accesses) noexcept override;
  void hold_address(Buffer* buffer) noexcept override;
  void keep_address(Buffer* buffer, bool is_kept) noexcept override;
  void release_buffers(std::span<Buffer* const> buffers) noexcept override;
  bool clear_buffer(Buffer* buffer) noexcept override;
  void invalidate_buffers() noexcept override;
  void invalidate_buffer(Buffer* buffer, bool is_permanent) noexcept override;
  void trust_buffer(Buffer* buffer, bool is_last_resort) noexcept override;
  bool is_trusted(const Buffer* buffer) noexcept override;
  void set_category(Buffer* buffer, BufferCategory category) noexcept override;

 private:
  /// Runs `action`, and logs an error from it.
  void try_transfers(const auto& action) noexcept SPILLWAY_REQUIRES(mutex_);
  void record_demand(Bytes demand) SPILLWAY_REQUIRES(mutex_);
  void record_pressure() SPILLWAY_REQUIRES(mutex_);
  void record_operator(const OperatorAccesses& accesses) SPILLWAY_REQUIRES(mutex_);
  void plan_period() SPILLWAY_REQUIRES(mutex_);
  /// In operators. The period alone may be that of an inner loop.
  [[nodiscard]] Position estimate_iteration_length() const SPILLWAY_REQUIRES(mutex_);
  void measure_iteration() SPILLWAY_REQUIRES(mutex_);
  [[nodiscard]] bool should_fetch(const OperatorAccesses& accesses) const SPILLWAY_REQUIRES(mutex_);
  void hold(Buffer& buffer) SPILLWAY_REQUIRES(mutex_);
  void release(Buffer& buffer) SPILLWAY_REQUIRES(mutex_);
  void update_watch(Buffer& buffer) SPILLWAY_REQUIRES(mutex_);
  void invalidate(Buffer& buffer) SPILLWAY_REQUIRES(mutex_);
  void reclaim_host_memory() SPILLWAY_REQUIRES(mutex_);
  void stop_if_fitting() SPILLWAY_REQUIRES(mutex_);
  [[nodiscard]] SpillDenial describe_slowdown(double slowdown) const SPILLWAY_REQUIRES(mutex_);

  HeapPair& heaps_;
  OffloadRegistry& registry_;
  SpillController& controller_;
  const Config config_;
  std::atomic<bool> is_active_ = false;

  Mutex mutex_;
  PagingClient* client_ SPILLWAY_GUARDED_BY(mutex_) = nullptr;
  /// By ID, which is the order of creation.
  std::map<std::uint64_t, Buffer> buffers_ SPILLWAY_GUARDED_BY(mutex_);
  std::uint64_t buffer_count_ SPILLWAY_GUARDED_BY(mutex_) = 0;
  AccessHistory history_ SPILLWAY_GUARDED_BY(mutex_);
  BufferMover mover_ SPILLWAY_GUARDED_BY(mutex_);
  Residency residency_ SPILLWAY_GUARDED_BY(mutex_);
  FitMonitor fit_ SPILLWAY_GUARDED_BY(mutex_);
  SlowdownMonitor slowdown_ SPILLWAY_GUARDED_BY(mutex_);
  PagingLog log_ SPILLWAY_GUARDED_BY(mutex_);
  std::vector<AccessHistory::Input> inputs_ SPILLWAY_GUARDED_BY(mutex_);

  /// Work that visits every buffer waits for these positions, which bounds its cost per operator.
  Position next_plan_ SPILLWAY_GUARDED_BY(mutex_) = 0;
  Position next_realignment_ SPILLWAY_GUARDED_BY(mutex_) = 0;
  Position next_reclaim_ SPILLWAY_GUARDED_BY(mutex_) = 0;
  bool needs_realignment_ SPILLWAY_GUARDED_BY(mutex_) = false;

  Position last_measurement_ SPILLWAY_GUARDED_BY(mutex_) = 0;
  Bytes peak_pinned_ SPILLWAY_GUARDED_BY(mutex_);
  /// Since the last measurement.
  bool has_overflowed_ SPILLWAY_GUARDED_BY(mutex_) = false;
  /// Of the last iteration that `rebalance` ended.
  Position iteration_end_ SPILLWAY_GUARDED_BY(mutex_) = 0;
  Position iteration_length_ SPILLWAY_GUARDED_BY(mutex_) = 0;

  /// Since the last `rebalance` that ended an iteration.
  Bytes peak_demand_ SPILLWAY_GUARDED_BY(mutex_);
  /// What was on the host when the most was, since the last measurement.
  CategoryBytes peak_evicted_ SPILLWAY_GUARDED_BY(mutex_);
};

}  // namespace spillway
