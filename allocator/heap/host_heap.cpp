#include "heap/host_heap.h"

#include <algorithm>
#include <set>

#include "base/check.h"
#include "driver/capture_registry.h"

namespace spillway {
namespace {

/// The pinned limit is exceeded rather than waited for beyond this, because a stream may be waiting
/// for a rank that is waiting for this thread.
constexpr std::chrono::seconds kPinnedLimitTimeout{5};

bool is_unused(const Span& span) {
  return span.state == SpanState::kFree || span.state == SpanState::kPendingFree;
}

/// Whether the adjacent spans from `first` to `last` are a whole segment.
bool is_whole_segment(const Span& first, const Span& last) {
  const auto is_in_segment = [](const Span& span) {
    return is_unused(span) || span.state == SpanState::kLive;
  };
  return !is_in_segment(*first.prev) && !is_in_segment(*last.next);
}

}  // namespace

HostHeap::HostHeap(int ordinal, RegionDirectory& directory, PinnedMemory& pinned,
                   const Config& config, std::function<void(Bytes)> on_live_bytes)
    : ordinal_(ordinal),
      pinned_(pinned),
      on_live_bytes_(std::move(on_live_bytes)),
      blocks_(ordinal, directory, config) {}

Address HostHeap::allocate(Bytes requested, const Stream& stream, HostAllocReason reason) {
  const HeapLock lock(mutex_);
  StreamState& owner = blocks_.streams.get_state(stream);
  const Bytes size = round_up(std::min(requested, kMaxBlockSize), kHostBlockUnit);
  blocks_.poll_streams(&owner);
  const Fit fit = reason == HostAllocReason::kPaging ? Fit::kAny : Fit::kWithinPolicy;
  Span* free_span = find_span(owner, size, fit);
  if (free_span == nullptr) free_span = grow(lock, owner, size, fit);
  const Range segment = find_segment(free_span->begin);
  if (free_span->size == segment.size) segment_policy_.record_idle(segment.begin);
  segment_policy_.record_placement(segment, size, get_demand(size));
  Span* const block = blocks_.spans.take({.span = free_span, .end = End::kFront}, size);
  block->allocated_at = iteration_;
  if (reason == HostAllocReason::kOverflow) blocks_.stats.counters.overflowed += requested;
  const Address address = blocks_.mark_allocated(*block, requested);
  on_live_bytes_({blocks_.stats.all.requested_bytes.current});
  return address;
}

bool HostHeap::try_free(Region& region, Address address) {
  const HeapLock lock(mutex_);
  Span& block = BlockStore::get_live_block(region, address);
  if (block.has_attributes) return false;
  blocks_.free(region, block);
  on_live_bytes_({blocks_.stats.all.requested_bytes.current});
  return true;
}

bool HostHeap::empty_cache() {
  const HeapLock lock(mutex_);
  const Deadline deadline = blocks_.streams.get_deadline();
  return blocks_.wait_for_pending_frees(lock, deadline) &&
         (measure_unused_memory().releasable == 0_B ||
          (blocks_.wait_for_free_spans(lock, deadline) && unpin_idle_segments(lock, deadline)));
}

std::vector<Range> HostHeap::end_iteration() {
  const HeapLock lock(mutex_);
  std::vector<Range> old_blocks;
  blocks_.spans.visit_spans([&, iteration = iteration_++](const Span& span) {
    if (span.state == SpanState::kLive && span.allocated_at != iteration) {
      old_blocks.emplace_back(span.begin, span.get_requested_size());
    }
  });
  return old_blocks;
}

void HostHeap::validate() {
  const HeapLock lock(mutex_);
  const MemoryBreakdown counted = blocks_.validate();
  Bytes total = counted.live + counted.rounding + counted.waiting + counted.stranded;
  for (const auto& [begin, guard] : guard_spans_) {
    // Another thread is unpinning such a segment.
    if (guard->prev->state == SpanState::kUnavailable) total += guard->prev->size;
  }
  const Stats& stats = blocks_.stats.all;
  check_invariant(counted.live.count == stats.requested_bytes.current &&
                      total.count == stats.reserved_bytes.current,
                  "the host's statistics agree with the spans");
}

Range HostHeap::find_segment(Address address) const {
  const auto& [begin, guard] = *std::prev(guard_spans_.upper_bound(address));
  return make_range(begin, guard->begin);
}

/// The live bytes once a block of `size` is allocated.
Bytes HostHeap::get_demand(Bytes size) const {
  return Bytes{blocks_.stats.all.allocated_bytes.current} + size;
}

Bytes HostHeap::get_pinned_bytes() const {
  return Bytes{blocks_.stats.all.reserved_bytes.current} + pinning_bytes_;
}

HostHeap::UnusedMemory HostHeap::measure_unused_memory() const {
  std::set<const Span*> range_starts;
  const auto collect_start = [&](const Span* span) {
    if (!is_unused(*span->prev)) range_starts.insert(span);
    return true;
  };
  for (const StreamState& state : blocks_.streams.get_states()) {
    state.bins[Pool::kHost].visit_from(0_B, collect_start);
    for (const auto& pending : state.pending_frees) collect_start(pending.span);
  }
  UnusedMemory unused;
  for (const Span* first : range_starts) {
    const Span* last = first;
    while (is_unused(*last->next)) last = last->next;
    const Bytes size = last->end() - first->begin;
    unused.largest_range = std::max(unused.largest_range, size);
    if (is_whole_segment(*first, *last)) unused.releasable += size;
  }
  return unused;
}

bool HostHeap::is_within_policy(const Span& span, Bytes size) const {
  return segment_policy_.may_place(find_segment(span.begin), size, get_demand(size),
                                   guard_spans_.size());
}

Span* HostHeap::find_best_fit(const StreamState& owner, Bytes size, Fit fit) const {
  Span* best = nullptr;
  for (const StreamState& state : blocks_.streams.get_states()) {
    state.bins[Pool::kHost].visit_from(size, [&](Span* span) {
      assume_held(mutex_);
      if (!owner.can_use(*span) || (fit != Fit::kAny && !is_within_policy(*span, size)))
        return true;
      if (best == nullptr || span->size < best->size) best = span;
      return false;
    });
  }
  return best;
}

Span* HostHeap::find_span(StreamState& owner, Bytes size, Fit fit) {
  blocks_.spans.coalesce_across_streams(blocks_.streams.get_states(), Pool::kHost);
  Span* best = find_best_fit(owner, size, Fit::kAny);
  if (best != nullptr && fit == Fit::kWithinPolicy && !is_within_policy(*best, size)) {
    // A free does not update the policy, which keeps it fast.
    for (const StreamState& state : blocks_.streams.get_states()) {
      state.bins[Pool::kHost].visit_from(0_B, [this](const Span* span) {
        assume_held(mutex_);
        if (is_whole_segment(*span, *span)) segment_policy_.record_idle(span->begin);
        return true;
      });
    }
    best = find_best_fit(owner, size, fit);
  }
  return best == nullptr || best->owner == &owner ? best
                                                  : blocks_.spans.transfer(best, *best, owner);
}

Bytes HostHeap::choose_segment_size(Bytes size, Bytes headroom, Fit fit) const {
  const Bytes preferred =
      fit == Fit::kAny ? HostSegmentPolicy::choose_pool_segment_size(size, get_pinned_bytes())
                       : segment_policy_.choose_segment_size(
                             size, get_demand(size), get_pinned_bytes(), guard_spans_.size());
  return preferred <= headroom ? preferred : size;
}

Span* HostHeap::grow(const HeapLock& lock, StreamState& owner, Bytes size, Fit fit) {
  const UnusedMemory unused = measure_unused_memory();
  const bool may_reuse = unused.largest_range >= size;
  const bool may_reclaim = may_reuse || unused.releasable > 0_B;
  // A request that nothing could satisfy fails here, before any wait.
  const Bytes headroom = lock.run_unlocked(
      [&] { return pinned_.require_headroom(may_reuse ? 0_B : size, unused.releasable); });
  if (size <= headroom) {
    const Bytes limit = segment_policy_.get_pinned_limit(get_demand(size));
    if (may_reclaim && get_pinned_bytes() + choose_segment_size(size, headroom, fit) > limit) {
      if (Span* const span = enforce_pinned_limit(lock, owner, size, fit)) return span;
    }
    try {
      return pin_segment(lock, owner, choose_segment_size(size, headroom, fit));
    } catch (const HostAllocError&) {
      if (get_pinned_bytes() == 0_B) throw;
    }
  }
  // The budget is spent, or the driver pins no more. What is pinned may be idle in the wrong sizes.
  if (may_reclaim) {
    const Deadline deadline = blocks_.streams.get_deadline();
    if (Span* const span = wait_for_span(lock, owner, size, Fit::kAny, deadline)) return span;
    unpin_idle_segments(lock, deadline);
  }
  return pin_segment(lock, owner, size);
}

/// Returns a span as soon as one fits. Returns null once the streams have finished with all that is
/// freed now, or at `deadline`.
Span* HostHeap::wait_for_span(const HeapLock& lock, StreamState& owner, Bytes size, Fit fit,
                              Deadline deadline) {
  Span* span = nullptr;
  Timeline& all_streams = blocks_.streams.get_all_streams();
  poll_until(lock, deadline, [&, fence = all_streams.issue_fence()] {
    assume_held(mutex_);
    blocks_.poll_streams(&owner);
    span = find_span(owner, size, fit);
    return span != nullptr || all_streams.poll(fence);
  });
  if (span != nullptr) return span;
  blocks_.wait_for_free_spans(lock, deadline);
  return find_span(owner, size, fit);
}

/// Returns a span for `size` if waiting frees one. Otherwise unpins the idle segments.
Span* HostHeap::enforce_pinned_limit(const HeapLock& lock, StreamState& owner, Bytes size,
                                     Fit fit) {
  Timeline& all_streams = blocks_.streams.get_all_streams();
  if (!all_streams.poll(timed_out_fence_)) return nullptr;
  const Deadline deadline =
      std::min(blocks_.streams.get_deadline(), Deadline::clock::now() + kPinnedLimitTimeout);
  if (Span* const span = wait_for_span(lock, owner, size, fit, deadline)) return span;
  const FenceValue fence = all_streams.issue_fence();
  if (unpin_idle_segments(lock, deadline) && Deadline::clock::now() < deadline) {
    segment_policy_.record_eviction(size, get_demand(size), iteration_);
  } else {
    timed_out_fence_ = fence;
  }
  return nullptr;
}

Span* HostHeap::pin_segment(const HeapLock& lock, StreamState& owner, Bytes size) {
  // The guard span ends on a page boundary, so that every segment can begin with a huge page.
  const Bytes extent = round_up(size, kPage) + kPage;
  const auto fits = [&](const auto& entry) { return entry.second->size >= extent; };
  SpanMap& spans = blocks_.spans;
  const SpanMap::UnmappedSpans& candidates = spans.get_unmapped_spans(Pool::kHost);
  if (std::ranges::none_of(candidates, fits)) {
    blocks_.add_region(Pool::kHost, lock.run_unlocked([&] { return pinned_.reserve(extent); }));
  }
  Span* const unmapped = std::ranges::find_if(candidates, fits)->second;
  const Range range{.begin = unmapped->begin, .size = size};
  Span* const segment = spans.detach(unmapped, range);
  Span* const guard = spans.detach(unmapped, {.begin = range.end(), .size = extent - size});
  pinning_bytes_ += size;
  try {
    blocks_.find_region(Pool::kHost, range.begin).extend_index(range.end());
    lock.run_unlocked([&] { pinned_.pin(ordinal_, range); });
  } catch (...) {
    pinning_bytes_ -= size;
    spans.mark_unmapped(segment);
    spans.mark_unmapped(guard);
    throw;
  }
  pinning_bytes_ -= size;
  ++blocks_.stats.counters.driver_calls;
  blocks_.stats.update(Pool::kHost, [size](Stats& stats) { stats.reserved_bytes.add(size.count); });
  guard_spans_.emplace(range.begin, guard);
  return spans.mark_free(segment, owner);
}

/// Returns false if the device stayed busy for too long.
bool HostHeap::unpin_idle_segments(const HeapLock& lock, Deadline deadline) {
  SpanMap& spans = blocks_.spans;
  spans.coalesce_across_streams(blocks_.streams.get_states(), Pool::kHost);
  std::vector<Span*> idle;
  for (const auto& [begin, guard] : guard_spans_) {
    Span* const last = guard->prev;
    if (last->state == SpanState::kFree && last->begin == begin) {
      idle.push_back(spans.detach(last, *last));
    }
  }
  if (idle.empty()) return true;

  try {
    Timeline& all_streams = blocks_.streams.get_all_streams();
    const auto may_unpin = [&, fence = all_streams.issue_fence()] {
      return all_streams.poll(fence) && !driver::get_capture_registry().is_capturing();
    };
    for (; !idle.empty() && poll_until(lock, deadline, may_unpin); idle.pop_back()) {
      const Range range = *idle.back();
      lock.run_unlocked([&] { pinned_.unpin(ordinal_, range); });
      blocks_.stats.update(Pool::kHost,
                           [&](Stats& stats) { stats.reserved_bytes.remove(range.size.count); });
      segment_policy_.record_idle(range.begin);
      spans.mark_unmapped(idle.back());
      spans.mark_unmapped(guard_spans_.extract(range.begin).mapped());
    }
  } catch (const driver::Error&) {
    for (Span* span : idle) spans.mark_free(span, *span->owner);
    throw;
  }
  for (Span* span : idle) spans.mark_free(span, *span->owner);
  return idle.empty();
}

}  // namespace spillway
