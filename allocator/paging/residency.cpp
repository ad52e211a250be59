#include "paging/residency.h"

#include <algorithm>
#include <memory>

#include "offload/planner.h"

namespace spillway {
namespace {

using Queue = Buffer::Queue;

constexpr Bytes kMaxWindow = 768_MiB;
/// A retired block's memory returns after two fences: that of its free, and that of its unmap.
constexpr int kMaxWaitCount = 3;
constexpr std::size_t kMaxCandidateCount = 32;

bool is_needed_after(const Buffer& buffer, Position position) {
  return buffer.next_use.value_or(kNever) > position;
}

}  // namespace

void Residency::update_budget() {
  DeviceHeap& heap = heaps_.device;
  const Bytes limit = heap.get_limits().hard;
  capacity_ = std::min(heap.get_demand().capacity, limit);
  ceiling_ = compute_ceiling(capacity_, compute_reserve(limit), config_);
  heap.set_soft_limit(ceiling_);
}

Bytes Residency::get_window() const { return std::min(get_budget() / 6, kMaxWindow); }

Bytes Residency::get_live_bytes() const {
  return heaps_.device.with_blocks(
      [](const BlockStore& blocks) { return Bytes{blocks.stats.all.allocated_bytes.current}; });
}

bool Residency::may_evict() const {
  return client_->are_accesses_known() && client_->may_release_memory();
}

void Residency::enqueue(Buffer& buffer) {
  requeue(buffer);
  if (buffer.is_eviction_planned && buffer.queue && buffer.queue != Queue::kLastResort &&
      !buffer.is_on_host && client_->are_accesses_known()) {
    begin_eviction(buffer);
  }
}

bool Residency::begin_eviction(Buffer& buffer) {
  queues_.remove(buffer);
  if (!mover_.check_guards(buffer)) {
    buffer.is_cleared = false;
    return false;
  }
  if (is_host_full && !buffer.is_clean) return false;
  try {
    mover_.start_download(buffer);
  } catch (const HostAllocError&) {
    is_host_full = true;
    return false;
  }
  queues_.insert_outgoing(buffer);
  return true;
}

bool Residency::evict(Buffer& buffer) {
  if (!begin_eviction(buffer)) return false;
  queues_.remove(buffer);
  buffer.is_cleared = mover_.evict(buffer, *client_);
  requeue(buffer);
  return buffer.is_cleared;
}

Buffer* Residency::select_outgoing(Position position) const {
  Buffer* oldest = nullptr;
  for (std::size_t count = 0; Buffer* const buffer : queues_.get_buffers(Queue::kOutgoing)) {
    if (!is_needed_after(*buffer, position)) continue;
    if (mover_.is_downloaded(*buffer)) return buffer;
    if (oldest == nullptr) oldest = buffer;
    if (++count == kMaxCandidateCount) break;
  }
  return oldest;
}

Buffer* Residency::select_victim() {
  return queues_.select_victim(history_.get_cursor().value_or(0), history_.get_end());
}

bool Residency::evict_next() {
  while (true) {
    Buffer* buffer = select_outgoing();
    if (buffer == nullptr) buffer = select_victim();
    if (buffer == nullptr) return false;
    if (evict(*buffer)) return true;
  }
}

bool Residency::make_room(Bytes size, const Stream& stream) {
  DeviceHeap& heap = heaps_.device;
  const bool is_small = get_pool_for(size) == Pool::kSmall;
  const auto try_to_cache = [&](ReservePolicy policy) {
    return is_small ? CacheResult::kCached : heap.try_to_cache(size, stream, policy);
  };
  if (get_room() >= size && try_to_cache(ReservePolicy::kKeepHeadroom) == CacheResult::kCached) {
    return true;
  }
  const auto could_fit = [&] {
    return size <= (capacity_ + queues_.get_evictable_size()).saturating_sub(get_live_bytes());
  };
  if (!could_fit()) update_budget();
  if (!could_fit()) return false;

  const bool is_evicting = may_evict();
  while (is_evicting && get_room() < size && evict_next()) {
  }
  for (int wait_count = 0;;) {
    const CacheResult result = try_to_cache(ReservePolicy::kKeepHeadroom);
    if (result == CacheResult::kCached) return true;
    // A wait idles the device until every queued transfer has finished, so it comes after the
    // evictions that have begun, and after temporary growth into the headroom.
    const bool has_outgoing = is_evicting && queues_.get_first(Queue::kOutgoing) != nullptr;
    if (result == CacheResult::kPending && !has_outgoing) {
      if (get_room() >= size && try_to_cache(ReservePolicy::kKeep) == CacheResult::kCached) {
        return true;
      }
      if (++wait_count <= kMaxWaitCount && mover_.wait_for_streams(stream)) continue;
    }
    wait_count = 0;
    if (result == CacheResult::kFull) {
      update_budget();
      const Bytes stranded = ceiling_.saturating_sub(get_live_bytes() + size);
      margin_ = std::max(margin_, std::min(stranded + kPage, ceiling_ / 8));
    }
    if (!is_evicting || !evict_next()) break;
  }
  return try_to_cache(ReservePolicy::kKeep) == CacheResult::kCached;
}

void Residency::release_outgoing(Bytes size) {
  if (get_room() >= size || queues_.get_first(Queue::kOutgoing) == nullptr || !may_evict()) return;
  while (Buffer* const buffer = select_outgoing()) {
    if (evict(*buffer) && get_room() >= size) return;
  }
}

void Residency::start_upload(Buffer& buffer, const Stream& stream) {
  client_->set_allocating_owner(buffer.owner);
  const std::unique_ptr<PagingClient,
                        decltype([](auto* client) { client->set_allocating_owner(nullptr); })>
      reset(client_);
  mover_.start_upload(buffer, {heaps_.device.allocate(buffer.size, stream), stream});
}

void Residency::fetch(Buffer& buffer, const Stream& stream) {
  if (!buffer.is_on_host || !client_->are_accesses_known()) return;
  if (!mover_.check_guards(buffer)) {
    buffer.is_cleared = false;
    mover_.cancel_upload(buffer);
    return;
  }
  if (!buffer.device_block) {
    if (!make_room(buffer.size, stream)) return;
    start_upload(buffer, stream);
  }
  mover_.publish(buffer, *client_);
}

/// Whether releasing outgoing buffers that are not needed until after `needed_at` leaves `size`
/// free.
bool Residency::can_free(Bytes size, Position needed_at) const {
  // The newest downloads are still running, so their memory would stall the program's stream.
  const bool is_urgent = mover_.get_prefetched_bytes() < get_window() / 2;
  const Bytes kept = is_urgent ? 0_B : get_window() / 2;
  Bytes available = get_room();
  Bytes releasable = queues_.get_size(Queue::kOutgoing).saturating_sub(kept);
  if (available + releasable < size) return false;
  for (const Buffer* const buffer : queues_.get_buffers(Queue::kOutgoing)) {
    if (available >= size || buffer->size > releasable) break;
    releasable -= buffer->size;
    if (is_needed_after(*buffer, needed_at)) available += buffer->size;
  }
  return available >= size;
}

bool Residency::try_prefetch(Buffer& buffer, const Stream& stream) {
  const Position needed_at = buffer.queue_key;
  if (!can_free(buffer.size, needed_at) ||
      !can_free(buffer.size + history_.predict_growth(needed_at), needed_at)) {
    return false;
  }
  if (!mover_.check_guards(buffer)) {
    buffer.is_cleared = false;
    queues_.remove(buffer);
    return true;
  }
  while (get_room() < buffer.size ||
         heaps_.device.try_to_cache(buffer.size, stream, ReservePolicy::kKeepHeadroom) !=
             CacheResult::kCached) {
    Buffer* const victim = select_outgoing(needed_at);
    if (victim == nullptr || !may_evict()) return false;
    evict(*victim);
  }
  start_upload(buffer, stream);
  requeue(buffer);
  return true;
}

void Residency::prefetch(const Stream& stream) {
  const std::optional<Position> cursor = history_.get_cursor();
  if (!cursor || !client_->are_accesses_known()) return;
  for (const Queue queue : {Queue::kPredicted, Queue::kFetchable}) {
    for (Buffer* buffer = nullptr;
         (buffer = queues_.get_first(queue)) != nullptr && buffer->queue_key <= *cursor;) {
      queues_.remove(*buffer);
      history_.update_prediction(*buffer);
      requeue(*buffer);
    }
  }

  Buffer* next = queues_.get_first(Queue::kFetchable);
  // The plan leaves the window free, unless this iteration's tensors are larger.
  while (next != nullptr &&
         get_room() + queues_.get_size(Queue::kOutgoing) + mover_.get_prefetched_bytes() <
             get_window()) {
    Buffer* const victim = select_victim();
    if (victim == nullptr || victim->is_on_host || !is_needed_after(*victim, next->queue_key))
      break;
    begin_eviction(*victim);
  }
  while (next != nullptr && try_prefetch(*next, stream)) {
    next = queues_.get_first(Queue::kFetchable);
  }
}

}  // namespace spillway
