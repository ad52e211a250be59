#include "heap/miss_handler.h"

#include <algorithm>
#include <ranges>

#include "driver/capture_registry.h"
#include "heap/backing_plan.h"

namespace spillway {
namespace {

/// Old addresses are unavailable until the device's streams finish, and live blocks never move, so
/// a region needs several addresses for each byte of the GPU.
constexpr std::uint64_t kAddressesPerByte = 8;

}  // namespace

MissHandler::MissHandler(BlockStore& blocks, PageTable& pages, const Config& config)
    : limits{.hard = blocks.streams.get_device().get_total_memory()},
      blocks_(blocks),
      pages_(pages),
      device_(blocks.streams.get_device()),
      stats_(blocks.stats),
      budget_(config.slack) {}

bool MissHandler::poll_streams(const StreamState* requester) {
  const bool is_all_usable = blocks_.poll_streams(requester);
  pages_.process_unmaps();
  return is_all_usable;
}

Span* MissHandler::handle_miss(const HeapLock& lock, StreamState& owner, Bytes requested,
                               ReservePolicy policy) {
  ++stats_.counters.misses;
  device_.ensure_context();
  const driver::ScopedCaptureRegistration registration(device_, owner.stream.handle);
  const Bytes size = round_up(requested, kBlockUnit);
  poll_streams(&owner);
  Span* found = try_to_find({owner, size, policy}, MissPolicy::kAllowGrowth);
  if (found != nullptr) return found;

  ++stats_.counters.retries;
  const Bytes not_live{stats_.all.reserved_bytes.current - stats_.all.allocated_bytes.current};
  if (size > not_live + get_growth_limit_for(size, policy)) throw_oom(requested, policy, false);
  const auto retry = [&] {
    const bool is_all_usable = poll_streams(&owner);
    found = try_to_find({owner, size, policy}, MissPolicy::kMinimizeGrowth);
    // PyTorch would grow rather than wait, and the busy stream may be waiting for this thread.
    if (found == nullptr && !is_all_usable && limits.reserve > 0_B) {
      found = try_to_find({owner, size, ReservePolicy::kUse}, MissPolicy::kMinimizeGrowth);
    }
    return found != nullptr || is_all_usable;
  };
  const Deadline deadline = blocks_.streams.get_deadline();
  bool is_in_time = poll_until(lock, deadline, retry);
  if (found == nullptr && is_in_time &&
      !(find_idle_handles(nullptr).empty() && pages_.is_release_complete())) {
    // The idle handles may have the wrong sizes, so release them and create new ones.
    is_in_time = release_cached_blocks(lock, deadline);
    retry();
  }
  if (found == nullptr) throw_oom(requested, policy, !is_in_time);
  return found;
}

CacheResult MissHandler::try_to_cache(StreamState& owner, Bytes size, ReservePolicy policy) {
  ++stats_.counters.misses;
  device_.ensure_context();
  const bool is_all_usable = poll_streams(&owner) && pages_.is_release_complete();
  if (try_to_find({owner, size, policy}, MissPolicy::kAllowGrowth) != nullptr) {
    return CacheResult::kCached;
  }
  return is_all_usable ? CacheResult::kFull : CacheResult::kPending;
}

void MissHandler::throw_oom(Bytes requested, ReservePolicy policy, bool timed_out) {
  const MemoryBreakdown breakdown = measure_breakdown();
  max_stranded = std::max(max_stranded, breakdown.stranded);
  DeviceOomError error;
  error.shortfall = std::max(
      kPage, requested.saturating_sub(breakdown.idle + get_growth_limit_for(requested, policy)));
  error.used_bytes = get_used_bytes();
  error.reserve_would_help =
      !timed_out && limits.reserve > 0_B &&
      error.shortfall <= limits.reserve + breakdown.stranded + breakdown.waiting;
  error.timed_out = timed_out && !driver::get_capture_registry().is_capturing_on_this_thread();
  throw error;
}

/// Returns a free span of the request's stream that is large enough, or null if memory is short.
Span* MissHandler::try_to_find(const Request& request, MissPolicy policy) {
  const auto& [owner, size, reserve_policy] = request;
  const auto find_own_span = [&] {
    Span* found = nullptr;
    owner.bins[get_pool_for(size)].visit_from(
        size, [&](Span* span) { return (found = span) == nullptr; });
    return found;
  };
  if (Span* const span = find_own_span()) return span;

  const StreamStates& states = blocks_.streams.get_states();
  const auto choose_target = [&] {
    return choose_target_range(blocks_.spans, states, owner, size);
  };
  std::optional<TargetRange> target = choose_target();
  if (target && target->missing > 0_B && states.size() > 1) {
    // A handle under the free spans of two streams cannot be remapped until they are coalesced.
    blocks_.spans.coalesce_across_streams(states, Pool::kLarge);
    target = choose_target();
  }
  try {
    if (!target) {
      reserve_region(size);
      target = choose_target();
    }
    if (!target) throw std::logic_error("a new region cannot hold the block it was reserved for");
    take_over_spans(*target, owner);
    if (!target->gaps.empty() && !map_target(*target, request, policy)) return nullptr;
  } catch (const driver::Error& error) {
    // Some drivers advertise RDMA and then refuse to map memory that requests it.
    if (!has_mapped_ && device_.drop_optional_flag()) return try_to_find(request, policy);
    if (!has_mapped_ && (!target || !error.is_out_of_memory())) throw MappingError(error.what());
    if (!error.is_out_of_memory()) throw;
    return nullptr;
  }
  return find_own_span();
}

void MissHandler::reserve_region(Bytes size) {
  const Pool pool = get_pool_for(size);
  const Bytes min_size = round_up(size, kPage);
  const Bytes preferred =
      device_.get_total_memory() * (pool == Pool::kLarge ? kAddressesPerByte : 1);
  // Some platforms allow far fewer addresses than a server does.
  for (Bytes region_size = round_up(preferred, kPage);;
       region_size = std::max(min_size, round_down(region_size / 2, kPage))) {
    try {
      blocks_.add_region(pool, {.begin = device_.reserve(region_size), .size = region_size});
      return;
    } catch (const driver::Error&) {
      if (region_size == min_size) throw;
    }
  }
}

/// Transfers the other streams' spans in `target` to `owner`.
void MissHandler::take_over_spans(const TargetRange& target, StreamState& owner) {
  // At least a page, so that a run of small requests does not miss every time.
  const Address end = target.begin + std::max(target.size, kPage);
  for (Span* span = target.first; span->begin < end && span->next != nullptr; span = span->next) {
    if (span->owner == &owner || !owner.can_use(*span)) continue;
    const Range taken = make_range(std::max(span->begin, target.begin), std::min(span->end(), end));
    span = blocks_.spans.transfer(span, taken, owner);
  }
}

std::vector<IdleHandle> MissHandler::find_idle_handles(const StreamState* user) const {
  std::vector<IdleHandle> idle;
  const auto collect_from = [&](const StreamState& state) {
    for (const Pool pool : {Pool::kLarge, Pool::kSmall}) {
      state.bins[pool].visit_from(kPage, [&](Span* span) {
        if (user == nullptr || user->can_use(*span)) pages_.find_idle_handles(span, idle);
        return true;
      });
    }
  };
  if (user != nullptr) collect_from(*user);
  for (const StreamState& state : blocks_.streams.get_states()) {
    if (&state != user) collect_from(state);
  }
  return idle;
}

// It is checked before growing, so that a request that cannot fit does not first take the whole
// GPU.
Bytes MissHandler::get_growth_limit() {
  const Bytes allowed = limits.hard.saturating_sub(Bytes{stats_.all.reserved_bytes.get_total()});
  // The free memory of an integrated GPU leaves out what the kernel could reclaim.
  return device_.is_integrated() ? allowed : std::min(allowed, device_.get_free_memory());
}

Bytes MissHandler::get_growth_limit_for(Bytes size, ReservePolicy policy) {
  const bool keeps_reserve = policy != ReservePolicy::kUse && get_pool_for(size) == Pool::kLarge;
  const Bytes limit = get_growth_limit().saturating_sub(keeps_reserve ? limits.reserve : 0_B);
  if (policy != ReservePolicy::kKeepHeadroom) return limit;
  return std::min(limit, limits.soft.saturating_sub({stats_.all.reserved_bytes.current}));
}

Bytes MissHandler::get_used_bytes() const {
  return {stats_.all.requested_bytes.current + stats_.all.reserved_bytes.native};
}

/// Returns false, having changed nothing, if that would take more memory than is allowed.
bool MissHandler::map_target(const TargetRange& target, const Request& request, MissPolicy policy) {
  const Pool pool = get_pool_for(target.size);
  const Bytes reserved{stats_.all.reserved_bytes.current};
  const Bytes live = Bytes{stats_.all.allocated_bytes.current} + target.size;
  const GrowthBudget::Work work{stats_.all.allocation.added, stats_.counters.pages_moved};
  const auto fits = [&](Bytes growth) {
    return growth <= get_growth_limit_for(target.size, request.reserve_policy);
  };
  const bool may_grow = policy == MissPolicy::kAllowGrowth &&
                        (target.missing <= budget_.compute_allowance(live, reserved, work) ||
                         budget_.is_starting(pool)) &&
                        reserved + target.missing <= limits.soft && fits(target.missing);
  std::vector<IdleHandle> idle;
  if (!may_grow) idle = find_idle_handles(&request.owner);
  if (policy == MissPolicy::kAllowGrowth) {
    std::erase_if(idle, std::mem_fn(&IdleHandle::graph_referenced));
  }
  const BackingPlan plan = plan_backing(target, std::move(idle));
  if (!may_grow && plan.growth > 0_B && !fits(plan.growth)) return false;

  blocks_.find_region(pool, target.begin).extend_index(plan.placements.back().end());
  pages_.map_handles(pool, request.owner, plan.placements);
  has_mapped_ = true;
  if (plan.growth > 0_B) {
    // Stranded memory costs growth, so its peak is sampled here.
    const Bytes stranded = measure_breakdown().stranded;
    if (reserved + plan.growth > limits.soft) max_stranded = std::max(max_stranded, stranded);
  }
  if (may_grow) {
    budget_.spend(pool, plan.growth);
  } else if (plan.growth > 0_B) {
    release_mismatched(target, request.owner, plan.growth);
  }
  return true;
}

/// If the heap had to grow while handles of the wrong size were idle, releases as much of those.
/// Otherwise a program that changes from large blocks to small ones would hold memory for both.
void MissHandler::release_mismatched(const TargetRange& target, const StreamState& owner,
                                     Bytes growth) {
  std::vector<IdleHandle> idle = find_idle_handles(&owner);
  std::erase_if(idle, [&](const IdleHandle& handle) {
    return handle.graph_referenced || handle.overlaps(target);
  });
  if (!idle.empty()) mismatched_growth_ += growth;
  std::size_t count = 0;
  for (; count < idle.size() && idle[count].size <= mismatched_growth_; ++count) {
    mismatched_growth_ -= idle[count].size;
  }
  idle.resize(count);
  pages_.release_handles(std::move(idle));
}

/// A handle may also lie under the free spans of several streams.
bool MissHandler::has_releasable_memory() const {
  bool found = !pages_.is_release_complete();
  for (const StreamState& state : blocks_.streams.get_states()) {
    for (const Pool pool : kDevicePools) {
      state.bins[pool].visit_from(0_B, [&](const Span* first) {
        if (first->prev->state == SpanState::kFree) return true;
        const Span* last = first;
        while (last->next->state == SpanState::kFree) last = last->next;
        found = found || pages_.has_handle_within(make_range(first->begin, last->end()));
        return !found;
      });
    }
  }
  return found;
}

bool MissHandler::release_cached_blocks(const HeapLock& lock, Deadline deadline) {
  ++stats_.counters.flushes;
  budget_.reset();
  mismatched_growth_ = {};
  const bool are_frees_complete = blocks_.wait_for_pending_frees(lock, deadline);
  if (!has_releasable_memory()) return are_frees_complete;
  const bool are_spans_usable = blocks_.wait_for_free_spans(lock, deadline);
  for (const Pool pool : kDevicePools) {
    blocks_.spans.coalesce_across_streams(blocks_.streams.get_states(), pool);
  }
  pages_.release_handles(find_idle_handles(nullptr));
  const bool is_released = poll_until(lock, deadline, [this] {
    pages_.process_unmaps();
    return pages_.is_release_complete();
  });
  return are_spans_usable && is_released;
}

void MissHandler::release_above_soft_limit() {
  if (Bytes{stats_.all.reserved_bytes.current} <= limits.soft) return;
  poll_streams(nullptr);
  Bytes excess = Bytes{stats_.all.reserved_bytes.current}.saturating_sub(
      limits.soft + pages_.get_pending_release_bytes());
  std::vector<IdleHandle> released;
  for (const IdleHandle& handle : find_idle_handles(nullptr)) {
    if (excess == 0_B) break;
    released.push_back(handle);
    excess = excess.saturating_sub(handle.size);
  }
  pages_.release_handles(std::move(released));
}

MemoryBreakdown MissHandler::measure_breakdown() {
  PerPool<Bytes> idle;
  PerPool<std::uint64_t> range_counts;
  for (const StreamState& state : blocks_.streams.get_states()) {
    for (const Pool pool : kDevicePools) range_counts[pool] += state.bins[pool].size();
  }
  // A free span is one stranded range. If it holds idle handles, only what is left at its ends is.
  const std::vector<IdleHandle> handles = find_idle_handles(nullptr);
  const auto is_same_span = [](const auto& a, const auto& b) { return a.span == b.span; };
  for (const auto run : handles | std::views::chunk_by(is_same_span)) {
    const Span& span = *run.front().span;
    idle[span.pool] += run.back().end() - run.front().begin;
    if (run.front().begin == span.begin) --range_counts[span.pool];
    if (run.back().end() < span.end()) ++range_counts[span.pool];
  }

  Stats& all = stats_.all;
  MemoryBreakdown breakdown{.reserved = {all.reserved_bytes.current},
                            .live = {all.requested_bytes.current},
                            .rounding = {all.allocated_bytes.current - all.requested_bytes.current},
                            .waiting = {all.active_bytes.current - all.allocated_bytes.current}};
  for (const Pool pool : kDevicePools) {
    Stats& stats = stats_.pools[pool];
    const Bytes pending_release = pages_.get_pending_release_bytes(pool);
    const Bytes stranded = Bytes{stats.reserved_bytes.current - stats.active_bytes.current} -
                           idle[pool] - pending_release;
    stats.inactive_split_bytes.set(stranded.count);
    stats.inactive_split.set(range_counts[pool]);
    breakdown.stranded += stranded;
    breakdown.waiting += pending_release;
    breakdown.idle += idle[pool];
  }
  all.inactive_split_bytes.set(breakdown.stranded.count);
  all.inactive_split.set(range_counts[Pool::kSmall] + range_counts[Pool::kLarge]);
  return breakdown;
}

}  // namespace spillway
