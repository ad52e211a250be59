// The CUDA driver's entry points, found at run time so that nothing links to CUDA.
#pragma once

#include <cuda.h>

#include <stdexcept>
#include <string>

namespace spillway::driver {

/// A driver call failed, or the driver cannot do what Spillway needs.
class Error : public std::runtime_error {
 public:
  Error(CUresult code, const std::string& message) : runtime_error(message), code_(code) {}
  [[nodiscard]] bool is_out_of_memory() const { return code_ == CUDA_ERROR_OUT_OF_MEMORY; }

 private:
  CUresult code_;
};

/// The address of a driver function. Throws if the driver is missing or too old to have it.
void* find_symbol(const char* symbol);
/// Throws the `Error` for a call that returned `result`.
[[noreturn]] void throw_error(CUresult result, const char* call);

template <typename Signature>
class Function {
 public:
  explicit Function(const char* symbol)
      : symbol_(symbol), pointer_(reinterpret_cast<Signature*>(find_symbol(symbol))) {}

  CUresult unchecked(auto... arguments) const { return pointer_(arguments...); }

  void operator()(auto... arguments) const { check_invariant(unchecked(arguments...)); }

  /// For the calls that ask whether work has finished.
  [[nodiscard]] bool is_ready(auto... arguments) const {
    const CUresult result = unchecked(arguments...);
    if (result != CUDA_ERROR_NOT_READY) check_invariant(result);
    return result == CUDA_SUCCESS;
  }

 private:
  void check_invariant(CUresult result) const {
    if (result != CUDA_SUCCESS) throw_error(result, symbol_);
  }

  const char* symbol_;
  Signature* pointer_;
};

// In two steps, so that cuda.h first turns a name into that of its current version.
#define SPILLWAY_QUOTE(symbol) #symbol
// NOLINTBEGIN(bugprone-macro-parentheses)
#define SPILLWAY_FUNCTION(member, name) \
  Function<decltype(name)> member { SPILLWAY_QUOTE(name) }
// NOLINTEND(bugprone-macro-parentheses)

struct Functions {
  SPILLWAY_FUNCTION(init, cuInit);
  SPILLWAY_FUNCTION(device_count, cuDeviceGetCount);
  SPILLWAY_FUNCTION(device, cuDeviceGet);
  SPILLWAY_FUNCTION(attribute, cuDeviceGetAttribute);
  SPILLWAY_FUNCTION(total_memory, cuDeviceTotalMem);
  SPILLWAY_FUNCTION(retain_context, cuDevicePrimaryCtxRetain);
  SPILLWAY_FUNCTION(current_context, cuCtxGetCurrent);
  SPILLWAY_FUNCTION(set_context, cuCtxSetCurrent);
  SPILLWAY_FUNCTION(push_context, cuCtxPushCurrent);
  SPILLWAY_FUNCTION(pop_context, cuCtxPopCurrent);
  SPILLWAY_FUNCTION(swap_capture_mode, cuThreadExchangeStreamCaptureMode);
  SPILLWAY_FUNCTION(memory_info, cuMemGetInfo);
  SPILLWAY_FUNCTION(granularity, cuMemGetAllocationGranularity);
  SPILLWAY_FUNCTION(reserve, cuMemAddressReserve);
  SPILLWAY_FUNCTION(unreserve, cuMemAddressFree);
  SPILLWAY_FUNCTION(create, cuMemCreate);
  SPILLWAY_FUNCTION(release, cuMemRelease);
  SPILLWAY_FUNCTION(map, cuMemMap);
  SPILLWAY_FUNCTION(set_access, cuMemSetAccess);
  SPILLWAY_FUNCTION(unmap, cuMemUnmap);
  SPILLWAY_FUNCTION(export_memory, cuMemExportToShareableHandle);
  SPILLWAY_FUNCTION(import_memory, cuMemImportFromShareableHandle);
  SPILLWAY_FUNCTION(capture_status, cuStreamIsCapturing);
  SPILLWAY_FUNCTION(create_event, cuEventCreate);
  SPILLWAY_FUNCTION(record_stream, cuEventRecord);
  SPILLWAY_FUNCTION(record_context, cuCtxRecordEvent);
  SPILLWAY_FUNCTION(query_event, cuEventQuery);
  SPILLWAY_FUNCTION(wait_for_event, cuStreamWaitEvent);
  SPILLWAY_FUNCTION(synchronize_event, cuEventSynchronize);
  // Drivers before CUDA 12.8 lack the second version, which differs only in reporting other errors.
  Function<decltype(cuEventElapsedTime)> elapsed_time{"cuEventElapsedTime"};
  SPILLWAY_FUNCTION(pci_bus_id, cuDeviceGetPCIBusId);
  SPILLWAY_FUNCTION(pin, cuMemHostRegister);
  SPILLWAY_FUNCTION(unpin, cuMemHostUnregister);
  SPILLWAY_FUNCTION(copy, cuMemcpyAsync);
  SPILLWAY_FUNCTION(create_stream, cuStreamCreate);
  // For the self-test.
  SPILLWAY_FUNCTION(pointer_attribute, cuPointerGetAttribute);
  SPILLWAY_FUNCTION(destroy_stream, cuStreamDestroy);
  SPILLWAY_FUNCTION(wait_for_stream, cuStreamSynchronize);
  SPILLWAY_FUNCTION(copy_to_device, cuMemcpyHtoDAsync);
  SPILLWAY_FUNCTION(copy_on_device, cuMemcpyDtoDAsync);
  SPILLWAY_FUNCTION(copy_from_device, cuMemcpyDtoHAsync);
  SPILLWAY_FUNCTION(fill, cuMemsetD8Async);
};

#undef SPILLWAY_FUNCTION
#undef SPILLWAY_QUOTE

/// Loads the driver on first use.
const Functions& get_cuda();

}  // namespace spillway::driver
