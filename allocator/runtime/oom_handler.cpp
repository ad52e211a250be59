#include "runtime/oom_handler.h"

#include <unistd.h>

#include <memory>

#include "offload/transfer_engine.h"

namespace spillway {

OomHandler::OomHandler(DeviceHeap& heap, SpillController& controller, Pager& pager,
                       const Config& config, PressureCallbacks& callbacks,
                       OomContextProvider context_provider)
    : heap_(heap),
      controller_(controller),
      pager_(pager),
      timeout_(config.timeout),
      callbacks_(callbacks),
      context_provider_(std::move(context_provider)) {}

Address OomHandler::handle_oom(Bytes requested, const Stream& stream, const DeviceOomError& error) {
  ++active_count_;
  const std::unique_ptr<std::atomic<int>, decltype([](auto* count) { --*count; })> decrement(
      &active_count_);
  callbacks_.call(stream.device, error.shortfall);
  if (heap_.get_used_bytes() < error.used_bytes) {
    if (const auto block = retry_on_device(requested, stream, ReservePolicy::kKeep)) return *block;
  }
  auto overflowed = controller_.try_overflow(requested, stream);
  if (overflowed) {
    pager_.record_overflow(requested);
    return *overflowed;
  }
  if (error.reserve_would_help) {
    if (const auto block = retry_on_device(requested, stream, ReservePolicy::kUse)) return *block;
  }
  throw_oom(requested, error, std::move(overflowed.error()));
}

void OomHandler::throw_oom(Bytes requested, const DeviceOomError& error, SpillDenial denial) {
  controller_.record_oom_error();
  OomReport report = build_oom_report(requested, error);
  report.denial = std::move(denial);
  if (context_provider_) report.context = context_provider_(report.device);
  throw OutOfMemory(format_oom_report(report));
}

std::optional<Address> OomHandler::retry_on_device(Bytes requested, const Stream& stream,
                                                   ReservePolicy policy) {
  try {
    return heap_.allocate(requested, stream, policy);
  } catch (const DeviceOomError&) {
    return std::nullopt;
  }
}

OomReport OomHandler::build_oom_report(Bytes requested, const DeviceOomError& error) {
  const auto [breakdown, stats] = heap_.take_snapshot();
  OomReport report{.device = heap_.get_ordinal(),
                   .requested = requested,
                   .shortfall = error.shortfall,
                   .capacity = heap_.get_total_memory(),
                   .free = heap_.with_device(std::mem_fn(&driver::Device::get_free_memory)),
                   .limit = heap_.get_limits().hard,
                   .breakdown = breakdown,
                   .in_private_pools = {stats.all.reserved_bytes.native},
                   .on_host = stats.host_bytes,
                   .own_pid = static_cast<unsigned>(getpid())};
  if (error.timed_out) report.timed_out = timeout_;
  report.processes = get_gpu_processes(report.get_external_bytes());
  return report;
}

/// NVML is slow, and a batch-size search fails repeatedly.
std::vector<driver::GpuProcess> OomHandler::get_gpu_processes(Bytes external_bytes) {
  const ScopedLock lock(mutex_);
  if (cached_external_bytes_ != external_bytes) {
    cached_processes_ =
        driver::get_gpu_processes(heap_.with_device(std::mem_fn(&driver::Device::get_pci_bus_id)));
    cached_external_bytes_ = external_bytes;
  }
  return cached_processes_;
}

}  // namespace spillway
