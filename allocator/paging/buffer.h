// The state of one buffer: where its contents are, and who may be using them.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "base/paging_interface.h"
#include "heap/page_table.h"
#include "paging/access_history.h"
#include "paging/copy_queue.h"

namespace spillway {

struct CategoryBytes {
  std::array<Bytes, std::to_underlying(BufferCategory::kOther) + 1> values;

  Bytes& operator[](BufferCategory category) { return values[std::to_underlying(category)]; }
  [[nodiscard]] Bytes get_total() const { return std::ranges::fold_left(values, 0_B, std::plus{}); }
};

/// A block, and the stream in whose order the heap reuses it.
struct BufferBlock {
  Address address;
  Stream stream;
};

/// The pager's lock guards all of it.
struct Buffer : BufferHistory {
  /// The client's object that has the pointer.
  void* owner = nullptr;
  BufferCategory category = BufferCategory::kOther;

  // ---- Location, which only BufferMover changes ----

  std::optional<BufferBlock> device_block;
  std::optional<BufferBlock> host_block;
  /// Which block the program sees. A device block of a buffer that is on the host is a prefetch.
  bool is_on_host = false;
  /// Whether the host block has the contents, once `download` has finished.
  bool is_clean = false;
  CopyId upload = CopyId::kNone;
  CopyId download = CopyId::kNone;
  /// The streams that have used it since the last download.
  std::vector<CUstream> users;
  /// The program orders its free on this stream.
  CUstream original_stream = nullptr;
  std::optional<RetirementId> retirement;

  // ---- Guards ----

  /// The number of running operators and address readers that use it.
  std::uint32_t hold_count = 0;
  /// Whether one of those holds is that of `keep_address`.
  bool is_address_kept = false;
  /// Whether every holder of its address is known.
  bool is_cleared = false;
  /// Completes on the timeline of all streams after any use that was not reported.
  FenceValue unreported_use_fence = FenceValue::kComplete;
  /// Whether it has existed unobserved, so that C++ code may have its address with no reference.
  bool needs_retirement = false;
  bool is_pinned = false;
  bool is_trusted = false;
  bool is_last_resort = false;
  /// The program has freed it while it was held.
  bool is_removed = false;

  // ---- BufferQueues' own ----

  enum class Queue : std::uint8_t { kOutgoing, kPredicted, kUnpredicted, kLastResort, kFetchable };
  std::optional<Queue> queue;
  std::uint64_t queue_key = 0;

  // NOLINTBEGIN(bugprone-unchecked-optional-access): these throw if there is no such block
  [[nodiscard]] BufferBlock get_device_block() const { return device_block.value(); }
  [[nodiscard]] BufferBlock get_host_block() const { return host_block.value(); }
  // NOLINTEND(bugprone-unchecked-optional-access)
  [[nodiscard]] BufferBlock get_visible_block() const {
    return is_on_host ? get_host_block() : get_device_block();
  }
  [[nodiscard]] Address get_address() const { return get_visible_block().address; }
  [[nodiscard]] bool is_prefetched() const { return is_on_host && device_block; }
};

}  // namespace spillway
