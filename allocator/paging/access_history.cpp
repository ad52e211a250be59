#include "paging/access_history.h"

#include <algorithm>
#include <ranges>

#include "paging/eviction_plan.h"

namespace spillway {
namespace {

/// About 40 MiB. A longer iteration is predicted from a shorter period, such as a micro-batch.
constexpr std::size_t kMaxUseCount = std::size_t{1} << 19U;
constexpr Position kChunkLength = 64;
/// An iteration may omit this many operators in a row, as when its tensors are smaller.
constexpr Position kMaxSkipCount = 8;
constexpr std::uint64_t kMaxMissCount = 16;
/// How many of a buffer's earlier uses are searched.
constexpr int kMaxSearchDepth = 256;
/// 2^32 divided by the golden ratio. Its multiples are a low-discrepancy sequence.
constexpr std::uint32_t kGoldenRatioStep = 0x9E3779B9;

}  // namespace

void AccessHistory::visit_counterparts(Position position, std::span<const Input> inputs,
                                       const auto& visit) const {
  const Operator& earlier = get_operator(position);
  std::uint64_t index = earlier.first_use;
  for (const Input& input : inputs) {
    while (index < earlier.end_use && get_use(index).argument < input.argument) ++index;
    const bool is_found = index < earlier.end_use && get_use(index).argument == input.argument;
    visit(input, is_found ? &get_use(index) : nullptr);
  }
}

/// A buffer that is older than `position`, such as a weight, must be the same one.
bool AccessHistory::is_counterpart(Position position, std::uint64_t signature,
                                   std::span<const Input> inputs) const {
  if (position >= get_end() || get_operator(position).signature != signature) return false;
  bool is_consistent = true;
  visit_counterparts(position, inputs, [&](const Input& input, const Use* use) {
    is_consistent &=
        input.buffer->birth > position || (use != nullptr && use->buffer == input.buffer->id);
  });
  return is_consistent;
}

std::optional<Position> AccessHistory::find_counterpart(std::uint64_t signature,
                                                        std::span<const Input> inputs) const {
  for (Position offset = 1; cursor_ && offset <= kMaxSkipCount; ++offset) {
    if (is_counterpart(*cursor_ + offset, signature, inputs)) return *cursor_ + offset;
  }
  const BufferHistory& oldest =
      *std::ranges::min(inputs, {}, [](const Input& input) { return input.buffer->birth; }).buffer;
  if (cursor_ && oldest.birth > *cursor_) return std::nullopt;
  const Use* use = find_use(oldest.last_use);
  for (int depth = 0; use != nullptr && depth < kMaxSearchDepth; ++depth) {
    if (is_counterpart(use->position, signature, inputs)) return use->position;
    use = find_use(use->previous);
  }
  return std::nullopt;
}

bool AccessHistory::record_operator(std::uint64_t signature, std::span<const Input> inputs,
                                    Bytes demand) {
  while (uses_.size() > kMaxUseCount && operators_.size() > 2 * kChunkLength) discard_oldest();
  const std::optional<Position> counterpart = find_counterpart(signature, inputs);
  const bool has_jumped = counterpart && (!cursor_ || *counterpart <= *cursor_ ||
                                          *counterpart > *cursor_ + kMaxSkipCount);
  miss_count_ = counterpart ? 0 : miss_count_ + 1;
  if (counterpart || miss_count_ > kMaxMissCount) cursor_ = counterpart;

  const Position position = get_end();
  const std::uint64_t first_use = first_use_ + uses_.size();
  for (const auto& [buffer, argument, is_write, is_movable] : inputs) {
    if (Use* const last = find_use(buffer->last_use)) last->next = position;
    if (!buffer->last_use) buffer->priority = last_priority_ += kGoldenRatioStep;
    if (is_write) buffer->last_write = position;
    // A buffer that an iteration only reads is evicted first, since that needs no download.
    const bool is_read_only = !buffer->last_write || buffer->last_write <= cursor_;
    const auto previous = std::exchange(buffer->last_use, first_use_ + uses_.size());
    uses_.push_back({.buffer = buffer->id,
                     .size = buffer->size,
                     .position = position,
                     .previous = previous,
                     .argument = argument,
                     .priority = (buffer->priority >> 1U) | (is_read_only ? 1U << 31U : 0U),
                     .is_movable = is_movable});
  }
  if (position % kChunkLength == 0) chunk_peaks_.emplace_back();
  operators_.emplace_back(signature, first_use, first_use + inputs.size(), demand, demand);
  record_demand(demand);
  return has_jumped;
}

void AccessHistory::discard_oldest() {
  operators_.erase(operators_.begin(), operators_.begin() + kChunkLength);
  chunk_peaks_.pop_front();
  first_position_ += kChunkLength;
  for (; first_use_ < operators_.front().first_use; ++first_use_) uses_.pop_front();
  if (cursor_ < first_position_) cursor_.reset();
}

void AccessHistory::predict_inputs(std::span<const Input> inputs) {
  for (const Input& input : inputs) {
    input.buffer->next_use.reset();
    input.buffer->is_eviction_planned = false;
  }
  if (!cursor_ || miss_count_ > 0) return;
  visit_counterparts(*cursor_, inputs, [this](const Input& input, const Use* use) {
    if (use == nullptr) return;
    BufferHistory& buffer = *input.buffer;
    buffer.next_use = use->next;
    buffer.is_freed_next = use->is_freed_next;
    buffer.is_eviction_planned = use->is_eviction_planned;
    if (use->next != kNever) find_use(buffer.last_use)->expected_next = use->next + get_period();
  });
}

void AccessHistory::record_demand(Bytes demand) {
  if (operators_.empty()) return;
  operators_.back().peak_demand = std::max(operators_.back().peak_demand, demand);
  chunk_peaks_.back() = std::max(chunk_peaks_.back(), demand);
}

void AccessHistory::record_free(const BufferHistory& buffer) {
  if (Use* const last = find_use(buffer.last_use)) {
    last->next = get_end();
    last->is_freed_next = true;
  }
}

void AccessHistory::update_prediction(BufferHistory& buffer) const {
  if (!cursor_) return;
  if (buffer.birth > *cursor_) {
    if (buffer.next_use <= cursor_) buffer.next_use.reset();
    return;
  }
  buffer.next_use.reset();
  buffer.is_freed_next = false;
  const Use* use = find_use(buffer.last_use);
  for (int depth = 0; use != nullptr && use->position > *cursor_ && depth < kMaxSearchDepth;
       ++depth) {
    buffer.next_use = use->position;
    use = find_use(use->previous);
  }
}

Bytes AccessHistory::predict_growth(Position last) const {
  if (!cursor_) return {};
  const Position end = std::min(last + 1, get_end());
  Bytes peak;
  for (Position position = *cursor_; position < end;) {
    const bool is_whole_chunk = position % kChunkLength == 0 && position + kChunkLength <= end;
    peak = std::max(peak, is_whole_chunk ? chunk_peaks_[(position - first_position_) / kChunkLength]
                                         : get_operator(position).peak_demand);
    position += is_whole_chunk ? kChunkLength : 1;
  }
  return peak.saturating_sub(get_operator(*cursor_).initial_demand);
}

bool AccessHistory::needs_plan() const {
  return cursor_ && miss_count_ == 0 && (*cursor_ < planned_begin_ || *cursor_ >= planned_end_);
}

void AccessHistory::plan(std::span<BufferHistory* const> idle_buffers, Bytes capacity) {
  planned_begin_ = cursor_.value_or(get_end() - 1);
  planned_end_ = get_end() - 1;
  const Position period = planned_end_ - planned_begin_;
  std::vector<Bytes> demand;
  for (const Position position : std::views::iota(planned_begin_, planned_end_)) {
    demand.push_back(get_operator(position).peak_demand);
  }

  std::vector<IdleInterval> intervals;
  std::vector<bool*> flags;
  const std::uint64_t first_use = get_operator(planned_begin_).first_use;
  for (const auto index : std::views::iota(first_use, get_operator(planned_end_).first_use)) {
    Use& use = get_use(index);
    use.is_eviction_planned = false;
    const Position expected = use.expected_next > planned_end_ ? use.expected_next : kNever;
    const Position next = use.next != kNever ? use.next : expected;
    // A buffer with no known next use is idle only from this use on, not in every iteration.
    const Position length = std::min(next - use.position, period) - 1;
    if (!use.is_movable || length == 0) continue;
    intervals.emplace_back(use.position + 1 - planned_begin_, length, use.size, use.priority);
    flags.push_back(&use.is_eviction_planned);
  }
  for (BufferHistory* const buffer : idle_buffers) {
    if (buffer->last_use >= first_use) continue;
    intervals.emplace_back(0, 2 * period, buffer->size);
    flags.push_back(&buffer->is_eviction_planned);
  }

  const std::vector<bool> is_evicted = plan_evictions(demand, intervals, capacity);
  for (const auto& [flag, value] : std::views::zip(flags, is_evicted)) *flag = value;
  for (BufferHistory* const buffer : idle_buffers) {
    if (buffer->last_use >= first_use) {
      buffer->is_eviction_planned = find_use(buffer->last_use)->is_eviction_planned;
    }
  }
}

}  // namespace spillway
