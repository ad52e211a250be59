// Implements the submission and synchronization of operations.
#include "simulator/model/machine.h"

#include <format>

namespace simulator {

void Machine::require_device(int device) const {
  require(device >= 0 && device < config.device_count, "no such device", CUDA_ERROR_INVALID_DEVICE);
}

void Machine::submit(Stream& stream, Operation operation) {
  if (stream.capture != nullptr) {
    require(!stream.capture->invalidated, "an earlier call invalidated the capture",
            CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    stream.capture->graph->push_back(std::move(operation));
    return;
  }
  const SequenceNumber sequence_number = scheduler.enqueue(stream);
  const Traffic traffic = record_accesses(stream, sequence_number, operation);
  Duration& completion_time = stream.vector_clock.completion_time;
  if (config.timing) {
    schedule_timed(stream, operation, *config.timing);
  } else {
    const Costs& costs = get_costs();
    const PcieRates rates = operation.is_copy ? PcieRates{costs.copy, costs.copy}
                                              : PcieRates{costs.kernel_read, costs.kernel_write};
    completion_time = pcie_links[stream.device].schedule_transfer(traffic, rates, completion_time);
  }
  completion_time += operation.duration;
  if (operation.effect) operation.effect();
}

Traffic Machine::record_accesses(Stream& stream, SequenceNumber sequence_number,
                                 const Operation& operation) {
  Traffic traffic;
  for (const MemoryAccess& access : operation.accesses) {
    PinnedMemory::Range* const range = pinned.find(access.begin);
    if (range == nullptr) {
      addresses.record_access(access, stream, sequence_number);
      continue;
    }
    const std::size_t offset = access.begin - range->begin;
    if (offset + access.bytes > range->bytes) {
      throw Fault(std::format("access to {:#x} exceeds its pinned range", access.begin));
    }
    range->accesses.add(access.begin, {.begin = offset,
                                       .end = offset + access.bytes,
                                       .mode = access.mode,
                                       .stream = &stream,
                                       .sequence_number = sequence_number});
    traffic.add(access.mode, access.bytes);
  }
  return traffic;
}

void Machine::schedule_timed(Stream& stream, const Operation& operation,
                             const TimingProfile& profile) {
  if (operation.operands.empty()) return;
  ResourceUse use{.flop_count = operation.flop_count};
  for (const Operand& operand : operation.operands) {
    if (addresses.is_reserved(operand.begin)) {
      use.device_bytes += operand.device_bytes;
    } else {
      use.pcie.add(operand.mode, operand.pcie_bytes);
    }
  }
  TimingModel& model = timing_models[stream.device];
  // The driver blocks the host while the stream's launch queue is full.
  if (stream.launch_queue.size() == kLaunchQueueDepth) {
    clock.advance(std::max(Duration{}, stream.launch_queue.front() - clock.now()));
    stream.launch_queue.pop_front();
  }
  clock.advance(kLaunchTime);
  Duration& completion_time = stream.vector_clock.completion_time;
  completion_time =
      model.schedule(profile, use, operation.is_copy, std::max(completion_time, clock.now()),
                     pcie_links[stream.device]);
  stream.launch_queue.push_back(completion_time);
}

void Machine::synchronize(Stream& stream) {
  CaptureRegistry::reject_if_capturing(stream.capture);
  captures.reject_unless_relaxed();
  scheduler.wait_for(scheduler.get_queued_work(stream));
}

void Machine::synchronize_device(int device) {
  captures.reject_if_device_capturing(device);
  scheduler.wait_for(scheduler.get_queued_device_work(device));
}

}  // namespace simulator
