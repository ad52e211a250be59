#include "paging/pager.h"

#include <algorithm>
#include <ranges>
#include <set>

namespace spillway {
namespace {

constexpr double kPinnedGrowthFactor = 1.125;
/// Work that visits every buffer runs at most once for this many buffers per operator.
constexpr std::uint64_t kBuffersPerOperator = 8;

}  // namespace

Pager::Pager(HeapPair& heaps, OffloadRegistry& registry, SpillController& controller,
             const Config& config, LogCallback log)
    : heaps_(heaps),
      registry_(registry),
      controller_(controller),
      config_(config),
      mover_(heaps, registry, config),
      residency_(heaps, mover_, history_, config),
      slowdown_(config.max_slowdown),
      log_(heaps.device.get_ordinal(), std::move(log)) {}

void Pager::try_transfers(const auto& action) noexcept {
  try {
    action();
    if (residency_.is_host_full) reclaim_host_memory();
  } catch (const DeviceOomError&) {  // NOLINT(bugprone-empty-catch): another thread took the room
  } catch (const std::exception& error) {
    log_.log_error(error);
  }
}

// ---- Starting and stopping ----

void Pager::set_client(PagingClient& client) {
  const ScopedLock lock(mutex_);
  client_ = &client;
  residency_.set_client(client_);
}

void Pager::record_overflow(Bytes size) {
  const ScopedLock lock(mutex_);
  if (client_ == nullptr) return;
  has_overflowed_ = true;
  if (!is_active_.exchange(true)) {
    for (Buffer& buffer : buffers_ | std::views::values) {
      invalidate(buffer);
      static_cast<BufferHistory&>(buffer) = {.id = buffer.id, .size = buffer.size};
      buffer.needs_retirement = !buffer.retirement;
    }
    next_plan_ = next_realignment_ = next_reclaim_ = last_measurement_ = iteration_end_ = 0;
    fit_.record_start();
    slowdown_.reset();
    try_transfers([this] {
      assume_held(mutex_);
      residency_.update_budget();
    });
  }
  record_demand(std::max(residency_.get_demand() + size, residency_.get_budget() + 1_B));
  client_->record_overflow(heaps_.device.get_ordinal());
}

void Pager::record_demand(Bytes demand) {
  history_.record_demand(demand);
  peak_demand_ = std::max(peak_demand_, demand);
  if (mover_.get_evicted_bytes() >= peak_evicted_.get_total()) {
    peak_evicted_ = mover_.get_evicted_by_category();
  }
  if (demand > residency_.get_budget()) record_pressure();
}

void Pager::record_pressure() {
  fit_.record_pressure(history_.get_end(), estimate_iteration_length());
}

void Pager::stop_if_fitting() {
  const bool has_fitted = fit_.has_fitted(history_.get_end(), estimate_iteration_length());
  if (!has_fitted || !client_->are_accesses_known() || !client_->may_release_memory()) return;

  auto buffers = buffers_ | std::views::values |
                 std::views::filter([](const Buffer& buffer) { return !buffer.is_removed; });
  bool is_any_left = false;
  for (Buffer& buffer : buffers) {
    residency_.dequeue(buffer);
    if (buffer.hold_count == 0 && buffer.is_cleared && buffer.is_on_host) {
      residency_.fetch(buffer, buffer.get_host_block().stream);
    }
    residency_.requeue(buffer);
    is_any_left |= buffer.is_on_host && !mover_.is_held_outside_pager(buffer);
  }
  if (is_any_left) {
    // It would stay on the host permanently, and may be able to return later.
    record_pressure();
    return;
  }
  for (Buffer& buffer : buffers) invalidate(buffer);
  is_active_ = false;
  history_ = {};
  client_->record_stop(heaps_.device.get_ordinal());
  controller_.record_recovery();
  log_.log_stop();
  heaps_.host.empty_cache();
}

bool Pager::may_unpin() {
  const ScopedLock lock(mutex_);
  return !is_active_ || !fit_.record_flush(history_.get_end());
}

Balance Pager::rebalance(bool iteration_ended) {
  const ScopedLock lock(mutex_);
  if (!is_active_) return {};
  Bytes movable;
  std::set<Address> movable_host_blocks;
  try_transfers([&] {
    assume_held(mutex_);
    residency_.update_budget();
    record_demand(residency_.get_demand());
    for (Buffer& buffer : buffers_ | std::views::values) {
      if (buffer.host_block && (buffer.is_cleared || !buffer.is_on_host)) {
        movable_host_blocks.insert(buffer.host_block->address);
      }
      const bool is_persistent = buffer.is_trusted || buffer.category == BufferCategory::kWeights ||
                                 buffer.category == BufferCategory::kOptimizerState;
      if (buffer.is_cleared && is_persistent) movable += buffer.size;
    }
    if (!client_->are_accesses_known()) return;
    // A buffer with a prediction is evicted when its memory is needed.
    for (const bool is_last_resort : {false, true}) {
      for (Buffer& buffer : buffers_ | std::views::values) {
        if (buffer.is_trusted && buffer.is_last_resort == is_last_resort && buffer.queue &&
            !buffer.is_on_host && !buffer.next_use &&
            peak_demand_ > residency_.get_budget() + mover_.get_evicted_bytes()) {
          residency_.evict(buffer);
        }
      }
    }
  });
  if (!iteration_ended) return {.spilling = true};

  registry_.end_iteration(movable_host_blocks);
  const Bytes incurable =
      std::exchange(peak_demand_, {}).saturating_sub(movable + residency_.get_capacity());
  fit_.end_iteration();
  iteration_length_ = history_.get_end() - std::exchange(iteration_end_, history_.get_end());
  try_transfers([this] {
    assume_held(mutex_);
    measure_iteration();
    stop_if_fitting();
  });
  return {.spilling = is_active_, .incurable = incurable};
}

// ---- Cost ----

Position Pager::estimate_iteration_length() const {
  // An iteration creates each of its buffers, and uses most buffers several times.
  constexpr Position kMinUsesPerBuffer = 4;
  return std::max({history_.get_period(), iteration_length_, kMinUsesPerBuffer * buffers_.size()});
}

void Pager::measure_iteration() {
  last_measurement_ = history_.get_end();
  // Kernels on host memory are so slow that the host could be minutes ahead of the measurement.
  if (std::exchange(has_overflowed_, false)) mover_.wait_for_stalls();
  if (const auto slowdown = slowdown_.end_iteration(mover_.get_stall_meter().poll_totals())) {
    log_.log_iteration(std::exchange(peak_evicted_, {}), *slowdown);
  }
  // A job that is still pinning more memory has not reached its lasting speed.
  const Bytes pinned = heaps_.host.with_blocks(
      [](const BlockStore& blocks) { return Bytes{blocks.stats.all.reserved_bytes.current}; });
  if (pinned > peak_pinned_.scale(kPinnedGrowthFactor)) {
    peak_pinned_ = pinned;
    slowdown_.reset();
  }
}

Seconds Pager::get_stall_time() {
  const ScopedLock lock(mutex_);
  return mover_.get_stall_meter().poll_totals().stalled;
}

SpillDenial Pager::describe_slowdown(double slowdown) const {
  ImmovableBytes immovable;
  for (const Buffer& buffer : buffers_ | std::views::values) {
    if (buffer.is_cleared || buffer.is_removed) continue;
    const AddressHolder holder =
        registry_.find_address_holder(buffer.get_address(), buffer.is_trusted);
    immovable.add(holder, buffer.size);
  }
  return {.kind = immovable.get_total() >= residency_.get_capacity() / 2
                      ? SpillDenial::Kind::kImmovable
                      : SpillDenial::Kind::kTooSlow,
          .reason = std::format(
              "paging has made the job take {} times as long for {:.0f} s, and max_slowdown is "
              "{:g}. {}SPILLWAY_CONF=spill:all, or a higher max_slowdown, would continue",
              format_slowdown(slowdown), SlowdownMonitor::kMinDuration.count(),
              config_.max_slowdown, immovable.describe())};
}

// ---- Allocations ----

std::expected<void, SpillDenial> Pager::prepare_allocation(Bytes size,
                                                           const Stream& stream) noexcept {
  const ScopedLock lock(mutex_);
  if (!is_active_ || size > heaps_.device.get_total_memory() * 1024) return {};
  std::expected<void, SpillDenial> result;
  try_transfers([&] {
    assume_held(mutex_);
    if (stream.handle != nullptr && mover_.is_capturing(stream.handle)) return;
    // cuDNN's plan search would catch the error, and only choose another plan.
    if (const auto slowdown = slowdown_.get_excessive_slowdown();
        slowdown && config_.spill == SpillMode::kAuto && !controller_.does_caller_handle_oom()) {
      slowdown_.reset();
      result = std::unexpected(describe_slowdown(*slowdown));
      return;
    }
    const Bytes demand = residency_.get_demand() + size;
    // The block overflows otherwise, so the rest of the operator runs over PCIe.
    if (!residency_.make_room(size, stream) && stream.is_lasting()) {
      mover_.get_stall_meter().begin_stall(stream.handle);
    }
    record_demand(demand);
  });
  return result;
}

/// Frees the host copies of buffers that are on the device and staying there.
void Pager::reclaim_host_memory() {
  if (history_.get_end() < next_reclaim_) return;
  next_reclaim_ = history_.get_end() + (buffers_.size() / kBuffersPerOperator) + 1;
  for (Buffer& buffer : buffers_ | std::views::values) {
    if (buffer.is_removed || buffer.is_on_host || buffer.queue == Buffer::Queue::kOutgoing)
      continue;
    mover_.discard_host_block(buffer);
    residency_.requeue(buffer);
  }
  residency_.is_host_full = false;
}

// ---- Buffers ----

std::size_t Pager::get_min_buffer_size() noexcept {
  constexpr Bytes kSmallest{16 << 10};
  return std::clamp(heaps_.device.get_limits().hard / 16384, kSmallest, 1_MiB).count;
}

Buffer* Pager::add_buffer(void* owner, void* block, BufferCategory category,
                          bool is_cleared) noexcept {
  const ScopedLock lock(mutex_);
  const Address address{reinterpret_cast<std::uintptr_t>(block)};
  if (!heaps_.has_block(address)) return nullptr;
  Buffer& buffer = buffers_[++buffer_count_];
  buffer.id = buffer_count_;
  buffer.birth = history_.get_end();
  buffer.owner = owner;
  buffer.category = category;
  mover_.attach(buffer, address);
  buffer.is_cleared = is_cleared && is_active_ && !buffer.is_pinned;
  buffer.needs_retirement = !is_cleared;
  return &buffer;
}

void* Pager::remove_buffer(Buffer* buffer) noexcept {
  const ScopedLock lock(mutex_);
  auto* const block = reinterpret_cast<void*>(buffer->get_address().value);
  residency_.dequeue(*buffer);
  if (is_active_) history_.record_free(*buffer);
  mover_.detach(*buffer);
  buffer->is_removed = true;
  buffer->is_cleared = false;
  if (buffer->hold_count == 0) buffers_.erase(buffer->id);
  return block;
}

bool Pager::clear_buffer(Buffer* buffer) noexcept {
  const ScopedLock lock(mutex_);
  if (!is_active_ || buffer->queue) return false;
  const bool was_cleared = buffer->is_cleared;
  mover_.clear(*buffer);
  residency_.requeue(*buffer);
  update_watch(*buffer);
  return buffer->is_cleared && !was_cleared;
}

void Pager::invalidate(Buffer& buffer) {
  if (buffer.is_removed) return;
  residency_.dequeue(buffer);
  buffer.is_cleared = false;
  update_watch(buffer);
  mover_.prepare_access(buffer, std::nullopt, /*is_write=*/true);
}

void Pager::invalidate_buffers() noexcept {
  const ScopedLock lock(mutex_);
  for (Buffer& buffer : buffers_ | std::views::values) invalidate(buffer);
}

void Pager::invalidate_buffer(Buffer* buffer, bool is_permanent) noexcept {
  const ScopedLock lock(mutex_);
  invalidate(*buffer);
  buffer->is_pinned |= is_permanent;
}

void Pager::trust_buffer(Buffer* buffer, bool is_last_resort) noexcept {
  const ScopedLock lock(mutex_);
  buffer->is_trusted = true;
  if (std::exchange(buffer->is_last_resort, is_last_resort) != is_last_resort) {
    residency_.requeue(*buffer);
  }
}

bool Pager::is_trusted(const Buffer* buffer) noexcept {
  const ScopedLock lock(mutex_);
  return buffer->is_trusted;
}

void Pager::set_category(Buffer* buffer, BufferCategory category) noexcept {
  const ScopedLock lock(mutex_);
  mover_.set_category(*buffer, category);
}

// ---- Operators ----

void Pager::record_operator(const OperatorAccesses& accesses) {
  inputs_.clear();
  for (const auto& [buffer, argument, is_write] : accesses.accesses) {
    inputs_.emplace_back(buffer, argument, is_write || accesses.pattern == AccessPattern::kOutput,
                         buffer->is_cleared);
  }
  const Bytes demand = residency_.get_demand();
  needs_realignment_ |= history_.record_operator(accesses.signature, inputs_, demand);
  record_demand(demand);

  const Position now = history_.get_end();
  if (needs_realignment_ && now >= next_realignment_) {
    needs_realignment_ = false;
    next_realignment_ = now + (buffers_.size() / kBuffersPerOperator);
    for (Buffer& buffer : buffers_ | std::views::values) {
      const std::optional<Position> previous = buffer.next_use;
      history_.update_prediction(buffer);
      if (buffer.next_use != previous && buffer.queue != Buffer::Queue::kOutgoing) {
        residency_.requeue(buffer);
      }
    }
  }
  if (history_.needs_plan() && now >= next_plan_) {
    next_plan_ = now + (std::max(buffers_.size(), history_.get_period()) / kBuffersPerOperator);
    plan_period();
  }
  history_.predict_inputs(inputs_);
  // For a job with no optimizer.
  if (now - last_measurement_ > 2 * estimate_iteration_length()) measure_iteration();
}

void Pager::plan_period() {
  residency_.decay_margin();
  residency_.update_budget();
  std::vector<BufferHistory*> idle_buffers;
  for (Buffer& buffer : buffers_ | std::views::values) {
    if (buffer.is_cleared && buffer.hold_count == 0) idle_buffers.push_back(&buffer);
  }
  history_.plan(idle_buffers, residency_.get_budget() - residency_.get_window());
  // The queue of outgoing buffers is in the order of their last uses.
  std::ranges::stable_sort(idle_buffers, {}, &BufferHistory::last_use);
  for (BufferHistory* const buffer : idle_buffers) {
    auto& idle = static_cast<Buffer&>(*buffer);  // NOLINT(*-static-cast-downcast)
    if (idle.is_eviction_planned && idle.queue != Buffer::Queue::kOutgoing)
      residency_.enqueue(idle);
  }
}

bool Pager::should_fetch(const OperatorAccesses& accesses) const {
  if (accesses.pattern != AccessPattern::kSinglePass) {
    return accesses.pattern == AccessPattern::kRepeated;
  }
  Bytes total;
  for (const BufferAccess& access : accesses.accesses) total += access.buffer->size;
  return total <= residency_.get_budget() / 3;
}

void Pager::hold(Buffer& buffer) {
  residency_.dequeue(buffer);
  ++buffer.hold_count;
  update_watch(buffer);
}

void Pager::hold_buffers(const OperatorAccesses& accesses) noexcept {
  const ScopedLock lock(mutex_);
  const Stream stream{.handle = static_cast<CUstream>(accesses.stream),
                      .device = heaps_.device.get_ordinal(),
                      .lasting = accesses.is_stream_lasting};
  const auto buffers = accesses.accesses | std::views::transform(&BufferAccess::buffer);
  // Before the holds, since a held buffer could not return to the device.
  if (is_active_ && accesses.pattern != AccessPattern::kOutput) {
    try_transfers([this] {
      assume_held(mutex_);
      stop_if_fitting();
    });
  }
  for (Buffer* const buffer : buffers) hold(*buffer);
  if (!is_active_) return;

  bool is_ordered = false;
  const bool is_fetching = should_fetch(accesses);
  try_transfers([&] {
    assume_held(mutex_);
    if (stream.handle != nullptr && mover_.is_capturing(stream.handle)) {
      // A graph that another library captures has no epoch, and its end is not reported.
      for (Buffer* const buffer : buffers) buffer->is_pinned |= !registry_.has_graphs();
      return;
    }
    if (!stream.lasting) return;
    if (is_fetching || accesses.pattern == AccessPattern::kOutput) record_operator(accesses);
    is_ordered = !accesses.is_foreign;
    for (Buffer* const buffer : buffers) {
      if (buffer->hold_count == 1 && (is_fetching || buffer->is_prefetched())) {
        residency_.fetch(*buffer, stream);
      }
    }
  });
  for (const auto& [buffer, argument, is_write] : accesses.accesses) {
    if (!is_ordered) {
      invalidate(*buffer);
      continue;
    }
    mover_.prepare_access(*buffer, stream.handle, is_write);
    if (buffer->is_on_host) mover_.get_stall_meter().begin_stall(stream.handle);
  }
  if (!is_fetching || !stream.lasting) return;
  try_transfers([&] {
    assume_held(mutex_);
    if (!is_ordered && stream.handle != nullptr && mover_.is_capturing(stream.handle)) return;
    // An extension's allocations cannot evict, so their room is made beforehand.
    residency_.release_outgoing(history_.predict_growth(history_.get_cursor().value_or(0) + 1));
    residency_.prefetch(stream);
  });
}

void Pager::hold_address(Buffer* buffer) noexcept {
  const ScopedLock lock(mutex_);
  hold(*buffer);
}

void Pager::release_buffers(std::span<Buffer* const> buffers) noexcept {
  const ScopedLock lock(mutex_);
  mover_.get_stall_meter().end_stall();
  for (Buffer* const buffer : buffers) release(*buffer);
}

void Pager::keep_address(Buffer* buffer, bool is_kept) noexcept {
  const ScopedLock lock(mutex_);
  buffer->is_address_kept = is_kept;
  is_kept ? hold(*buffer) : release(*buffer);
}

void Pager::release(Buffer& buffer) {
  --buffer.hold_count;
  update_watch(buffer);
  if (buffer.hold_count > 0) return;
  if (buffer.is_removed) {
    buffers_.erase(buffer.id);
    return;
  }
  try_transfers([&] {
    assume_held(mutex_);
    residency_.enqueue(buffer);
  });
}

void Pager::update_watch(Buffer& buffer) {
  if (buffer.is_removed) return;
  const bool is_in_use = buffer.hold_count > (buffer.is_address_kept ? 1U : 0U);
  client_->set_watched(buffer.owner, is_active_ && buffer.is_cleared && !is_in_use);
}

}  // namespace spillway
