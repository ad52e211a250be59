#include "paging/buffer_mover.h"

#include <algorithm>

#include "driver/capture_registry.h"

namespace spillway {
namespace {

/// A stream may be waiting for a rank that is waiting for this thread.
constexpr std::chrono::milliseconds kFenceTimeout{2000};

void* to_pointer(Address address) { return reinterpret_cast<void*>(address.value); }

}  // namespace

BufferMover::BufferMover(HeapPair& heaps, OffloadRegistry& registry, const Config& config)
    : heaps_(heaps),
      registry_(registry),
      timeout_(std::min(config.timeout, kFenceTimeout)),
      device_(heaps.device.get_ordinal(), driver_call_count_) {}

void BufferMover::attach(Buffer& buffer, Address block) {
  heaps_.with_block(block, [&](BlockStore&, const Span& span) {
    buffer.size = span.get_requested_size();
    buffer.is_on_host = buffer.is_clean = span.pool == Pool::kHost;
    (buffer.is_on_host ? buffer.host_block : buffer.device_block) = {block, span.owner->stream};
    buffer.original_stream = span.owner->stream.handle;
    buffer.is_pinned = !span.owner->stream.is_lasting();
  });
  if (!buffer.is_pinned) buffer.users.push_back(buffer.original_stream);
  if (buffer.is_on_host) evicted_[buffer.category] += buffer.size;
}

void BufferMover::detach(Buffer& buffer) noexcept {
  buffer.is_on_host ? cancel_upload(buffer) : discard_host_block(buffer);
  if (buffer.is_on_host) evicted_[buffer.category] -= buffer.size;
  const BufferBlock block = buffer.get_visible_block();
  order_after(uploads_, block.stream.handle, buffer.upload);
  order_after(downloads_, block.stream.handle, buffer.download);
  if (block.stream.handle != buffer.original_stream) {
    heaps_.with_block(block.address, [](BlockStore& blocks, Span& span) {
      blocks.streams.record_all_streams(span);
    });
  }
  if (buffer.retirement) {
    heaps_.device.with_pages(
        [id = *buffer.retirement](PageTable& table) { table.end_retirement(id); });
  }
}

void BufferMover::set_category(Buffer& buffer, BufferCategory category) {
  if (!buffer.device_block) {
    evicted_[buffer.category] -= buffer.size;
    evicted_[category] += buffer.size;
  }
  buffer.category = category;
}

bool BufferMover::is_held_outside_pager(const Buffer& buffer) const {
  return buffer.is_pinned || registry_.find_address_holder(
                                 buffer.get_address(), buffer.is_trusted) != AddressHolder::kNone;
}

void BufferMover::clear(Buffer& buffer) {
  if (buffer.is_cleared || is_held_outside_pager(buffer)) return;
  buffer.unreported_use_fence = heaps_.device.issue_fence();
  buffer.is_cleared = true;
}

bool BufferMover::wait_for_fence(FenceValue fence) {
  if (fence == FenceValue::kComplete) return true;
  DeviceHeap& heap = heaps_.device;
  const bool may_wait = heap.wait_for_fence(timed_out_fence_, {});
  const bool is_complete = heap.wait_for_fence(fence, may_wait ? timeout_ : timeout_.zero());
  if (may_wait && !is_complete) timed_out_fence_ = fence;
  return is_complete;
}

bool BufferMover::wait_for_streams(const Stream& stream) {
  const ScopedStall stall(stalls_, stream.handle);
  return wait_for_fence(heaps_.device.issue_fence());
}

void BufferMover::wait_for_stalls() {
  const FenceValue fence = heaps_.device.issue_fence();
  for (Seconds previous = stalls_.poll_totals().elapsed; !wait_for_fence(fence);) {
    const Seconds elapsed = stalls_.poll_totals().elapsed;
    if (std::exchange(previous, elapsed) == elapsed) return;
    timed_out_fence_ = FenceValue::kComplete;
  }
}

bool BufferMover::check_guards(Buffer& buffer) {
  // An event that is recorded on a capturing stream would add the copy to the graph.
  return buffer.is_cleared && !is_held_outside_pager(buffer) &&
         !driver::get_capture_registry().is_capturing() &&
         std::ranges::none_of(buffer.users, std::bind_front(&BufferMover::is_capturing, this)) &&
         wait_for_fence(buffer.unreported_use_fence);
}

CopyId BufferMover::enqueue_copy(CopyQueue& queue, const Buffer& buffer, const BufferBlock& to,
                                 Address from) {
  std::vector<CUstream> predecessors = buffer.users;
  if (!std::ranges::contains(predecessors, to.stream.handle)) {
    predecessors.push_back(to.stream.handle);
  }
  try {
    return queue.enqueue(to.address, {.begin = from, .size = buffer.size}, predecessors);
  } catch (const driver::Error&) {
    // Part of the copy may be reading `from`, and has no event.
    heaps_.device.wait_for_fence(heaps_.device.issue_fence(), std::chrono::hours(1));
    throw;
  }
}

void BufferMover::start_download(Buffer& buffer) {
  if (buffer.is_clean) return;
  const BufferBlock source = buffer.get_device_block();
  if (!buffer.host_block) {
    // Pinning blocks the host, which stalls the stream once it has run out of work.
    const ScopedStall stall(stalls_, source.stream.handle);
    buffer.host_block = {heaps_.host.allocate(buffer.size, source.stream, HostAllocReason::kPaging),
                         source.stream};
  }
  buffer.download = enqueue_copy(downloads_, buffer, buffer.get_host_block(), source.address);
  buffer.users.clear();
  buffer.is_clean = true;
  count_transfer(&Counters::moved_to_host, buffer.size);
}

bool BufferMover::evict(Buffer& buffer, PagingClient& client) {
  if (buffer.is_prefetched()) {
    cancel_upload(buffer);
    return true;
  }
  start_download(buffer);
  const BufferBlock block = buffer.get_device_block();
  // Before the pointer changes, because a read that is not reported uses this stream.
  order_after(downloads_, block.stream.handle, buffer.download);
  if (!client.repoint(buffer.owner, to_pointer(block.address),
                      to_pointer(buffer.get_host_block().address))) {
    return false;
  }
  buffer.is_on_host = true;
  buffer.device_block.reset();
  evicted_[buffer.category] += buffer.size;
  if (std::exchange(buffer.needs_retirement, false)) {
    buffer.retirement = heaps_.device.with_pages(
        [&](PageTable& table) { return table.begin_retirement(block.address); });
    free_block(block, std::nullopt);
  } else {
    free_block(block, buffer.users);
  }
  return true;
}

void BufferMover::start_upload(Buffer& buffer, const BufferBlock& block) {
  try {
    order_after(downloads_, block.stream.handle, buffer.download);
    buffer.upload = enqueue_copy(uploads_, buffer, block, buffer.get_host_block().address);
  } catch (const driver::Error&) {
    free_block(block, std::nullopt);
    throw;
  }
  buffer.device_block = block;
  evicted_[buffer.category] -= buffer.size;
  prefetched_bytes_ += buffer.size;
  count_transfer(&Counters::moved_to_device, buffer.size);
}

void BufferMover::cancel_upload(Buffer& buffer) noexcept {
  if (!buffer.is_prefetched()) return;
  const BufferBlock block = buffer.get_device_block();
  buffer.device_block.reset();
  order_after(uploads_, block.stream.handle, buffer.upload);
  free_block(block, std::span<const CUstream>());
  evicted_[buffer.category] += buffer.size;
  prefetched_bytes_ -= buffer.size;
}

void BufferMover::publish(Buffer& buffer, PagingClient& client) {
  const BufferBlock block = buffer.get_device_block();
  order_after(uploads_, block.stream.handle, buffer.upload);
  if (!client.repoint(buffer.owner, to_pointer(buffer.get_address()), to_pointer(block.address))) {
    return;
  }
  buffer.is_on_host = false;
  buffer.needs_retirement = false;
  prefetched_bytes_ -= buffer.size;
}

void BufferMover::discard_host_block(Buffer& buffer) noexcept {
  if (!buffer.host_block) return;
  const BufferBlock block = buffer.get_host_block();
  buffer.host_block.reset();
  buffer.is_clean = false;
  order_after(uploads_, block.stream.handle, buffer.upload);
  order_after(downloads_, block.stream.handle, buffer.download);
  free_block(block, buffer.users);
}

void BufferMover::prepare_access(Buffer& buffer, std::optional<CUstream> stream,
                                 bool is_write) noexcept {
  if (buffer.is_on_host && is_write) cancel_upload(buffer);
  // An access that only reads the source of a copy does not conflict with it.
  const CopyId upload = is_write || !buffer.is_on_host ? buffer.upload : CopyId::kNone;
  const CopyId download = is_write || buffer.is_on_host ? buffer.download : CopyId::kNone;
  if (stream) {
    order_after(uploads_, *stream, upload);
    order_after(downloads_, *stream, download);
    if (!std::ranges::contains(buffer.users, *stream)) buffer.users.push_back(*stream);
  } else {
    uploads_.wait_on_host(upload);
    downloads_.wait_on_host(download);
  }
  if (is_write && !buffer.is_on_host) discard_host_block(buffer);
}

void BufferMover::order_after(CopyQueue& queue, CUstream stream, CopyId copy) noexcept {
  if (queue.is_ordered(stream, copy)) return;
  bool can_enqueue = false;
  try {
    can_enqueue = !is_capturing(stream);
  } catch (const driver::Error&) {  // NOLINT(bugprone-empty-catch): the host waits instead
  }
  if (!can_enqueue) {
    queue.wait_on_host(copy);
    return;
  }
  const ScopedStall stall(stalls_, stream);
  queue.order_after(stream, copy);
}

void BufferMover::free_block(const BufferBlock& block,
                             std::optional<std::span<const CUstream>> users) noexcept {
  heaps_.with_block(block.address, [&](BlockStore& blocks, Span& span) {
    if (!users) blocks.streams.record_all_streams(span);
    for (CUstream user : users.value_or(std::span<const CUstream>())) {
      blocks.streams.record_stream(
          span, {.handle = user, .device = block.stream.device, .lasting = true});
    }
  });
  heaps_.try_free(block.address);
}

void BufferMover::count_transfer(Bytes Counters::* counter, Bytes size) {
  heaps_.host.with_blocks([=](BlockStore& blocks) { blocks.stats.counters.*counter += size; });
}

}  // namespace spillway
