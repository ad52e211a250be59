// Moves buffers between the device and the host, and orders every stream with the copies. It
// decides whether a move is safe, and never whether it is useful.
#pragma once

#include "offload/registry.h"
#include "paging/buffer.h"
#include "paging/stall_meter.h"

namespace spillway {

/// Needs the pager's lock. After an exception the buffer is valid, and where it was.
class BufferMover {
 public:
  BufferMover(HeapPair& heaps, OffloadRegistry& registry, const Config& config);

  /// Sets the location of a new buffer.
  void attach(Buffer& buffer, Address block);
  /// Frees all but the block that the program sees, which is then safe to free.
  void detach(Buffer& buffer) noexcept;

  /// Whether the heap knows of a holder of the address, or the buffer is pinned.
  [[nodiscard]] bool is_held_outside_pager(const Buffer& buffer) const;
  /// Sets `is_cleared`, unless that is so.
  void clear(Buffer& buffer);
  /// Whether nothing but the buffer's holds prevents a move. It may wait for other streams.
  bool check_guards(Buffer& buffer);

  // These are for a buffer that has passed `check_guards`.

  /// Starts copying a dirty buffer to the host. Throws HostAllocError.
  void start_download(Buffer& buffer);
  /// Whether `evict` would make no stream wait.
  [[nodiscard]] bool is_downloaded(const Buffer& buffer) const {
    return buffer.is_clean && buffer.device_block &&
           downloads_.is_ordered(buffer.device_block->stream.handle, buffer.download);
  }
  /// Gives up the device block. Returns false if the client declines.
  bool evict(Buffer& buffer, PagingClient& client);
  /// Makes a prefetched buffer's device block the one that the program sees.
  void publish(Buffer& buffer, PagingClient& client);

  /// Starts copying a buffer on the host to `block`, which it then owns.
  void start_upload(Buffer& buffer, const BufferBlock& block);
  void cancel_upload(Buffer& buffer) noexcept;
  /// For a buffer on the device.
  void discard_host_block(Buffer& buffer) noexcept;

  /// Orders an access on `stream` after the buffer's copies. If `stream` is empty, it could be any,
  /// so the host waits for them.
  void prepare_access(Buffer& buffer, std::optional<CUstream> stream, bool is_write) noexcept;

  /// Waits for the work now queued on every stream. Returns false after a short timeout.
  /// The wait counts as a stall of `stream`.
  bool wait_for_streams(const Stream& stream);
  /// Waits for the same work, for as long as stalls keep finishing.
  void wait_for_stalls();
  bool is_capturing(CUstream stream) { return device_.is_capturing(stream); }
  StallMeter& get_stall_meter() { return stalls_; }
  /// The size of the buffers that have no device block.
  [[nodiscard]] Bytes get_evicted_bytes() const { return evicted_.get_total(); }
  [[nodiscard]] const CategoryBytes& get_evicted_by_category() const { return evicted_; }
  void set_category(Buffer& buffer, BufferCategory category);
  [[nodiscard]] Bytes get_prefetched_bytes() const { return prefetched_bytes_; }

 private:
  bool wait_for_fence(FenceValue fence);
  void order_after(CopyQueue& queue, CUstream stream, CopyId copy) noexcept;
  CopyId enqueue_copy(CopyQueue& queue, const Buffer& buffer, const BufferBlock& to, Address from);
  /// Frees `block` once `users`, or else all streams, have finished with it.
  void free_block(const BufferBlock& block,
                  std::optional<std::span<const CUstream>> users) noexcept;
  void count_transfer(Bytes Counters::* counter, Bytes size);

  HeapPair& heaps_;
  OffloadRegistry& registry_;
  const std::chrono::milliseconds timeout_;
  std::uint64_t driver_call_count_ = 0;
  driver::Device device_;
  CopyQueue uploads_{device_};
  CopyQueue downloads_{device_};
  StallMeter stalls_{device_};
  /// Until it completes, a stream is known to be stalled, so fences are only polled.
  FenceValue timed_out_fence_ = FenceValue::kComplete;
  CategoryBytes evicted_;
  Bytes prefetched_bytes_;
};

}  // namespace spillway
