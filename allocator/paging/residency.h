// Decides which buffers are on the device: it evicts them to make room, and fetches them ahead of
// use.
#pragma once

#include <list>

#include "paging/buffer_mover.h"
#include "paging/buffer_queues.h"

namespace spillway {

/// Needs the pager's lock. A driver error leaves every buffer valid.
class Residency {
 public:
  Residency(HeapPair& heaps, BufferMover& mover, const AccessHistory& history, const Config& config)
      : heaps_(heaps), mover_(mover), history_(history), config_(config) {}

  void set_client(PagingClient* client) { client_ = client; }

  // ---- The budget for live bytes on the device ----

  /// Reads the device's capacity again, and sets the heap's soft limit.
  void update_budget();
  /// Forgets part of the memory that was seen stranded.
  void decay_margin() { margin_ -= margin_ / 16; }
  [[nodiscard]] Bytes get_capacity() const { return capacity_; }
  [[nodiscard]] Bytes get_budget() const { return ceiling_.saturating_sub(margin_); }
  /// The memory for transfers that overlap with kernels, which a plan leaves free.
  [[nodiscard]] Bytes get_window() const;
  /// The live bytes, wherever they are.
  [[nodiscard]] Bytes get_demand() const { return get_live_bytes() + mover_.get_evicted_bytes(); }

  // ---- Buffers ----

  /// Call before a buffer is held, or its prediction or guards change.
  void dequeue(Buffer& buffer) { queues_.remove(buffer); }
  /// Call afterwards. It starts the buffer's eviction if that is planned.
  void enqueue(Buffer& buffer);
  /// As `enqueue`, but starts nothing.
  void requeue(Buffer& buffer) {
    queues_.remove(buffer);
    queues_.insert(buffer, history_.get_end());
  }

  /// Evicts buffers until the heap can serve the request without waiting. Returns whether it can.
  bool make_room(Bytes size, const Stream& stream);
  /// Completes evictions that have begun, until `size` is free.
  void release_outgoing(Bytes size);
  /// Moves a buffer that is in no queue to the device, if it can. `stream` is lasting.
  void fetch(Buffer& buffer, const Stream& stream);
  /// Starts the transfers for the operators to come. `stream` is lasting.
  void prefetch(const Stream& stream);
  /// Returns false if the buffer stays on the device.
  bool evict(Buffer& buffer);

  /// Set by a failure to get host memory. Until it is reset, no dirty buffer is evicted.
  bool is_host_full = false;

 private:
  [[nodiscard]] Bytes get_live_bytes() const;
  [[nodiscard]] Bytes get_room() const { return get_budget().saturating_sub(get_live_bytes()); }
  [[nodiscard]] bool may_evict() const;
  /// Returns false if the buffer cannot be evicted, in which case it is in no queue.
  bool begin_eviction(Buffer& buffer);
  /// The oldest outgoing buffer that is not needed by `position`, preferring one that is already on
  /// the host. Returns null if there is none.
  [[nodiscard]] Buffer* select_outgoing(Position position = 0) const;
  Buffer* select_victim();
  bool evict_next();
  void start_upload(Buffer& buffer, const Stream& stream);
  [[nodiscard]] bool can_free(Bytes size, Position needed_at) const;
  bool try_prefetch(Buffer& buffer, const Stream& stream);

  HeapPair& heaps_;
  BufferMover& mover_;
  const AccessHistory& history_;
  const Config config_;
  PagingClient* client_ = nullptr;
  BufferQueues queues_;
  Bytes capacity_;
  /// The capacity less the headroom.
  Bytes ceiling_;
  /// The part of that which has been stranded in partly used handles.
  Bytes margin_;
};

}  // namespace spillway
