// Everything that Spillway keeps for one GPU.
#pragma once

#include "heap/heap_pair.h"
#include "ipc/importer.h"
#include "offload/controller.h"
#include "offload/transfer_engine.h"
#include "runtime/oom_handler.h"

namespace spillway {

struct DeviceStatistics {
  MemoryBreakdown breakdown;
  /// Its counters cover both heaps.
  HeapStats device;
  Stats host;
  Bytes stuck_on_host;
  Seconds stall_time;
};

/// Any thread may call it, and its members.
struct DeviceState {
  DeviceState(int ordinal, RegionDirectory& directory, PinnedMemory& pinned, const Config& config,
              PressureCallbacks& callbacks, const LogCallback& log,
              const OomContextProvider& context_provider)
      : heaps(ordinal, directory, pinned, config),
        importer(heaps.device, config),
        registry(heaps),
        transfers(heaps, registry),
        controller(heaps, registry, config, log),
        pager(heaps, registry, controller, config, log),
        oom_handler(heaps.device, controller, pager, config, callbacks, context_provider) {}

  /// Returns false if the device stayed busy for so long that some memory is still held.
  bool empty_cache() {
    importer.process_releases();
    return heaps.empty_cache(pager.may_unpin());
  }

  void enable_peer_access(int peer) {
    heaps.enable_peer_access(peer);
    importer.enable_peer_access(peer);
  }

  /// The controller moves the blocks that the C interface has marked, and the pager moves tensors.
  Balance rebalance(bool iteration_ended) {
    if (!pager.is_active()) return controller.rebalance(iteration_ended);
    if (!registry.get_movable_blocks().empty()) controller.rebalance(iteration_ended);
    return pager.rebalance(iteration_ended);
  }

  DeviceStatistics get_statistics() {
    auto [breakdown, stats] = heaps.device.take_snapshot();
    const HeapStats host = heaps.host.with_blocks(std::mem_fn(&BlockStore::stats));
    stats.counters.driver_calls += host.counters.driver_calls;
    stats.counters.overflowed = host.counters.overflowed;
    stats.counters.moved_to_host = host.counters.moved_to_host;
    stats.counters.moved_to_device = host.counters.moved_to_device;
    return {.breakdown = breakdown,
            .device = stats,
            .host = host.all,
            .stuck_on_host = registry.get_stuck_bytes(),
            .stall_time = pager.get_stall_time()};
  }
  void reset_peaks() {
    heaps.with_both([](BlockStore& blocks) { blocks.stats.reset_peaks(); });
  }
  void reset_totals() {
    heaps.with_both([](BlockStore& blocks) { blocks.stats.reset_totals(); });
  }

  /// Recomputes every total, and throws std::logic_error at the first broken invariant.
  void validate() {
    heaps.device.validate();
    heaps.host.validate();
    registry.validate();
  }

  HeapPair heaps;
  IpcImporter importer;
  OffloadRegistry registry;
  TransferEngine transfers;
  SpillController controller;
  Pager pager;
  OomHandler oom_handler;
};

}  // namespace spillway
