#include "ipc/importer.h"

#include "os/unix_socket.h"

namespace spillway {

Address IpcImporter::import_block(const IpcHandle& handle) {
  const Bytes size = handle.pages.size;
  if (handle.magic != IpcHandle::kMagic || size == 0_B || size > kMaxBlockSize) {
    throw std::invalid_argument("that is not a handle from this release of Spillway");
  }
  const Address begin =
      heap_.with_device([size](driver::Device& device) { return device.reserve(size); });
  {
    const ScopedLock lock(mutex_);
    imports_[begin] = {.size = size};
  }
  try {
    const auto exporter = os::UnixSocket::connect_to(
        get_socket_name(handle.exporter_id),
        std::max<std::chrono::milliseconds>(timeout_, kIpcServerTimeout));
    exporter.send(std::as_bytes(std::span(&handle, 1)));
    IpcReply reply;
    for (Bytes mapped; mapped < size; mapped += reply.size) {
      os::FileDescriptor descriptor = exporter.receive(view_as_bytes(reply));
      reply.error.back() = '\0';
      if (reply.error[0] != '\0') throw std::runtime_error(reply.error.data());
      map_next_handle(begin, {.descriptor = std::move(descriptor), .size = reply.size});
    }
  } catch (const std::runtime_error& error) {
    release_import(begin);
    throw std::runtime_error(std::format(
        "cannot get a shared CUDA tensor from its sender, which must be a running process of the "
        "same user and network namespace: {}",
        error.what()));
  }
  return begin;
}

void IpcImporter::map_next_handle(Address begin, const ExportedHandle& handle) {
  const ScopedLock lock(mutex_);
  Import& import = imports_.at(begin);
  const Range range{.begin = import.mappings.empty() ? begin : import.mappings.back().end(),
                    .size = handle.size};
  const auto ordinals = heap_.with_pages(std::mem_fn(&PageTable::get_accessing_devices));
  heap_.with_device([&](driver::Device& device) {
    import.handles.push_back(device.import_memory(handle.descriptor));
    device.map(range, import.handles.back());
    import.mappings.push_back(range);
    device.grant_access(range, ordinals);
  });
}

void IpcImporter::release_import(Address begin) {
  {
    const ScopedLock lock(mutex_);
    imports_.at(begin).unused_after = heap_.with_blocks(
        [](BlockStore& blocks) { return blocks.streams.get_all_streams().issue_fence(); });
  }
  // The exporter cannot release the memory while it is mapped here, so do not defer this.
  heap_.wait_for_fence(heap_.issue_fence(), timeout_);
  process_releases();
}

void IpcImporter::process_releases() {
  const ScopedLock lock(mutex_);
  std::erase_if(imports_, [this](auto& entry) {
    return heap_.with_blocks([&entry](BlockStore& blocks) {
      auto& [begin, import] = entry;
      if (!import.unused_after || !blocks.streams.get_all_streams().poll(*import.unused_after)) {
        return false;
      }
      driver::Device& device = blocks.streams.get_device();
      for (; !import.mappings.empty(); import.mappings.pop_back()) {
        device.unmap(import.mappings.back());
      }
      for (; !import.handles.empty(); import.handles.pop_back()) {
        device.release(import.handles.back());
      }
      device.unreserve({.begin = begin, .size = import.size});
      return true;
    });
  });
}

void IpcImporter::enable_peer_access(int peer) {
  const ScopedLock lock(mutex_);
  for (const auto& [begin, import] : imports_) {
    for (const Range mapping : import.mappings) {
      heap_.with_device(
          [&](driver::Device& device) { device.grant_access(mapping, std::array{peer}); });
    }
  }
}

}  // namespace spillway
