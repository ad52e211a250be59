// One GPU: the typed interface through which the allocator calls the driver.
#pragma once

#include <cuda.h>

#include <chrono>
#include <optional>
#include <span>
#include <vector>

#include "base/units.h"
#include "driver/functions.h"
#include "os/file_descriptor.h"

namespace spillway::driver {

/// A piece of physical device memory.
enum class PhysicalHandle : CUmemGenericAllocationHandle {};

/// Starts the driver if necessary.
int get_device_count();

/// A device as one heap sees it, and under that heap's lock. Every call that fails throws `Error`
/// and has changed nothing. No context is made until a call needs one.
class Device {
 public:
  /// Throws if the device has no virtual memory. Counts later calls in `calls`.
  Device(int ordinal, std::uint64_t& calls);

  [[nodiscard]] int get_ordinal() const { return ordinal_; }
  [[nodiscard]] Bytes get_total_memory() const { return total_memory_; }
  /// Whether its memory is the host's.
  [[nodiscard]] bool is_integrated() const { return is_integrated_; }
  Bytes get_free_memory();
  [[nodiscard]] std::string get_pci_bus_id() const;

  /// Gives a thread that has no context this device's, as the first cudaMalloc would.
  void ensure_context();

  Address reserve(Bytes size);
  void unreserve(Range range);
  PhysicalHandle create(Bytes size);
  void release(PhysicalHandle memory);
  /// `range` is reserved, unmapped, and of the memory's size.
  void map(Range range, PhysicalHandle memory);
  /// `range` is a run of whole mappings.
  void grant_access(Range range, std::span<const int> ordinals);
  /// `range` is a whole mapping. The driver does not wait for kernels that use it.
  void unmap(Range range);
  /// Stops requesting memory that RDMA can use, or else for memory that can be exported. Returns
  /// false if neither was being requested.
  bool drop_optional_flag();

  [[nodiscard]] bool can_export() const { return properties_.requestedHandleTypes != 0; }
  os::FileDescriptor export_memory(PhysicalHandle memory);
  PhysicalHandle import_memory(const os::FileDescriptor& descriptor);

  /// Lets every device use this host memory.
  void pin(Range range);
  void unpin(Range range);
  /// Throws unless pinned memory can substitute for the device's. Overwrites its first pages.
  void test_as_device_memory(Range pinned);
  /// Queues a copy between any two kinds of memory.
  void copy(Address to, Address from, Bytes size, CUstream stream);

  /// The caller owns the stream. It does not synchronize with the default stream.
  CUstream create_stream();
  /// An event that finishes after the work now queued on `stream`.
  CUevent record(CUstream stream);
  /// An event that finishes after the work now queued on every stream of this device.
  CUevent record_all_streams();
  /// Recycles the event if it returns true.
  bool retire_if_finished(CUevent event);
  bool is_capturing(CUstream stream);
  /// Makes the work that is queued on `stream` from now on wait for `event`.
  void wait_for_event(CUstream stream, CUevent event);
  /// Makes the work that is queued on `successor` from now on wait for that now on `predecessor`.
  void order_streams(CUstream predecessor, CUstream successor);
  /// Blocks until `event` has finished.
  void synchronize_event(CUevent event);

  /// The caller owns the event.
  CUevent create_timed_event();
  void record(CUevent event, CUstream stream);
  /// For timed events. Returns nothing until both have finished.
  std::optional<std::chrono::duration<double>> measure_time(CUevent begin, CUevent end);

 private:
  /// Counts one call, and for its duration makes the device's context current and the thread's
  /// capture mode relaxed, so that a query does not invalidate a capture on another stream.
  class ContextGuard {
   public:
    explicit ContextGuard(Device& device);
    ContextGuard(const ContextGuard&) = delete;
    ContextGuard& operator=(const ContextGuard&) = delete;
    ~ContextGuard();

   private:
    bool pushed_ = false;
    CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  };

  CUcontext get_context();
  CUevent get_spare_event();

  int ordinal_;
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  Bytes total_memory_;
  bool is_integrated_ = false;
  CUmemAllocationProp properties_{};
  std::vector<CUevent> spare_events_;
  std::uint64_t& calls_;
};

}  // namespace spillway::driver
