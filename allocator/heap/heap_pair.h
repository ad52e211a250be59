// A GPU's device heap and host heap, with the operations that apply to a block of either.
#pragma once

#include "driver/capture_registry.h"
#include "heap/device_heap.h"
#include "heap/host_heap.h"

namespace spillway {

/// Any thread may call it. An `address` is within one of the two heaps' regions.
class HeapPair {
 public:
  HeapPair(int ordinal, RegionDirectory& directory, PinnedMemory& pinned, const Config& config)
      : device(ordinal, directory, config),
        host(ordinal, directory, pinned, config,
             std::bind_front(&DeviceHeap::set_host_bytes, &device)),
        directory_(directory) {}

  /// Returns false, having done nothing, if the block has attributes.
  bool try_free(Region& region, Address address) {
    if (region.get_pool() == Pool::kHost) [[unlikely]] {
      return host.try_free(region, address);
    }
    return device.try_free(region, address);
  }
  bool try_free(Address address) { return try_free(*directory_.find(address), address); }

  /// Calls `action(BlockStore&)` under the lock of the heap that has `region`.
  auto with_blocks(const Region& region, const auto& action) {
    return region.get_pool() == Pool::kHost ? host.with_blocks(action) : device.with_blocks(action);
  }
  /// Calls `action(BlockStore&, Span&)` likewise. Throws InvalidPointerError unless it is live.
  auto with_block(Address address, const auto& action) {
    Region& region = *directory_.find(address);
    return with_blocks(region, [&](BlockStore& blocks) {
      return action(blocks, BlockStore::get_live_block(region, address));
    });
  }
  /// Whether a live block of this GPU starts at `address`, which may be any.
  bool has_block(Address address) {
    const Region* const region = directory_.find(address);
    return region != nullptr && region->get_device() == device.get_ordinal() &&
           with_blocks(*region,
                       [&](BlockStore&) { return region->find_block(address) != nullptr; });
  }
  /// Returns a copy, whose links must not be followed.
  Span describe_block(Address address) {
    return with_block(address, [](BlockStore&, const Span& block) { return block; });
  }
  /// Calls `action(BlockStore&)` for each heap.
  void with_both(const auto& action) {
    device.with_blocks(action);
    host.with_blocks(action);
  }

  /// Returns false if the device stayed busy for so long that some memory is still held.
  bool empty_cache(bool may_unpin = true) {
    // As in PyTorch, it does nothing during a capture.
    return driver::get_capture_registry().is_capturing_on_this_thread() ||
           (device.empty_cache() && (!may_unpin || host.empty_cache()));
  }

  void enable_peer_access(int peer) {
    device.enable_peer_access(peer);
    host.with_blocks([peer](BlockStore& blocks) { blocks.streams.add_peer(peer); });
  }

  DeviceHeap device;
  HostHeap host;

 private:
  RegionDirectory& directory_;
};

}  // namespace spillway
