// Entry points for streams and events.
#include <chrono>

#include "simulator/entry/entry_point.h"

using namespace simulator;

namespace {

CUresult query_work(Machine& machine, const std::shared_ptr<Capture>& capture,
                    const VectorClock& work) {
  CaptureRegistry::reject_if_capturing(capture);
  machine.captures.reject_unless_relaxed();
  return machine.scheduler.poll_completion(work) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

}  // namespace

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
  return run_driver_call([&](Machine& machine) {
    const bool blocking = (flags & CU_STREAM_NON_BLOCKING) == 0;
    *stream = machine.scheduler.create_stream(require_context_device(), blocking, priority);
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return cuStreamCreateWithPriority(stream, flags, 0);
}

CUresult cuStreamDestroy(CUstream handle) {
  return run_driver_call([&](Machine& machine) {
    require(handle != nullptr, "the default stream cannot be destroyed", CUDA_ERROR_INVALID_HANDLE);
    resolve_stream(machine, handle).destroyed = true;
  });
}

CUresult cuStreamQuery(CUstream handle) {
  return run_driver_call([&](Machine& machine) {
    Stream& stream = resolve_stream(machine, handle);
    return query_work(machine, stream.capture, machine.scheduler.get_queued_work(stream));
  });
}

CUresult cuStreamSynchronize(CUstream handle) {
  return run_driver_call(
      [&](Machine& machine) { machine.synchronize(resolve_stream(machine, handle)); });
}

CUresult cuStreamWaitEvent(CUstream stream_handle, CUevent event_handle, unsigned /*flags*/) {
  return run_driver_call([&](Machine& machine) {
    Stream& stream = resolve_stream(machine, stream_handle);
    const Event& event = machine.scheduler.get_event(event_handle);
    if (event.capture == nullptr) {
      stream.vector_clock.join(event.vector_clock);
    } else {
      require(!event.capture->streams.empty(), "the event's capture has ended");
      CaptureRegistry::add_stream(stream, event.capture);
    }
  });
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  return run_driver_call(
      [&](Machine& machine) { *event = machine.scheduler.create_event(require_context_device()); });
}

CUresult cuEventDestroy(CUevent event) {
  return run_driver_call([&](Machine& machine) { machine.scheduler.destroy_event(event); });
}

CUresult cuEventRecord(CUevent event_handle, CUstream stream_handle) {
  return run_driver_call([&](Machine& machine) {
    Stream& stream = resolve_stream(machine, stream_handle);
    Event& event = machine.scheduler.get_event(event_handle);
    require(event.device == stream.device, "the event and the stream belong to different contexts",
            CUDA_ERROR_INVALID_HANDLE);
    machine.scheduler.record_event(event, machine.scheduler.get_queued_work(stream));
    event.capture = stream.capture;
  });
}

CUresult cuEventQuery(CUevent handle) {
  return run_driver_call([&](Machine& machine) {
    const Event& event = machine.scheduler.get_event(handle);
    return query_work(machine, event.capture, event.vector_clock);
  });
}

CUresult cuEventSynchronize(CUevent handle) {
  return run_driver_call([&](Machine& machine) {
    const Event& event = machine.scheduler.get_event(handle);
    CaptureRegistry::reject_if_capturing(event.capture);
    machine.captures.reject_unless_relaxed();
    machine.scheduler.wait_for(event.vector_clock);
  });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  return forward_to_driver(cuStreamCreateWithPriority, stream, flags, priority);
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return forward_to_driver(cuStreamCreate, stream, flags);
}
cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return forward_to_driver(cuStreamCreate, stream, 0U);
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return forward_to_driver(cuStreamDestroy, stream);
}
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return forward_to_driver(cuStreamQuery, stream);
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return forward_to_driver(cuStreamSynchronize, stream);
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return forward_to_driver(cuStreamWaitEvent, stream, event, flags);
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return forward_to_driver(cuEventCreate, event, flags);
}
cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return forward_to_driver(cuEventCreate, event, 0U);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return forward_to_driver(cuEventDestroy, event); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return forward_to_driver(cuEventRecord, event, stream);
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return forward_to_driver(cuEventRecord, event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) { return forward_to_driver(cuEventQuery, event); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return forward_to_driver(cuEventSynchronize, event);
}

// The driver also exports the first version, which cuda.h no longer declares.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return run_driver_call([&](Machine& machine) {
    const VectorClock& first = machine.scheduler.get_event(start).vector_clock;
    const VectorClock& last = machine.scheduler.get_event(end).vector_clock;
    if (!machine.scheduler.poll_completion(first) || !machine.scheduler.poll_completion(last)) {
      return CUDA_ERROR_NOT_READY;
    }
    *milliseconds =
        std::chrono::duration<float, std::milli>(last.completion_time - first.completion_time)
            .count();
    return CUDA_SUCCESS;
  });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return forward_to_driver(cuEventElapsedTime, milliseconds, start, end);
}

cudaError_t cudaStreamGetPriority(cudaStream_t handle, int* priority) {
  return run_runtime_call(
      [&](Machine& machine) { *priority = resolve_stream(machine, handle).priority; });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}
