#include "offload/controller.h"

#include <memory>

namespace spillway {

SpillController::SpillController(HeapPair& heaps, OffloadRegistry& registry, const Config& config,
                                 LogCallback log)
    : heaps_(heaps),
      registry_(registry),
      config_(config),
      log_(heaps.device.get_ordinal(), std::move(log)) {}

SpillState SpillController::get_state() {
  const ScopedLock lock(mutex_);
  return state_;
}

void SpillController::begin_training() {
  const ScopedLock lock(mutex_);
  if (state_.begin_training()) heaps_.device.reset_demand();
}

void SpillController::record_oom_error() {
  const ScopedLock lock(mutex_);
  state_.record_oom_error();
}

void SpillController::record_recovery() {
  if (!registry_.get_movable_blocks().empty()) return;  // `rebalance` decides
  const ScopedLock lock(mutex_);
  state_.end_iteration(0_B, /*fits=*/true);
  heaps_.device.set_reserve(0_B);
  heaps_.device.set_soft_limit(std::nullopt);
}

bool SpillController::does_caller_handle_oom() const {
  OomHandlerProbe* const probe = oom_handler_probe_;
  return probe != nullptr && probe();
}

std::optional<SpillDenial> SpillController::check_overflow_allowed(const Stream& stream) {
  using enum SpillDenial::Kind;
  const SpillState state = get_state();
  if (config_.spill == SpillMode::kOff) {
    return SpillDenial{kSpillIsOff, "SPILLWAY_CONF says spill:off"};
  }
  if (heaps_.device.is_integrated()) {
    return SpillDenial{kOther, "this GPU's memory is the host's already"};
  }
  if (is_overflow_held_) {
    return SpillDenial{kOther, "it is held back, as during a search for a batch size"};
  }
  if (heaps_.device.is_capturing(stream)) return SpillDenial{kOther, "a graph is being captured"};
  // cuDNN's plan search then takes the plan that it would under PyTorch's allocator. A job that has
  // overflowed would have failed there, and gets the plan, and so the bits, of a larger GPU.
  if (state.get_phase() == SpillState::Phase::kFitting && does_caller_handle_oom()) {
    return SpillDenial{kOther, "the caller handles this error, as cuDNN's plan search does"};
  }
  if (config_.spill == SpillMode::kAll) return std::nullopt;
  if (!state.is_training()) {
    return SpillDenial{kNoModel, "this process has no model on the GPU, and no optimizer"};
  }
  if (!state.has_given_up()) return std::nullopt;
  return describe_incurable_shortfall(state.get_incurable_bytes());
}

SpillDenial SpillController::describe_incurable_shortfall(Bytes shortfall) {
  const ImmovableBytes immovable = registry_.count_immovable_bytes();
  return {.kind = immovable.get_total() >= shortfall ? SpillDenial::Kind::kImmovable
                                                     : SpillDenial::Kind::kIncurable,
          .reason = std::format(
              "{} iterations in a row did not fit even with all movable state on the host: the "
              "shortfall is {}. {}SPILLWAY_CONF=spill:all would continue, slowly",
              SpillState::kMaxIncurableIterations, shortfall, immovable.describe())};
}

std::expected<Address, SpillDenial> SpillController::try_overflow(Bytes requested,
                                                                  const Stream& stream) {
  if (auto denial = check_overflow_allowed(stream)) return std::unexpected(std::move(*denial));
  Address block;
  try {
    block = heaps_.host.allocate(requested, stream, HostAllocReason::kOverflow);
  } catch (const HostAllocError& error) {
    return std::unexpected(SpillDenial{.kind = SpillDenial::Kind::kHost, .reason = error.what()});
  }

  const ScopedLock lock(mutex_);
  const SpillState::Phase previous = state_.record_overflow();
  if (previous == SpillState::Phase::kFitting) log_.log_first_overflow(requested);
  if (previous == SpillState::Phase::kSpilling) return block;
  // The reserve applies only from now, so that a job that fits may use the whole GPU.
  DeviceHeap& device = heaps_.device;
  const Bytes reserve = compute_reserve(device.get_limits().hard);
  device.set_reserve(reserve);
  try {
    device.set_soft_limit(device.get_demand().capacity.saturating_sub(reserve));
  } catch (const driver::Error&) {  // NOLINT(bugprone-empty-catch): the next rebalance releases it
  }
  return block;
}

Balance SpillController::rebalance(bool iteration_ended) {
  if (!is_spilling() || heaps_.device.is_capturing({}) || is_rebalancing_.test_and_set()) {
    return {.spilling = is_spilling()};
  }
  const std::unique_ptr<std::atomic_flag, decltype([](auto* flag) { flag->clear(); })> ownership(
      &is_rebalancing_);
  return run_rebalance(iteration_ended);
}

Balance SpillController::run_rebalance(bool iteration_ended) {
  DeviceHeap& device = heaps_.device;
  {
    const ScopedLock lock(mutex_);
    if (state_.begin_rebalance()) history_ = {};
  }
  if (iteration_ended) registry_.end_iteration();
  const MemoryDemand demand = device.get_demand();
  if (iteration_ended) history_.add_peak(demand.peak);
  history_.max_stranded = std::max(history_.max_stranded, demand.stranded);
  const Bytes stuck_bytes = registry_.get_stuck_bytes();
  const RebalancePlan plan(demand, history_, stuck_bytes, compute_reserve(device.get_limits().hard),
                           config_);

  const Bytes host_bytes = move_blocks(plan.get_target_host_bytes(), iteration_ended);
  // Each moved block was briefly in both heaps, which is not the program's demand.
  device.reset_demand(iteration_ended ? MemoryDemand{} : demand);

  const ScopedLock lock(mutex_);
  if (iteration_ended) {
    const bool fits = plan.get_target_host_bytes() == 0_B && host_bytes == 0_B;
    state_.end_iteration(plan.get_shortfall(host_bytes), fits);
    log_.log_host_bytes(host_bytes + stuck_bytes);
    if (fits) {
      device.set_reserve(0_B);
      history_.max_stranded = {};
    }
  }
  const bool spilling = state_.get_phase() == SpillState::Phase::kSpilling;
  device.set_soft_limit(spilling ? std::optional(plan.get_soft_limit(host_bytes)) : std::nullopt);
  return {.spilling = spilling, .incurable = iteration_ended ? state_.get_incurable_bytes() : 0_B};
}

Bytes SpillController::move_blocks(Bytes target_host_bytes, bool may_restore) {
  std::vector<MovableBlock> blocks = registry_.get_movable_blocks();
  Bytes host_bytes;
  for (const MovableBlock& block : blocks) host_bytes += block.on_host ? block.size : 0_B;
  const bool is_evicting = host_bytes < target_host_bytes;
  if (!is_evicting && !may_restore) return host_bytes;

  EvictionSelector selector(std::move(blocks));
  while (!is_evicting || host_bytes < target_host_bytes) {
    auto block = is_evicting ? selector.select_eviction(target_host_bytes - host_bytes)
                             : selector.select_restore(host_bytes - target_host_bytes);
    if (!block) break;
    // An earlier mover, or another thread, may have freed it.
    block = registry_.find_movable_block(block->address);
    if (!block) continue;
    block->attributes.mover(reinterpret_cast<void*>(block->address.value), block->attributes.user);
    if (registry_.find_movable_block(block->address)) continue;
    host_bytes = is_evicting ? host_bytes + block->size : host_bytes.saturating_sub(block->size);
    history_.record_move(is_evicting);
    if (!is_evicting && host_bytes <= target_host_bytes) break;
  }
  return host_bytes;
}

}  // namespace spillway
