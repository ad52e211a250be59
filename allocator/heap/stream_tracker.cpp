#include "heap/stream_tracker.h"

#include <algorithm>
#include <thread>

#include "driver/capture_registry.h"

namespace spillway {

bool poll_until(const HeapLock& lock, Deadline deadline, const std::function<bool()>& is_done) {
  constexpr std::chrono::nanoseconds kMinSleep = std::chrono::microseconds(10);
  constexpr std::chrono::nanoseconds kMaxSleep = std::chrono::milliseconds(1);
  const auto start = Deadline::clock::now();
  while (!is_done()) {
    const auto now = Deadline::clock::now();
    if (now >= deadline) return false;
    lock.run_unlocked(
        [&] { std::this_thread::sleep_for(std::clamp((now - start) / 16, kMinSleep, kMaxSleep)); });
  }
  return true;
}

StreamTracker::StreamTracker(int ordinal, std::chrono::milliseconds timeout,
                             std::uint64_t& driver_call_count)
    : timeout_(timeout),
      driver_call_count_(driver_call_count),
      device_(get_device(ordinal)),
      accessing_devices_{ordinal} {
  switch_stream({.device = ordinal});
}

driver::Device& StreamTracker::get_device(int ordinal) {
  return devices_.try_emplace(ordinal, ordinal, driver_call_count_).first->second;
}

void StreamTracker::add_peer(int ordinal) {
  driver::Device& peer = get_device(ordinal);
  if (accessing_devices_.insert(ordinal).second) all_streams_.add_source({.device = &peer});
}

StreamState& StreamTracker::get_state(const Stream& stream) {
  const std::pair key{stream.device, stream.handle};
  if (const auto found = states_by_stream_.find(key); found != states_by_stream_.end()) {
    return *found->second;
  }
  Timeline::Source source{.device = &get_device(stream.device)};
  if (stream.is_lasting()) source.stream = stream.handle;
  return *(states_by_stream_[key] = &states_.emplace_back(stream, Timeline(source), &all_streams_));
}

StreamState& StreamTracker::switch_stream(const Stream& stream) {
  return *(last_state_ = &get_state(stream));
}

void StreamTracker::record_stream(Span& block, const Stream& stream) {
  StreamState* const user = &get_state(stream);
  if (user == block.owner) return;
  std::vector<StreamState*>& users = stream_uses_[&block];
  if (std::ranges::contains(users, user)) return;
  users.push_back(user);
  ++block.stream_use_count;
}

void StreamTracker::record_all_streams(Span& block) {
  // A stream that is not `lasting` is waited for through its whole device.
  static constinit char placeholder = 0;
  record_stream(
      block, {.handle = reinterpret_cast<CUstream>(&placeholder), .device = device_.get_ordinal()});
}

void StreamTracker::defer_free(Span& block) {
  block.state = SpanState::kPendingFree;
  block.owner->pending_free_sizes.insert(block.size);
  const auto users = stream_uses_.extract(&block);
  for (StreamState* user : users.mapped()) {
    user->pending_frees.push_back({.fence = user->timeline.issue_fence(), .span = &block});
    try {
      user->timeline.record_events();
    } catch (const driver::Error&) {  // NOLINT(bugprone-empty-catch)
      // A free must not fail, least of all at exit. The next poll records the event, or throws.
    }
  }
}

bool StreamTracker::process_events(const std::function<void(Span&)>& complete_free) {
  bool is_none_pending = true;
  for (StreamState& user : states_) {
    while (!user.pending_frees.empty() && user.timeline.poll(user.pending_frees.front().fence)) {
      Span& block = *user.pending_frees.front().span;
      user.pending_frees.pop_front();
      if (--block.stream_use_count > 0) continue;
      block.owner->pending_free_sizes.erase(block.owner->pending_free_sizes.find(block.size));
      complete_free(block);
    }
    is_none_pending = is_none_pending && user.pending_frees.empty();
  }
  return is_none_pending;
}

FenceValue StreamTracker::get_last_free_fence(const StreamState* requester) const {
  FenceValue last = FenceValue::kComplete;
  for (const StreamState& state : states_) {
    if (&state != requester) last = std::max(last, state.last_free_fence);
  }
  return last;
}

Deadline StreamTracker::get_deadline() const {
  const Deadline now = Deadline::clock::now();
  return driver::get_capture_registry().is_capturing_on_this_thread() ? now : now + timeout_;
}

}  // namespace spillway
