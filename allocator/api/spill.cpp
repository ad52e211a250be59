// The C interface: pressure, spilling and paging.
#include "api/arguments.h"
#include "api/errors.h"
#include "api/instance.h"
#include "api/internal_api.h"
#include "runtime/settings.h"

using namespace spillway;

namespace {

spillway_status with_each_controller(const auto& use) {
  return translate_exceptions([&] {
    Allocator& allocator = instance::get();
    for (int device = 0; device < allocator.get_device_count(); ++device)
      use(allocator.get_device(device).controller);
  });
}

std::uint64_t get_device_mask(const auto& predicate) {
  Allocator* const allocator = instance::running;
  std::uint64_t mask = 0;
  for (int device = 0; allocator != nullptr && device < allocator->get_device_count(); ++device) {
    if (predicate(allocator->get_device(device))) mask |= std::uint64_t{1} << device;
  }
  return mask;
}

constinit std::atomic<internal_api::OomHandlerProbe*> oom_handler_probe = nullptr;

}  // namespace

// The linker defines these as the start of this library and the end of its code.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" [[gnu::visibility("hidden")]] const char __ehdr_start;
extern "C" [[gnu::visibility("hidden")]] const char __etext;
// NOLINTEND(bugprone-reserved-identifier)

spillway_status spillway_add_pressure_callback(spillway_pressure_callback* callback, void* user) {
  return translate_exceptions(
      [&] { instance::get_pressure_callbacks().add(&require_non_null(callback), user); });
}

spillway_status spillway_remove_pressure_callback(spillway_pressure_callback* callback,
                                                  void* user) {
  return translate_exceptions([&] { instance::get_pressure_callbacks().remove(callback, user); });
}

spillway_status spillway_mark_spillable(void* block, spillway_stream stream, bool last_resort,
                                        spillway_mover* mover, void* user) {
  return translate_exceptions([&] {
    instance::get().set_attributes(
        to_address(block),
        {.eviction_class = last_resort ? EvictionClass::kLastResort : EvictionClass::kSpillable,
         .stream = to_stream(stream),
         .mover = &require_non_null(mover),
         .user = user});
  });
}

void spillway_internal_expose_address(const void* block) {
  if (Allocator* const allocator = instance::running) allocator->expose_address(to_address(block));
}

// Every registry gets every call, under one lock, so all of them count the same epochs.
spillway_status spillway_internal_add_graph(std::uint32_t* epoch) {
  static constinit Mutex mutex;
  const ScopedLock lock(mutex);
  return with_each_device([epoch](DeviceState& state) { *epoch = state.registry.add_graph(); });
}

spillway_status spillway_internal_remove_graph(std::uint32_t epoch) {
  return with_each_device([epoch](DeviceState& state) { state.registry.remove_graph(epoch); });
}

spillway_status spillway_internal_attach_pager(int device, PagingClient* client,
                                               PagerInterface** interface) {
  return translate_exceptions([&] {
    Pager& pager = instance::get().get_device(device).pager;
    pager.set_client(*client);
    *interface = &pager;
  });
}

spillway_status spillway_internal_allocate_with_paging(size_t size, spillway_stream stream,
                                                       void** block) {
  return translate_exceptions([&] {
    *block = to_pointer(instance::get().allocate_with_paging({size}, to_stream(stream)));
  });
}

spillway_status spillway_internal_set_oom_handler_probe(internal_api::OomHandlerProbe* probe) {
  oom_handler_probe = probe;
  return with_each_controller([](SpillController& controller) {
    controller.set_oom_handler_probe([] {
      return oom_handler_probe.load()(to_address(&__ehdr_start).value, to_address(&__etext).value);
    });
  });
}

std::uint64_t spillway_internal_get_spilling_devices() {
  return get_device_mask([](DeviceState& state) { return state.controller.is_spilling(); });
}

bool spillway_internal_needs_model(int device) {
  bool is_needed = false;
  with_device(device, [&](DeviceState& state) {
    is_needed = get_settings().config.spill == SpillMode::kAuto &&
                !state.controller.get_state().is_training();
  });
  return is_needed;
}

spillway_status spillway_internal_record_model(int device) {
  return with_device(device, [](DeviceState& state) { state.controller.begin_training(); });
}

bool spillway_internal_has_graphs(int device) {
  bool found = true;
  with_device(device, [&](DeviceState& state) { found = state.registry.has_graphs(); });
  return found;
}

bool spillway_internal_is_handling_oom(int device) {
  bool is_active = false;
  with_device(device, [&](DeviceState& state) { is_active = state.oom_handler.is_active(); });
  return is_active;
}

bool spillway_internal_synchronize(int device, std::uint32_t timeout_milliseconds) {
  bool finished = false;
  with_heap(device, [&](DeviceHeap& heap) {
    finished =
        heap.wait_for_fence(heap.issue_fence(), std::chrono::milliseconds(timeout_milliseconds));
  });
  return finished;
}

spillway_status spillway_mark_immovable(void* block) {
  return translate_exceptions([&] { instance::get().set_attributes(to_address(block), {}); });
}

spillway_status spillway_rebalance(int device, bool iteration_ended, spillway_balance* balance) {
  return translate_exceptions([&] {
    const Balance found = instance::get().get_device(device).rebalance(iteration_ended);
    require_non_null(balance) = {.spilling = found.spilling,
                                 .incurable_bytes = found.incurable.count};
  });
}

spillway_status spillway_move(void** block) {
  return translate_exceptions([&] {
    *block = to_pointer(instance::get().move_block(to_address(require_non_null(block))));
  });
}

bool spillway_is_on_host(const void* pointer) {
  const Allocator* const allocator = instance::running;
  return allocator != nullptr && allocator->is_on_host(to_address(pointer));
}

spillway_status spillway_begin_training() {
  return with_each_controller([](SpillController& controller) { controller.begin_training(); });
}

spillway_status spillway_hold_overflow(bool held) {
  return with_each_controller(
      [held](SpillController& controller) { controller.hold_overflow(held); });
}

spillway_status spillway_internal_get_host_budget(std::uint64_t* bytes) {
  return translate_exceptions([&] { *bytes = instance::get().get_host_budget().count; });
}

spillway_status spillway_internal_test_pinning(size_t size) {
  return translate_exceptions([&] {
    HeapPair& heaps = instance::get().get_device(0).heaps;
    heaps.try_free(heaps.host.allocate({size}, {}, HostAllocReason::kMove));
    heaps.empty_cache();
  });
}

bool spillway_internal_may_spill() {
  bool may_spill = false;
  translate_exceptions([&] { may_spill = get_settings().config.spill != SpillMode::kOff; });
  return may_spill;
}

std::uint64_t spillway_internal_parse_size(const char* text) {
  Bytes size;
  translate_exceptions([&] { size = parse_size(text).value_or(0_B); });
  return size.count;
}

bool spillway_internal_is_named_movable(const char* optimizer_class) {
  bool named = false;
  translate_exceptions([&] { named = get_settings().is_named_movable(optimizer_class); });
  return named;
}
