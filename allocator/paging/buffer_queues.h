// Orders the buffers that may move: those on the device for eviction, and the others for
// prefetching.
#pragma once

#include <array>
#include <map>
#include <ranges>
#include <utility>

#include "paging/buffer.h"

namespace spillway {

/// A buffer is in at most one queue. Remove it before its location or prediction changes.
class BufferQueues {
 public:
  using Queue = Buffer::Queue;

  /// Adds the buffer to the queue for its state, if it may move. `now` orders unpredicted buffers.
  void insert(Buffer& buffer, Position now) {
    if (buffer.hold_count > 0 || !buffer.is_cleared) return;
    if (!buffer.device_block) {
      if (buffer.next_use && buffer.next_use != kNever && !buffer.is_freed_next) {
        add(buffer, Queue::kFetchable, *buffer.next_use);
      }
    } else if (buffer.is_last_resort) {
      add(buffer, Queue::kLastResort, now);
    } else if (buffer.next_use) {
      add(buffer, Queue::kPredicted, *buffer.next_use);
    } else {
      add(buffer, Queue::kUnpredicted, now);
    }
  }

  /// For a buffer whose eviction has begun. These give up their memory first, in order.
  void insert_outgoing(Buffer& buffer) { add(buffer, Queue::kOutgoing, ++outgoing_count_); }

  void remove(Buffer& buffer) {
    if (!buffer.queue) return;
    const auto index = std::to_underlying(*buffer.queue);
    buffer.queue.reset();
    queues_[index].erase({buffer.queue_key, buffer.id});
    sizes_[index] -= buffer.size;
  }

  [[nodiscard]] auto get_buffers(Queue queue) const {
    return queues_[std::to_underlying(queue)] | std::views::values;
  }
  /// Returns null if the queue is empty.
  [[nodiscard]] Buffer* get_first(Queue queue) const {
    const auto buffers = get_buffers(queue);
    return buffers.empty() ? nullptr : buffers.front();
  }
  [[nodiscard]] Bytes get_size(Queue queue) const { return sizes_[std::to_underlying(queue)]; }
  [[nodiscard]] Bytes get_evictable_size() const {
    return get_size(Queue::kOutgoing) + get_size(Queue::kPredicted) +
           get_size(Queue::kUnpredicted) + get_size(Queue::kLastResort);
  }

  /// The buffer whose next use is farthest from `cursor`, or null. An unpredicted buffer is
  /// expected to stay idle for as long as it has been.
  [[nodiscard]] Buffer* select_victim(Position cursor, Position now) const {
    const auto predicted = get_buffers(Queue::kPredicted);
    Buffer* const oldest = get_first(Queue::kUnpredicted);
    if (predicted.empty()) return oldest != nullptr ? oldest : get_first(Queue::kLastResort);
    Buffer* const farthest = predicted.back();
    const Position distance = farthest->queue_key - std::min(farthest->queue_key, cursor);
    if (oldest != nullptr && now - oldest->queue_key >= distance) return oldest;
    // One that is nearly as far, and needs no download, frees its memory without a stall.
    for (Buffer* const candidate :
         predicted | std::views::reverse | std::views::take(kMaxCandidateCount)) {
      if (farthest->queue_key - candidate->queue_key > distance / 2) break;
      if (candidate->is_clean && !candidate->is_on_host) return candidate;
    }
    return farthest;
  }

 private:
  static constexpr std::ptrdiff_t kMaxCandidateCount = 8;
  static constexpr std::size_t kQueueCount = std::to_underlying(Queue::kFetchable) + 1;

  void add(Buffer& buffer, Queue queue, std::uint64_t key) {
    queues_[std::to_underlying(queue)].emplace(std::pair(key, buffer.id), &buffer);
    sizes_[std::to_underlying(queue)] += buffer.size;
    buffer.queue = queue;
    buffer.queue_key = key;
  }

  std::array<std::map<std::pair<std::uint64_t, std::uint64_t>, Buffer*>, kQueueCount> queues_;
  std::array<Bytes, kQueueCount> sizes_;
  std::uint64_t outgoing_count_ = 0;
};

}  // namespace spillway
