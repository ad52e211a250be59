#include "offload/transfer_engine.h"

#include <format>

namespace spillway {

Address TransferEngine::move_block(Address address) {
  const auto block = registry_.find_movable_block(address);
  if (!block) throw std::invalid_argument(std::format("{:#x} is not spillable", address.value));
  const Stream stream = block->attributes.stream;
  const Address target = allocate_target(*block);
  try {
    heaps_.device.with_device([&, size = block->size](driver::Device& device) {
      device.copy(target, address, size, stream.handle);
    });
  } catch (const std::runtime_error&) {
    heaps_.try_free(target);
    throw;
  }
  registry_.commit_move(*block, target);
  heaps_.host.with_blocks([moved = *block](BlockStore& blocks) {
    Counters& counters = blocks.stats.counters;
    (moved.on_host ? counters.moved_to_device : counters.moved_to_host) += moved.size;
  });
  return target;
}

Address TransferEngine::allocate_target(const MovableBlock& block) {
  const Stream& stream = block.attributes.stream;
  try {
    return block.on_host ? heaps_.device.allocate(block.size, stream)
                         : heaps_.host.allocate(block.size, stream, HostAllocReason::kMove);
  } catch (const DeviceOomError&) {
    throw OutOfMemory("the device has too little free memory for the block to return");
  } catch (const HostAllocError& error) {
    throw OutOfMemory(error.what());
  }
}

}  // namespace spillway
