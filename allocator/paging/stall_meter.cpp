#include "paging/stall_meter.h"

#include <algorithm>
#include <utility>

namespace spillway {
namespace {

constexpr std::size_t kPollInterval = 256;

}  // namespace

CUevent StallMeter::record_event(CUstream stream) {
  if (spare_events_.empty()) spare_events_.push_back(device_.create_timed_event());
  CUevent event = spare_events_.back();
  device_.record(event, stream);
  spare_events_.pop_back();
  return event;
}

bool StallMeter::begin_stall(CUstream stream) noexcept try {
  if (open_stall_) return false;
  open_stall_ = {.stream = stream, .begin = record_event(stream), .end = nullptr};
  return true;
} catch (const std::exception&) {
  return false;
}

void StallMeter::end_stall() noexcept {
  std::optional<Stall> stall = std::exchange(open_stall_, std::nullopt);
  try {
    if (!stall || device_.is_capturing(stall->stream)) return;
    stall->end = record_event(stall->stream);
    pending_stalls_.push_back(*stall);
    if (pending_stalls_.size() % kPollInterval == 0) poll_totals();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

StallTotals StallMeter::poll_totals() noexcept try {
  for (; !pending_stalls_.empty(); pending_stalls_.pop_front()) {
    const auto& [stream, begin, end] = pending_stalls_.front();
    const std::optional<Seconds> stalled = device_.measure_time(begin, end);
    if (!stalled) break;
    const Seconds elapsed =
        device_.measure_time(last_end_ != nullptr ? last_end_ : begin, end).value_or(*stalled);
    totals_.stalled += *stalled;
    totals_.elapsed += std::max(elapsed, *stalled);  // stalls on two streams may overlap
    spare_events_.push_back(begin);
    if (last_end_ != nullptr) spare_events_.push_back(last_end_);
    last_end_ = end;
  }
  return totals_;
} catch (const std::exception&) {
  return totals_;
}

}  // namespace spillway
