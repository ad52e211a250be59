// The copies in one direction of the PCIe link: a dedicated stream, and an event for each copy.
#pragma once

#include <deque>
#include <flat_map>
#include <span>

#include "driver/device.h"

namespace spillway {

/// The copies of one queue are numbered from 1, and complete in order.
enum class CopyId : std::uint64_t { kNone };  // NOLINT(performance-enum-size)

/// Needs the pager's lock.
class CopyQueue {
 public:
  explicit CopyQueue(driver::Device& device) : device_(device) {}

  /// Queues a copy after the work now queued on `predecessors`. If this throws, part of the copy
  /// may have been queued.
  CopyId enqueue(Address to, Range from, std::span<const CUstream> predecessors);

  /// Whether work queued on `stream` from now on is known to follow `copy`.
  [[nodiscard]] bool is_ordered(CUstream stream, CopyId copy) const;
  /// Makes `stream` wait for `copy`, without blocking the host.
  void order_after(CUstream stream, CopyId copy) noexcept;
  /// Blocks the host until `copy` has finished, or the context has failed.
  void wait_on_host(CopyId copy) noexcept;

 private:
  [[nodiscard]] CUevent get_event(CopyId copy) const;
  void retire_finished_copies();

  driver::Device& device_;
  CUstream stream_ = nullptr;
  CopyId last_finished_ = CopyId::kNone;
  /// Of the copies after `last_finished_`.
  std::deque<CUevent> events_;
  std::flat_map<CUstream, CopyId> last_awaited_;
};

}  // namespace spillway
