// Handles a request that the device heap could not serve: it calls the pressure callbacks, tries
// overflow and the reserve, and finally builds the out-of-memory error.
#pragma once

#include <atomic>
#include <functional>
#include <optional>

#include "paging/pager.h"
#include "runtime/oom_report.h"
#include "runtime/pressure_callbacks.h"

namespace spillway {

/// Called with no lock held, while an out-of-memory error is being built. It may be empty.
using OomContextProvider = std::function<OomContext(int device)>;

/// Any thread may call it. It holds no lock while it calls a callback.
class OomHandler {
 public:
  OomHandler(DeviceHeap& heap, SpillController& controller, Pager& pager, const Config& config,
             PressureCallbacks& callbacks, OomContextProvider context_provider);

  /// Throws OutOfMemory if nothing helps.
  Address handle_oom(Bytes requested, const Stream& stream, const DeviceOomError& error);
  [[noreturn]] void throw_oom(Bytes requested, const DeviceOomError& error, SpillDenial denial);
  /// Whether any thread is in `handle_oom`.
  [[nodiscard]] bool is_active() const { return active_count_ > 0; }

 private:
  std::optional<Address> retry_on_device(Bytes requested, const Stream& stream,
                                         ReservePolicy policy);
  /// Sets all but `context` and `denial`.
  OomReport build_oom_report(Bytes requested, const DeviceOomError& error);
  std::vector<driver::GpuProcess> get_gpu_processes(Bytes external_bytes);

  DeviceHeap& heap_;
  SpillController& controller_;
  Pager& pager_;
  const std::chrono::milliseconds timeout_;
  PressureCallbacks& callbacks_;
  const OomContextProvider context_provider_;
  std::atomic<int> active_count_ = 0;

  Mutex mutex_;
  /// The memory outside PyTorch when NVML was last queried, and its answer.
  std::optional<Bytes> cached_external_bytes_ SPILLWAY_GUARDED_BY(mutex_);
  std::vector<driver::GpuProcess> cached_processes_ SPILLWAY_GUARDED_BY(mutex_);
};

}  // namespace spillway
