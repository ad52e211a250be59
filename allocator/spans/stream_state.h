// What a heap keeps for each stream that it has seen.
#pragma once

#include <deque>
#include <set>

#include "spans/free_bins.h"
#include "streams/timeline.h"

namespace spillway {

struct Stream {
  CUstream handle = nullptr;
  int device = 0;
  /// Whether the handle stays valid for the life of the process. Spillway never passes any other
  /// to the driver, since the program may have destroyed it, and waits for its whole device
  /// instead.
  bool lasting = false;

  /// The default stream is never destroyed either.
  [[nodiscard]] bool is_lasting() const { return lasting || handle == nullptr; }
};

struct StreamState {
  struct PendingFree {
    FenceValue fence;
    Span* span;
  };

  Stream stream;
  Timeline timeline;
  /// The heap's, which covers every stream that can reach its memory.
  Timeline* all_streams;
  /// The newest fence that any of its free spans was given.
  FenceValue last_free_fence = FenceValue::kComplete;
  /// Other streams' freed blocks that this stream may still be using, oldest first.
  std::deque<PendingFree> pending_frees;
  /// Of its own blocks whose frees are pending.
  std::multiset<Bytes> pending_free_sizes;
  PerPool<FreeBins> bins;

  /// Whether work queued on this stream from now on may use the span. Another stream's must wait
  /// for every stream, not only its own: PyTorch reuses a block on no other stream than its first,
  /// so a program need only order that one after the block's readers, and may do so after the free.
  [[nodiscard]] bool can_use(const Span& span) const {
    return span.state == SpanState::kFree &&
           (span.owner == this || all_streams->is_complete(span.free_fence));
  }
};

/// A deque, so that the elements never move.
using StreamStates = std::deque<StreamState>;

}  // namespace spillway
