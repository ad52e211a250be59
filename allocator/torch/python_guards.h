// The guards that need the interpreter: it handles Python's address reads, and schedules the scans
// of Python's tensors.
#pragma once

#include <c10/cuda/CUDAGraphsC10Utils.h>

#include "torch/address_readers.h"
#include "torch/tensor_tracker.h"

namespace spillway::adapter {

/// Every public method requires the GIL.
class PythonGuards {
 public:
  using Object = python::Object;
  using Reader = AddressReaders::Reader;

  static PythonGuards& get_instance() {
    static auto* const instance = new PythonGuards;
    return *instance;
  }

  /// `prepare` is that of spillway_adapter_enable_paging.
  void enable_paging(Object* parameter_type, Object* prepare) {
    tensors.set_parameter_type(parameter_type);
    prepare_ = prepare;
    monitor_.attach_pagers([] { get_instance().reach_safe_point(); });
  }

  /// Returns the result of `read`, which gives Python the address of `storage`. An export's
  /// consumer is unknown. `storage` may be null.
  auto read_address(c10::StorageImpl* storage, bool is_export, const auto& read) {
    if (storage == nullptr || storage->device_type() != c10::kCUDA) return read();
    const Reader reader = is_export ? Reader::kUnknown : readers_.classify_caller();
    const auto handle = spillway_is_active() ? monitor_.find_buffer(storage) : std::nullopt;
    if (handle) begin_paged_read(*handle, storage->device(), reader);
    // It may give a copy-on-write storage a new block.
    const auto result = read();
    if (reader == Reader::kUnknown) {
      spillway_internal_expose_address(StorageBuffers::get_pointer(*storage).get());
    }
    if (handle) handle->pager->release_buffers({&handle->buffer, 1});
    return result;
  }

  /// Call between operators.
  void scan_tensors() {
    AccessMonitor::record_outside_kernel();
    if (!AccessMonitor::is_enabled()) return;
    if (!AccessMonitor::is_in_operator()) monitor_.reach_safe_point();
    release_address_holds();
    if (monitor_.is_confirmed()) tensors.clear_buffers(monitor_);
  }

  TensorTracker tensors;

 private:
  /// A reader may return the address to its caller, so its hold lasts at least this long.
  static constexpr std::uint64_t kMinHoldOperatorCount = 64;
  /// A scan runs at most once for this many tensors per operator, and less often while it clears
  /// nothing.
  static constexpr std::uint64_t kTensorsPerOperator = 16;
  static constexpr std::uint64_t kMaxScanBackoff = 256;

  /// Holds the buffer for the read, and for as long after it as the reader needs.
  void begin_paged_read(BufferHandle handle, c10::Device device, Reader reader) {
    const bool is_launch = reader == Reader::kLauncher ||
                           (reader == Reader::kKernelLibrary && AccessMonitor::is_in_operator());
    const bool is_temporary_user =
        !is_launch && (reader == Reader::kKernelLibrary ||
                       (reader == Reader::kUnknown && handle.pager->is_trusted(handle.buffer)));
    if (is_launch) {
      AccessMonitor::record_launch(handle, device);
    } else if (is_temporary_user || reader == Reader::kUnknown) {
      // Fetching every tensor whose address is cached would fill the device permanently.
      monitor_.record_foreign_access(
          handle, device, is_temporary_user ? AccessPattern::kRepeated : AccessPattern::kInPlace);
    }
    handle.pager->hold_address(handle.buffer);
    if (is_temporary_user || reader == Reader::kComparer) {
      if (address_holds_.emplace(handle.buffer, handle.pager).second) {
        handle.pager->keep_address(handle.buffer, true);
      }
      next_hold_check_ = operator_count_ + kMinHoldOperatorCount;
    }
  }

  void release_address_holds() {
    if (address_holds_.empty()) return;
    next_hold_check_ = operator_count_ + kMinHoldOperatorCount;
    if (readers_.is_any_reader_running()) return;
    for (const auto& [buffer, pager] : std::exchange(address_holds_, {})) {
      pager->keep_address(buffer, false);
    }
    next_hold_check_ = kNever;
  }

  /// It takes the GIL only when there is work.
  void reach_safe_point() {
    const std::uint64_t now = operator_count_.fetch_add(1, std::memory_order_relaxed);
    if (!monitor_.is_confirmed()) {
      if (!AccessMonitor::is_outside_unreported_kernel() ||
          c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None) {
        return;
      }
      spillway_internal_call_python(prepare_);
      if (!monitor_.is_confirmed()) return;
    }
    const bool has_overflowed = monitor_.take_overflow();
    if (monitor_.take_scan_request() || has_overflowed) scan_backoff_ = 1;
    const std::uint64_t interval =
        scan_backoff_ * (1 + (tensors.get_count() / kTensorsPerOperator));
    const bool is_scan_due = now - last_scan_ >= (has_overflowed ? interval / 16 : interval) ||
                             scanned_generation_ != AccessMonitor::get_generation();
    if (!is_scan_due && now < next_hold_check_) return;
    python::call_with_gil([&] {
      if (now >= next_hold_check_) release_address_holds();
      if (!is_scan_due) return;
      last_scan_ = now;
      scanned_generation_ = AccessMonitor::get_generation();
      const bool is_useful = tensors.clear_buffers(monitor_);
      scan_backoff_ = is_useful ? 1 : std::min(2 * scan_backoff_, kMaxScanBackoff);
    });
  }

  static constexpr std::uint64_t kNever = UINT64_MAX;

  AccessMonitor& monitor_ = AccessMonitor::get_instance();
  AddressReaders readers_;
  Object* prepare_ = nullptr;
  /// The buffers whose addresses a running function may be comparing, or about to use.
  ska::flat_hash_map<Buffer*, PagerInterface*> address_holds_;

  // In outermost operators.
  std::atomic<std::uint64_t> operator_count_ = 0;
  std::atomic<std::uint64_t> next_hold_check_ = kNever;
  std::atomic<std::uint64_t> last_scan_ = 0;
  std::atomic<std::uint64_t> scan_backoff_ = 1;
  std::atomic<std::uint64_t> scanned_generation_ = 0;
};

}  // namespace spillway::adapter
