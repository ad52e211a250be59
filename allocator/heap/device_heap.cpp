#include "heap/device_heap.h"

#include <algorithm>
#include <cmath>
#include <format>

#include "base/check.h"
#include "driver/capture_registry.h"

namespace spillway {

DeviceHeap::DeviceHeap(int ordinal, RegionDirectory& directory, const Config& config)
    : blocks_(ordinal, directory, config),
      pages_(blocks_.streams.get_device(), blocks_.spans, blocks_.streams.get_all_streams(),
             blocks_.stats, blocks_.trace),
      misses_(blocks_, pages_, config),
      ordinal_(ordinal),
      total_memory_(blocks_.streams.get_device().get_total_memory()),
      is_integrated_(blocks_.streams.get_device().is_integrated()) {
  blocks_.on_free_completed = std::bind_front(&PageTable::retire_if_scheduled, &pages_);
}

/// PyTorch polls the pending frees at every request. That is worth its time only when one of them
/// has exactly the requested size.
void DeviceHeap::poll_exact_fit(const StreamState& owner, Bytes size) {
  if (owner.pending_free_sizes.contains(size)) blocks_.process_events();
}

bool DeviceHeap::has_cached_block(Bytes requested, const Stream& stream) {
  const HeapLock lock(mutex_);
  const Bytes size = round_up(std::min(requested, misses_.limits.hard), kBlockUnit);
  return size > 0_B &&
         blocks_.streams.get_state(stream).bins[get_pool_for(size)].find(size) != nullptr;
}

CacheResult DeviceHeap::try_to_cache(Bytes requested, const Stream& stream, ReservePolicy policy) {
  const HeapLock lock(mutex_);
  const Bytes size = round_up(requested, kBlockUnit);
  StreamState& owner = blocks_.streams.get_local_state(stream);
  if (owner.bins[get_pool_for(size)].find(size) != nullptr) return CacheResult::kCached;
  return misses_.try_to_cache(owner, size, policy);
}

bool DeviceHeap::empty_cache() {
  const HeapLock lock(mutex_);
  return misses_.release_cached_blocks(lock, blocks_.streams.get_deadline());
}

void DeviceHeap::enable_peer_access(int peer) {
  const HeapLock lock(mutex_);
  pages_.enable_peer_access(blocks_.streams.get_device(peer));
  blocks_.streams.add_peer(peer);
}

bool DeviceHeap::is_capturing(const Stream& stream) {
  const HeapLock lock(mutex_);
  return blocks_.streams.get_device().is_capturing(stream.handle) ||
         driver::get_capture_registry().is_capturing();
}

FenceValue DeviceHeap::issue_fence() {
  const HeapLock lock(mutex_);
  return blocks_.streams.get_all_streams().issue_fence();
}

bool DeviceHeap::wait_for_fence(FenceValue fence, std::chrono::milliseconds timeout) {
  const HeapLock lock(mutex_);
  Timeline& timeline = blocks_.streams.get_all_streams();
  if (timeline.is_complete(fence)) return true;
  const Deadline deadline =
      std::min(blocks_.streams.get_deadline(), Deadline::clock::now() + timeout);
  return poll_until(lock, deadline, [&] { return timeline.poll(fence); });
}

void DeviceHeap::set_graph_referenced(bool referenced) {
  const HeapLock lock(mutex_);
  if (referenced) {
    pages_.mark_graph_referenced_except(misses_.find_idle_handles(nullptr));
  } else {
    pages_.clear_graph_references();
  }
}

void DeviceHeap::set_memory_fraction(double fraction) {
  if (std::isnan(fraction) || fraction < 0 || fraction > 1) {
    throw std::invalid_argument(std::format("the memory fraction {} is not from 0 to 1", fraction));
  }
  const HeapLock lock(mutex_);
  memory_fraction_ = fraction;
  misses_.limits.hard = total_memory_.scale(fraction);
}

double DeviceHeap::get_memory_fraction() {
  const HeapLock lock(mutex_);
  return memory_fraction_;
}

MissHandler::Limits DeviceHeap::get_limits() {
  const HeapLock lock(mutex_);
  return misses_.limits;
}

void DeviceHeap::set_reserve(Bytes reserve) {
  const HeapLock lock(mutex_);
  misses_.limits.reserve = reserve;
}

void DeviceHeap::set_soft_limit(std::optional<Bytes> limit) {
  const HeapLock lock(mutex_);
  misses_.limits.soft = limit.value_or(kMaxBlockSize);
  misses_.release_above_soft_limit();
}

DeviceSnapshot DeviceHeap::take_snapshot() {
  const HeapLock lock(mutex_);
  return {.breakdown = misses_.measure_breakdown(), .stats = blocks_.stats};
}

Bytes DeviceHeap::get_used_bytes() {
  const HeapLock lock(mutex_);
  return misses_.get_used_bytes();
}

Bytes DeviceHeap::get_available_bytes() {
  const HeapLock lock(mutex_);
  return misses_.measure_breakdown().idle + misses_.get_growth_limit();
}

MemoryDemand DeviceHeap::get_demand() {
  const HeapLock lock(mutex_);
  return {.peak = blocks_.stats.peak_demand,
          .stranded = misses_.max_stranded,
          .capacity = Bytes{blocks_.stats.all.reserved_bytes.current} + misses_.get_growth_limit()};
}

void DeviceHeap::reset_demand(const MemoryDemand& floor) {
  const HeapLock lock(mutex_);
  blocks_.stats.peak_demand = floor.peak;
  misses_.max_stranded = floor.stranded;
  blocks_.stats.record_demand();
}

void DeviceHeap::set_host_bytes(Bytes live) {
  const HeapLock lock(mutex_);
  blocks_.stats.host_bytes = live;
  blocks_.stats.record_demand();
  blocks_.record_sample();
}

void DeviceHeap::set_native_stats(const NativeStats& native) {
  const HeapLock lock(mutex_);
  blocks_.stats.set_native(native);
  blocks_.record_sample();
}

void DeviceHeap::set_trace_listener(TraceListener* listener) {
  const HeapLock lock(mutex_);
  if (blocks_.trace.listener == nullptr) blocks_.sampler = {};
  blocks_.trace.listener = listener;
}

std::vector<UsageSampler::Sample> DeviceHeap::get_usage_samples() {
  const HeapLock lock(mutex_);
  return blocks_.sampler.get_samples(blocks_.stats);
}

void DeviceHeap::validate() {
  const HeapLock lock(mutex_);
  pages_.validate();
  const MemoryBreakdown counted = blocks_.validate();
  const MemoryBreakdown reported = misses_.measure_breakdown();
  check_invariant(counted.live == reported.live && counted.rounding == reported.rounding &&
                      counted.waiting + pages_.get_pending_release_bytes() == reported.waiting &&
                      counted.stranded == reported.stranded + reported.idle,
                  "the breakdown agrees with the spans");
}

}  // namespace spillway
