// Streams, events, and the happens-before order between the work on them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <flat_map>
#include <memory>
#include <optional>

#include "simulator/model/clock.h"

namespace simulator {

struct Capture;
struct Stream;

/// The 1-based index of an operation within its stream.
using SequenceNumber = std::uint64_t;

/// A set of queued work that is closed under happens-before, as each stream's last operation.
struct VectorClock {
  std::flat_map<Stream*, SequenceNumber> sequence_numbers;
  Duration completion_time{};

  void join(const VectorClock& other) {
    for (const auto& [stream, sequence_number] : other.sequence_numbers) {
      SequenceNumber& current = sequence_numbers[stream];
      current = std::max(current, sequence_number);
    }
    completion_time = std::max(completion_time, other.completion_time);
  }

  [[nodiscard]] bool includes(Stream* stream, SequenceNumber sequence_number) const {
    const auto found = sequence_numbers.find(stream);
    return found != sequence_numbers.end() && found->second >= sequence_number;
  }
};

struct Stream {
  int id = 0;
  int device = 0;
  int priority = 0;
  /// Whether it synchronizes with the device's legacy default stream.
  bool blocking = false;
  bool destroyed = false;
  /// Everything that the next operation on this stream runs after.
  VectorClock vector_clock;
  /// The last operation whose completion the host has observed. Later ones count as pending, so a
  /// race is detected regardless of timing.
  SequenceNumber last_observed_complete = 0;
  /// Operations from this sequence number on do not complete until `simulated_gpu_resume`.
  std::optional<SequenceNumber> stalled_from;
  std::shared_ptr<Capture> capture;
  /// Under `--timing`, the completion times of its most recent launches.
  std::deque<Duration> launch_queue;
};

struct Event {
  int device = 0;
  VectorClock vector_clock;
  /// The capture in which it was last recorded, if any.
  std::shared_ptr<Capture> capture;
};

}  // namespace simulator
