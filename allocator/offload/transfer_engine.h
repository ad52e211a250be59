// Copies a block that the C interface has marked between the device and the host, in stream order.
#pragma once

#include <stdexcept>

#include "offload/registry.h"

namespace spillway {

/// Neither the device nor the host can hold a request. The message is for the user.
class OutOfMemory : public std::runtime_error {
 public:
  using runtime_error::runtime_error;
};

/// Any thread may call it.
class TransferEngine {
 public:
  TransferEngine(HeapPair& heaps, OffloadRegistry& registry) : heaps_(heaps), registry_(registry) {}

  /// Copies a movable block to the other heap, frees it, and returns its new address. If this
  /// throws, the block is unchanged.
  Address move_block(Address address);

 private:
  Address allocate_target(const MovableBlock& block);

  HeapPair& heaps_;
  OffloadRegistry& registry_;
};

}  // namespace spillway
