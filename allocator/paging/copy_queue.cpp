#include "paging/copy_queue.h"

#include <algorithm>
#include <utility>

namespace spillway {
namespace {

/// A copy engine can start another stream's copy only between two of these.
constexpr Bytes kMaxChunkSize = 64_MiB;
/// Finished copies are looked for only beyond this, which saves a driver call for most copies.
constexpr std::size_t kMaxUnpolledCount = 64;

}  // namespace

CopyId CopyQueue::enqueue(Address to, Range from, std::span<const CUstream> predecessors) {
  if (stream_ == nullptr) stream_ = device_.create_stream();
  if (events_.size() > kMaxUnpolledCount) retire_finished_copies();
  for (CUstream predecessor : predecessors) device_.order_streams(predecessor, stream_);
  for (Bytes offset; offset < from.size; offset += kMaxChunkSize) {
    device_.copy(to + offset, from.begin + offset, std::min(kMaxChunkSize, from.size - offset),
                 stream_);
  }
  events_.push_back(device_.record(stream_));
  return CopyId{std::to_underlying(last_finished_) + events_.size()};
}

CUevent CopyQueue::get_event(CopyId copy) const {
  return events_[std::to_underlying(copy) - std::to_underlying(last_finished_) - 1];
}

void CopyQueue::retire_finished_copies() {
  for (; !events_.empty() && device_.retire_if_finished(events_.front()); events_.pop_front()) {
    last_finished_ = CopyId{std::to_underlying(last_finished_) + 1};
  }
}

bool CopyQueue::is_ordered(CUstream stream, CopyId copy) const {
  if (copy <= last_finished_) return true;
  const auto awaited = last_awaited_.find(stream);
  return awaited != last_awaited_.end() && copy <= awaited->second;
}

void CopyQueue::order_after(CUstream stream, CopyId copy) noexcept {
  if (is_ordered(stream, copy)) return;
  try {
    device_.wait_for_event(stream, get_event(copy));
    last_awaited_[stream] = copy;
  } catch (const std::exception&) {
    wait_on_host(copy);
  }
}

void CopyQueue::wait_on_host(CopyId copy) noexcept {
  // A second failure means that the context has failed, after which no kernel runs.
  for (int attempt = 0; attempt < 2 && copy > last_finished_; ++attempt) {
    try {
      device_.synchronize_event(get_event(copy));
      retire_finished_copies();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    }
  }
}

}  // namespace spillway
