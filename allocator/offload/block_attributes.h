// What a block's owner has declared about moving it between the device and the host.
#pragma once

#include "spans/stream_state.h"

namespace spillway {

/// In the order of eviction.
enum class EvictionClass : std::uint8_t { kSpillable, kLastResort, kImmovable };

/// Called to move a block. It either calls `move_block` and replaces every pointer, or does
/// nothing.
using Mover = void(void* block, void* user);

struct BlockAttributes {
  EvictionClass eviction_class = EvictionClass::kImmovable;
  /// The stream in whose order the block is used, and so is copied.
  Stream stream;
  Mover* mover = nullptr;
  void* user = nullptr;
};

struct MovableBlock {
  Address address;
  Bytes size;
  bool on_host = false;
  BlockAttributes attributes;
};

}  // namespace spillway
