#include "runtime/allocator.h"

#include <format>

namespace spillway {

Allocator::Allocator(const Config& config, PressureCallbacks& callbacks, const LogCallback& log,
                     const OomContextProvider& context_provider)
    : pinned_(config) {
  const int device_count = driver::get_device_count();
  for (int ordinal = 0; ordinal < device_count; ++ordinal) {
    devices_.push_back(std::make_unique<DeviceState>(ordinal, directory_, pinned_, config,
                                                     callbacks, log, context_provider));
  }
}

void Allocator::throw_invalid_device(int ordinal) const {
  throw std::invalid_argument(
      std::format("there is no GPU {}: this process sees {}", ordinal, devices_.size()));
}

Address Allocator::handle_oom(Bytes size, const Stream& stream, const DeviceOomError& error) {
  DeviceState& device = *devices_[stream.device];
  device.importer.process_releases();
  return device.oom_handler.handle_oom(size, stream, error);
}

Address Allocator::allocate_with_paging(Bytes size, const Stream& stream) {
  DeviceState& device = get_device(stream.device);
  if (auto prepared = device.pager.prepare_allocation(size, stream); !prepared) {
    DeviceOomError error;
    error.shortfall = size;
    device.oom_handler.throw_oom(size, error, std::move(prepared.error()));
  }
  return allocate(size, stream);
}

void Allocator::free_with_attributes(Address block) {
  exporter_.revoke(block);
  find_device(block).registry.free(block);
}

void Allocator::record_stream(Address block, const Stream& stream) {
  if (!owns_address(block)) return;
  find_device(block).heaps.with_block(
      block, [&](BlockStore& blocks, Span& span) { blocks.streams.record_stream(span, stream); });
}

void Allocator::expose_address(Address address) {
  const Region* const region = directory_.find(address);
  if (region == nullptr) return;
  devices_[region->get_device()]->heaps.with_blocks(*region, [&](BlockStore&) {
    if (Span* const block = region->find_block(address)) block->address_exposed = true;
  });
}

std::pair<Bytes, Stream> Allocator::describe_block(Address block) {
  return find_device(block).heaps.with_block(block, [](BlockStore&, const Span& span) {
    return std::pair(span.size, span.owner->stream);
  });
}

void Allocator::set_attributes(Address block, const BlockAttributes& attributes) {
  if (attributes.mover != nullptr && attributes.stream.device != get_region(block).get_device()) {
    throw std::invalid_argument("a spillable block's stream must be of its own GPU");
  }
  find_device(block).registry.set_attributes(block, attributes);
}

Address Allocator::move_block(Address block) {
  return find_device(block).transfers.move_block(block);
}

IpcHandle Allocator::export_block(Address block) {
  DeviceState& device = find_device(block);
  const Span span = device.heaps.describe_block(block);
  if (span.pool == Pool::kHost) {
    throw std::runtime_error(
        "this tensor has spilled to the host, where another process cannot reach it: send "
        "tensor.cpu(), or a clone made while the GPU has free memory");
  }
  device.registry.set_attributes(block, {.eviction_class = EvictionClass::kImmovable});
  return exporter_.export_block(device.heaps.device, span);
}

}  // namespace spillway
