#include "driver/device.h"

#include <array>
#include <format>
#include <utility>

namespace spillway::driver {

Device::ContextGuard::ContextGuard(Device& device) {
  ++device.calls_;
  CUcontext current = nullptr;
  get_cuda().current_context(&current);
  pushed_ = current != device.get_context();
  if (pushed_) get_cuda().push_context(device.get_context());
  get_cuda().swap_capture_mode.unchecked(&mode_);
}

Device::ContextGuard::~ContextGuard() {
  get_cuda().swap_capture_mode.unchecked(&mode_);
  CUcontext popped = nullptr;
  if (pushed_) get_cuda().pop_context.unchecked(&popped);
}

int get_device_count() {
  get_cuda().init(0U);
  int count = 0;
  get_cuda().device_count(&count);
  return count;
}

Device::Device(int ordinal, std::uint64_t& calls) : ordinal_(ordinal), calls_(calls) {
  get_cuda().device(&device_, ordinal);
  const auto has = [this](CUdevice_attribute attribute) {
    int value = 0;
    get_cuda().attribute(&value, attribute, device_);
    return value != 0;
  };
  if (!has(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)) {
    throw Error(CUDA_ERROR_NOT_SUPPORTED, std::format("GPU {} has no virtual memory", ordinal));
  }
  get_cuda().total_memory(&total_memory_.count, device_);
  is_integrated_ = has(CU_DEVICE_ATTRIBUTE_INTEGRATED);
  properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties_.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties_.location.id = ordinal;
  properties_.allocFlags.gpuDirectRDMACapable =
      has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) ? 1 : 0;
  if (has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)) {
    properties_.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  }
}

CUcontext Device::get_context() {
  if (context_ == nullptr) get_cuda().retain_context(&context_, device_);
  return context_;
}

void Device::ensure_context() {
  CUcontext current = nullptr;
  get_cuda().current_context(&current);
  if (current == nullptr) get_cuda().set_context(get_context());
}

Bytes Device::get_free_memory() {
  const ContextGuard call(*this);
  Bytes free;
  Bytes total;
  get_cuda().memory_info(&free.count, &total.count);
  return free;
}

std::string Device::get_pci_bus_id() const {
  std::array<char, 32> text{};
  get_cuda().pci_bus_id(text.data(), int{text.size()}, device_);
  return text.data();
}

Address Device::reserve(Bytes size) {
  const ContextGuard call(*this);
  std::size_t granularity = 0;
  get_cuda().granularity(&granularity, &properties_, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  if (kPage.count % granularity != 0) {
    throw Error(CUDA_ERROR_NOT_SUPPORTED,
                std::format("GPU {} maps memory in units of {} bytes, which do not divide 2 MiB",
                            ordinal_, granularity));
  }
  CUdeviceptr begin = 0;
  get_cuda().reserve(&begin, size.count, kPage.count, CUdeviceptr{0}, 0ULL);
  return {begin};
}

void Device::unreserve(Range range) {
  const ContextGuard call(*this);
  get_cuda().unreserve(range.begin.value, range.size.count);
}

PhysicalHandle Device::create(Bytes size) {
  const ContextGuard call(*this);
  CUmemGenericAllocationHandle handle = 0;
  get_cuda().create(&handle, size.count, &properties_, 0ULL);
  return PhysicalHandle{handle};
}

void Device::release(PhysicalHandle memory) {
  const ContextGuard call(*this);
  get_cuda().release(std::to_underlying(memory));
}

void Device::map(Range range, PhysicalHandle memory) {
  const ContextGuard call(*this);
  get_cuda().map(range.begin.value, range.size.count, 0UL, std::to_underlying(memory), 0ULL);
}

void Device::grant_access(Range range, std::span<const int> ordinals) {
  std::vector<CUmemAccessDesc> grants;
  for (const int ordinal : ordinals) {
    CUmemAccessDesc& grant = grants.emplace_back();
    grant.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    grant.location.id = ordinal;
    grant.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  }
  const ContextGuard call(*this);
  get_cuda().set_access(range.begin.value, range.size.count, grants.data(), grants.size());
}

void Device::unmap(Range range) {
  const ContextGuard call(*this);
  get_cuda().unmap(range.begin.value, range.size.count);
}

bool Device::drop_optional_flag() {
  return std::exchange(properties_.allocFlags.gpuDirectRDMACapable, 0) != 0 ||
         std::exchange(properties_.requestedHandleTypes, CU_MEM_HANDLE_TYPE_NONE) != 0;
}

os::FileDescriptor Device::export_memory(PhysicalHandle memory) {
  const ContextGuard call(*this);
  int number = -1;
  get_cuda().export_memory(&number, std::to_underlying(memory),
                           CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0ULL);
  return os::FileDescriptor(number);
}

PhysicalHandle Device::import_memory(const os::FileDescriptor& descriptor) {
  const ContextGuard call(*this);
  CUmemGenericAllocationHandle handle = 0;
  get_cuda().import_memory(&handle, reinterpret_cast<void*>(std::intptr_t{descriptor.get_number()}),
                           CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  return PhysicalHandle{handle};
}

void Device::pin(Range range) {
  const ContextGuard call(*this);
  get_cuda().pin(reinterpret_cast<void*>(range.begin.value), range.size.count,
                 unsigned{CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP});
}

void Device::unpin(Range range) {
  const ContextGuard call(*this);
  get_cuda().unpin(reinterpret_cast<void*>(range.begin.value));
}

void Device::copy(Address to, Address from, Bytes size, CUstream stream) {
  const ContextGuard call(*this);
  get_cuda().copy(to.value, from.value, size.count, stream);
}

CUstream Device::create_stream() {
  const ContextGuard call(*this);
  CUstream stream = nullptr;
  get_cuda().create_stream(&stream, unsigned{CU_STREAM_NON_BLOCKING});
  return stream;
}

// The event stays in the spare list until it has been recorded, so a failure leaks nothing.
CUevent Device::get_spare_event() {
  if (spare_events_.empty()) {
    CUevent event = nullptr;
    get_cuda().create_event(&event, unsigned{CU_EVENT_DISABLE_TIMING});
    spare_events_.push_back(event);
  }
  return spare_events_.back();
}

CUevent Device::record(CUstream stream) {
  const ContextGuard call(*this);
  CUevent event = get_spare_event();
  get_cuda().record_stream(event, stream);
  spare_events_.pop_back();
  return event;
}

CUevent Device::record_all_streams() {
  const ContextGuard call(*this);
  CUevent event = get_spare_event();
  get_cuda().record_context(get_context(), event);
  spare_events_.pop_back();
  return event;
}

bool Device::retire_if_finished(CUevent event) {
  const ContextGuard call(*this);
  if (!get_cuda().query_event.is_ready(event)) return false;
  spare_events_.push_back(event);
  return true;
}

void Device::wait_for_event(CUstream stream, CUevent event) {
  const ContextGuard call(*this);
  get_cuda().wait_for_event(stream, event, 0U);
}

// A wait refers to the event's last record at the time of the call, so the event stays spare.
void Device::order_streams(CUstream predecessor, CUstream successor) {
  const ContextGuard call(*this);
  CUevent event = get_spare_event();
  get_cuda().record_stream(event, predecessor);
  get_cuda().wait_for_event(successor, event, 0U);
}

void Device::synchronize_event(CUevent event) {
  const ContextGuard call(*this);
  get_cuda().synchronize_event(event);
}

CUevent Device::create_timed_event() {
  const ContextGuard call(*this);
  CUevent event = nullptr;
  get_cuda().create_event(&event, unsigned{CU_EVENT_DEFAULT});
  return event;
}

void Device::record(CUevent event, CUstream stream) {
  const ContextGuard call(*this);
  get_cuda().record_stream(event, stream);
}

std::optional<std::chrono::duration<double>> Device::measure_time(CUevent begin, CUevent end) {
  const ContextGuard call(*this);
  float milliseconds = 0;
  if (!get_cuda().elapsed_time.is_ready(&milliseconds, begin, end)) return std::nullopt;
  return std::chrono::duration<double, std::milli>(milliseconds);
}

bool Device::is_capturing(CUstream stream) {
  if (stream == nullptr) return false;
  const ContextGuard call(*this);
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  get_cuda().capture_status(stream, &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

}  // namespace spillway::driver
