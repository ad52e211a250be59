// The buffers that one thread's running operator, or kernel launch, holds at their addresses.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "torch/storage_buffers.h"

namespace spillway::adapter {

/// An operator may use a tensor's address after a nested operator on it has returned, so all holds
/// last until the outermost one returns.
class HeldBuffers {
 public:
  /// Adds an access to the next `submit`.
  void add_access(BufferHandle handle, int device, std::uint32_t argument, bool is_write) {
    const spillway_stream stream =
        to_spillway_stream(c10::cuda::getCurrentCUDAStream(static_cast<c10::DeviceIndex>(device)));
    const auto [found, is_new] = indices_.emplace(handle.buffer, holds_.size());
    if (!is_new) {
      Hold& previous = holds_[found->second];
      if (found->second >= submitted_count_) {
        previous.access.is_write |= is_write;
        return;
      }
      if (previous.stream.handle == stream.handle && (previous.access.is_write || !is_write))
        return;
      found->second = holds_.size();
    }
    holds_.push_back({handle.pager, stream, {handle.buffer, argument, is_write}});
  }

  /// Holds the buffers of the added accesses. `description` supplies the rest of each call.
  void submit(OperatorAccesses description) {
    const std::span added = std::span(holds_).subspan(submitted_count_);
    submitted_count_ = holds_.size();
    visit_runs(added, [&](std::span<const Hold> run) {
      accesses_.clear();
      for (const Hold& hold : run) accesses_.push_back(hold.access);
      description.stream = run.front().stream.handle;
      description.is_stream_lasting = run.front().stream.lasting;
      description.accesses = accesses_;
      run.front().pager->hold_buffers(description);
    });
  }

  /// Calls `action(BufferHandle)` for each hold.
  void visit_buffers(const auto& action) const {
    for (const Hold& hold : holds_) action(BufferHandle{hold.pager, hold.access.buffer});
  }

  void release_all() {
    visit_runs(holds_, [this](std::span<const Hold> run) {
      buffers_.clear();
      for (const Hold& hold : run) {
        buffers_.push_back(hold.access.buffer);
        indices_.erase(hold.access.buffer);
      }
      run.front().pager->release_buffers(buffers_);
    });
    holds_.clear();
    submitted_count_ = 0;
  }

 private:
  struct Hold {
    PagerInterface* pager;
    spillway_stream stream;
    BufferAccess access;
  };

  /// Calls `action` for each run of holds on one device.
  static void visit_runs(std::span<const Hold> holds, const auto& action) {
    for (auto begin = holds.begin(); begin != holds.end();) {
      const auto end = std::find_if(begin, holds.end(),
                                    [&](const Hold& hold) { return hold.pager != begin->pager; });
      action(std::span(std::exchange(begin, end), end));
    }
  }

  std::vector<Hold> holds_;
  size_t submitted_count_ = 0;
  /// Of each buffer's last hold.
  ska::flat_hash_map<Buffer*, size_t> indices_;
  // Kept between calls, so that an operator allocates nothing.
  std::vector<BufferAccess> accesses_;
  std::vector<Buffer*> buffers_;
};

}  // namespace spillway::adapter
