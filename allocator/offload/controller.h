// Controls one GPU's spilling. A block that does not fit overflows to the host. Rebalancing then
// moves just enough movable blocks there that nothing overflows again.
#pragma once

#include <atomic>
#include <expected>
#include <string>

#include "offload/planner.h"
#include "offload/registry.h"
#include "offload/spill_log.h"
#include "offload/spill_state.h"

namespace spillway {

/// Why a block could not overflow.
struct SpillDenial {
  enum class Kind : std::uint8_t {
    kSpillIsOff,
    kNoModel,
    kTooSlow,
    kIncurable,
    kImmovable,
    kHost,
    kOther
  };
  Kind kind = Kind::kOther;
  /// A clause that follows "because".
  std::string reason;
};

/// Whether the code that is allocating on this thread catches an out-of-memory error and continues.
using OomHandlerProbe = bool();

struct Balance {
  /// Whether the device still needs rebalancing at each safe point.
  bool spilling = false;
  /// By how much the last iteration overflowed beyond what moving blocks could resolve.
  Bytes incurable;
};

/// Any thread may call it. It holds no lock while it calls a mover. Its lock comes before a heap's.
class SpillController {
 public:
  SpillController(HeapPair& heaps, OffloadRegistry& registry, const Config& config,
                  LogCallback log);

  /// For a request that the device heap could not serve.
  std::expected<Address, SpillDenial> try_overflow(Bytes requested, const Stream& stream);
  void record_oom_error();
  /// The pager has found that the job fits again.
  void record_recovery();
  [[nodiscard]] bool does_caller_handle_oom() const;

  /// Under `spill:auto` this allows overflow, even if it had ended for the previous job.
  void begin_training();
  void hold_overflow(bool held) { is_overflow_held_ = held; }
  void set_oom_handler_probe(OomHandlerProbe* probe) { oom_handler_probe_ = probe; }

  /// Call only between operators.
  Balance rebalance(bool iteration_ended);

  SpillState get_state();
  bool is_spilling() { return get_state().get_phase() == SpillState::Phase::kSpilling; }

 private:
  std::optional<SpillDenial> check_overflow_allowed(const Stream& stream);
  SpillDenial describe_incurable_shortfall(Bytes shortfall);
  Balance run_rebalance(bool iteration_ended);
  /// Returns the movable bytes that are then on the host.
  Bytes move_blocks(Bytes target_host_bytes, bool may_restore);

  HeapPair& heaps_;
  OffloadRegistry& registry_;
  const Config config_;
  std::atomic<bool> is_overflow_held_ = false;
  std::atomic<OomHandlerProbe*> oom_handler_probe_ = nullptr;

  Mutex mutex_;
  SpillState state_ SPILLWAY_GUARDED_BY(mutex_);

  /// The thread that sets it owns the two below. A mover may call back, so this is no mutex.
  std::atomic_flag is_rebalancing_;
  PeakHistory history_;
  SpillLog log_;
};

}  // namespace spillway
