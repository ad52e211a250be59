// Defines the adapter's exported functions. Users' machines compile this file as the adapter's only
// translation unit, in C++20 as PyTorch's headers require.
#include <c10/core/StorageImpl.h>
#include <c10/util/env.h>
#include <cxxabi.h>

#include "api/internal_api.h"
#include "base/thread_annotations.h"
#include "torch/python_hooks.h"
#include "torch/replay.h"
#include "torch/versions.h"

namespace spillway::adapter {
namespace {

spillway_status attach_allocator(internal_api::ReplacePolicy policy,
                                 caching::CUDAAllocator* previous_allocator, const char*& reason) {
  static Mutex attach_mutex;
  const ScopedLock lock(attach_mutex);
  caching::CUDAAllocator& current = *caching::get();
  const bool is_spillway_pluggable = PluggableInspector::uses_spillway_malloc(current);
  if (&current == SpillwayAllocator::get_instance() ||
      (!is_spillway_pluggable && policy == internal_api::ReplacePolicy::kOurPluggable)) {
    return SPILLWAY_OK;
  }
  if (!is_spillway_pluggable && current.name() != "native") {
    reason = "the program chose another allocator (cudaMallocAsync or a CUDAPluggableAllocator)";
    return SPILLWAY_UNAVAILABLE;
  }
  if (!is_spillway_pluggable && c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") == true) {
    reason = "PYTORCH_NO_CUDA_MEMORY_CACHING is set";
    return SPILLWAY_UNAVAILABLE;
  }
  if (!is_spillway_pluggable && current.initialized()) {
    reason =
        "CUDA has already started with PyTorch's allocator. Load Spillway before the first CUDA "
        "call, or start the program with `spillway run`";
    return SPILLWAY_TOO_LATE;
  }

  SpillwayAllocator* allocator = SpillwayAllocator::get_instance();
  if (allocator == nullptr) {
    caching::CUDAAllocator* const native = is_spillway_pluggable ? previous_allocator : &current;
    if (native == nullptr || native->name() != "native") {
      reason = "the program chose another allocator before Spillway's";
      return SPILLWAY_UNAVAILABLE;
    }
    allocator = new VersionedAllocator(*native);
  }
  set_current_allocator(allocator);
  // With this policy the caller is spillway_malloc, so PyTorch will not call `init` again.
  if (policy == internal_api::ReplacePolicy::kOurPluggable) {
    allocator->init(c10::cuda::device_count());
  }
  return SPILLWAY_OK;
}

/// Returns the buffer of a Python tensor, whether or not its device is paging.
std::optional<BufferHandle> find_buffer(void* tensor) {
  auto* const object = static_cast<python::Object*>(tensor);
  PythonGuards::get_instance().tensors.add(object);
  c10::StorageImpl* const storage = get_storage(TensorTracker::get_tensor(object));
  if (storage == nullptr || storage->device_type() != c10::kCUDA) return std::nullopt;
  StorageBuffers& buffers = AccessMonitor::get_instance().get_buffers();
  buffers.update_min_size(storage->device().index());
  return buffers.find_buffer(*storage);
}

/// Logs the exception that is being handled, as a warning that starts with `summary`.
void log_current_exception(const char* summary) {
  try {
    throw;
  } catch (const std::exception& error) {
    spillway_internal_log_warning(summary, error.what());
  } catch (const abi::__forced_unwind&) {
    throw;  // from pthread_exit: glibc aborts unless it is rethrown
  } catch (...) {
    spillway_internal_log_warning(summary, "the exception is not a std::exception");
  }
}

}  // namespace
}  // namespace spillway::adapter

// No exception may leave the functions below. Their callers are Python, and libspillway.so, which
// has its own C++ runtime.

extern "C" C10_EXPORT spillway_status
spillway_adapter_attach(spillway::internal_api::ReplacePolicy policy, void* previous_allocator,
                        const char** reason) noexcept {
  try {
    return spillway::adapter::attach_allocator(
        policy, static_cast<spillway::adapter::caching::CUDAAllocator*>(previous_allocator),
        *reason);
  } catch (const std::exception& error) {
    thread_local std::string message;
    message = error.what();
    *reason = message.c_str();
    return SPILLWAY_FAILED;
  } catch (...) {
    *reason = "the adapter caught an exception that is not a std::exception";
    return SPILLWAY_FAILED;
  }
}

// api/python_bindings.h declares the rest.

using namespace spillway::adapter;

bool spillway_adapter_install_hook(const char* name, void** slot, void* tensor_type) try {
  PythonHooks::tensor_type = static_cast<python::Object*>(tensor_type);
  return PythonHooks::install_hook(name, slot);
} catch (...) {
  log_current_exception("installing a Python hook failed");
  return false;
}

// If one of the next six fails, fewer tensors move.

void spillway_adapter_enable_paging(void* parameter_type, void* prepare) try {
  PythonGuards::get_instance().enable_paging(static_cast<python::Object*>(parameter_type),
                                             static_cast<python::Object*>(prepare));
} catch (...) {
  log_current_exception("enabling paging failed");
}

void spillway_adapter_track_tensor(void* tensor) try {
  PythonGuards::get_instance().tensors.add(static_cast<python::Object*>(tensor));
} catch (...) {
  log_current_exception("tracking a tensor failed");
}

void spillway_adapter_trust_tensor(void* tensor, bool is_last_resort) try {
  if (const auto handle = find_buffer(tensor))
    handle->pager->trust_buffer(handle->buffer, is_last_resort);
} catch (...) {
  log_current_exception("marking a tensor failed");
}

void spillway_adapter_mark_optimizer_state(void* tensor) try {
  if (const auto handle = find_buffer(tensor)) {
    handle->pager->set_category(handle->buffer, spillway::BufferCategory::kOptimizerState);
  }
} catch (...) {
  log_current_exception("marking a tensor failed");
}

void spillway_adapter_scan_tensors() try {
  PythonGuards::get_instance().scan_tensors();
} catch (...) {
  log_current_exception("scanning the tensors failed");
}

bool spillway_adapter_call_between_operators(void (*function)(void*)) try {
  return AccessMonitor::get_instance().run_if_idle([function] { function(nullptr); });
} catch (...) {
  log_current_exception("a call between operators failed");
  return false;
}

// These two cannot throw.

void spillway_adapter_confirm_monitoring() { AccessMonitor::get_instance().confirm(); }

bool spillway_adapter_has_parameter(int device) {
  return PythonGuards::get_instance().tensors.has_parameter(to_cuda_device(device));
}

int64_t spillway_adapter_replay(const spillway_replay_event* events, size_t count,
                                decltype(ReplayHooks::launch) launch, void (*end_step)()) {
  // Keep these handlers in one frame. OomHandlerSearch treats a frame that catches only
  // c10::OutOfMemoryError as one that retries with a smaller request.
  try {
    return static_cast<std::int64_t>(
        Replay({events, count}).run({.launch = launch, .end_step = end_step}));
  } catch (const c10::OutOfMemoryError&) {
    return 0;
  } catch (...) {
    log_current_exception("the replay failed");
    return -1;
  }
}
