// The allocator of a process: the state of every GPU, and the dispatch from an address to its GPU.
#pragma once

#include <memory>
#include <vector>

#include "ipc/exporter.h"
#include "runtime/device_state.h"

namespace spillway {

/// Any thread may call it. A `block` that is not live gives InvalidPointerError, unless noted.
class Allocator {
 public:
  /// Throws driver::Error if the driver or any device lacks what Spillway needs.
  Allocator(const Config& config, PressureCallbacks& callbacks, const LogCallback& log,
            const OomContextProvider& context_provider = {});

  [[nodiscard]] int get_device_count() const { return static_cast<int>(devices_.size()); }
  DeviceState& get_device(int ordinal) {
    if (static_cast<std::size_t>(ordinal) >= devices_.size()) [[unlikely]] {
      throw_invalid_device(ordinal);
    }
    return *devices_[ordinal];
  }

  /// Throws OutOfMemory.
  Address allocate(Bytes size, const Stream& stream) {
    DeviceState& device = get_device(stream.device);
    try {
      return device.heaps.device.allocate(size, stream);
    } catch (const DeviceOomError& error) {
      return handle_oom(size, stream, error);
    }
  }

  /// As `allocate`, but it first evicts buffers. Call only where every access to one is reported.
  Address allocate_with_paging(Bytes size, const Stream& stream);

  void free(Address block) {
    Region& region = get_region(block);
    if (!devices_[region.get_device()]->heaps.try_free(region, block)) [[unlikely]] {
      free_with_attributes(block);
    }
  }

  /// Does nothing for memory that is not Spillway's, such as a tensor over another library's.
  void record_stream(Address block, const Stream& stream);
  /// Does nothing unless a live block starts at `address`.
  void expose_address(Address address);
  /// Returns the block's rounded size, and the stream that allocated it.
  std::pair<Bytes, Stream> describe_block(Address block);

  void set_attributes(Address block, const BlockAttributes& attributes);
  Address move_block(Address block);
  /// Also makes the block immovable.
  IpcHandle export_block(Address block);

  Bytes get_host_budget() { return pinned_.get_budget(); }
  [[nodiscard]] bool owns_address(Address address) const {
    return directory_.find(address) != nullptr;
  }
  [[nodiscard]] bool is_on_host(Address address) const {
    const Region* const region = directory_.find(address);
    return region != nullptr && region->get_pool() == Pool::kHost;
  }

 private:
  Region& get_region(Address address) const {
    Region* const region = directory_.find(address);
    if (region == nullptr) [[unlikely]] {
      throw InvalidPointerError(address);
    }
    return *region;
  }
  DeviceState& find_device(Address address) { return *devices_[get_region(address).get_device()]; }

  [[noreturn, gnu::noinline]] void throw_invalid_device(int ordinal) const;
  [[gnu::noinline]] Address handle_oom(Bytes size, const Stream& stream,
                                       const DeviceOomError& error);
  [[gnu::noinline]] void free_with_attributes(Address block);

  std::vector<std::unique_ptr<DeviceState>> devices_;
  RegionDirectory directory_;
  PinnedMemory pinned_;
  IpcExporter exporter_;
};

}  // namespace spillway
