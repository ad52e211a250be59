// Reports every access to a paged storage to the pager, on every thread. It observes the dispatcher
// only while a device is paging, so a job that fits pays nothing.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/core/GradMode.h>

#include <atomic>
#include <bit>

#include "torch/extensions.h"
#include "torch/held_buffers.h"
#include "torch/operator_traits.h"

namespace spillway::adapter {

/// A process has one, which it never destroys. Any thread may call it.
class AccessMonitor final : public PagingClient {
 public:
  /// Called before an outermost operator, when this thread holds no buffer and no lock of
  /// Spillway's.
  using SafePointCallback = void();

  static AccessMonitor& get_instance() {
    static auto* const instance = new AccessMonitor;
    return *instance;
  }

  /// Whether any device is paging.
  static bool is_enabled() { return paging_devices.load(std::memory_order_relaxed) != 0; }
  static bool is_paging(c10::Device device) {
    return device.is_cuda() && (paging_devices.load() >> device.index() & 1U) != 0;
  }

  /// Lets every device page. Python's address reads must be reported from now on.
  void attach_pagers(SafePointCallback* callback) {
    safe_point_callback_ = callback;
    for (int device = 0; device < c10::cuda::device_count(); ++device) {
      PagerInterface* pager = nullptr;
      check_status(spillway_internal_attach_pager(device, this, &pager));
      StorageBuffers::set_pager(device, pager);
    }
  }

  StorageBuffers& get_buffers() { return buffers_; }
  /// Returns nothing unless the storage's device is paging. `storage` may be null.
  std::optional<BufferHandle> find_buffer(c10::StorageImpl* storage) {
    if (storage == nullptr || !is_paging(storage->device())) return std::nullopt;
    return buffers_.find_buffer(*storage);
  }

  // ---- Starting ----

  /// Records that this thread is not within a kernel that began before paging did.
  static void record_outside_kernel() {
    if (is_enabled()) outside_kernel_generation = generation;
  }
  static bool is_outside_unreported_kernel() { return outside_kernel_generation == generation; }
  /// Records that no thread is within such a kernel.
  void confirm() { confirmed_generation_ = generation.load(); }
  [[nodiscard]] bool is_confirmed() const { return confirmed_generation_ == generation; }

  static std::uint64_t get_generation() { return generation; }
  /// Call outside any operator.
  void reach_safe_point() { reach_safe_point(get_thread()); }

  /// Returns whether a buffer may have become uncleared, or a block has overflowed, since last
  /// time.
  bool take_scan_request() {
    return is_scan_requested_.load(std::memory_order_relaxed) && is_scan_requested_.exchange(false);
  }
  bool take_overflow() {
    return has_overflowed_.load(std::memory_order_relaxed) && has_overflowed_.exchange(false);
  }

  /// Runs `action` unless an operator may be running. No operator starts meanwhile.
  bool run_if_idle(const auto& action) {
    if (!is_enabled() || !is_confirmed()) return false;
    const ScopedLock lock(idle_mutex_);
    is_excluding_operators_ = true;
    const bool is_idle = running_count_ == 0;
    if (is_idle) action();
    is_excluding_operators_ = false;
    return is_idle;
  }

  // ---- Accesses that are not the dispatcher's ----

  spillway_status allocate(spillway_stream stream, size_t size, void** block) {
    if (!is_paging(to_cuda_device(stream.device)) || is_thread_exiting) {
      return spillway_allocate(size, stream, block);
    }
    ThreadState& thread = get_thread();
    if (thread.calls.empty()) thread.holds.release_all();
    const spillway_status status = spillway_internal_allocate_with_paging(size, stream, block);
    if (status != SPILLWAY_OK || !buffers_.is_large_enough(stream.device, size)) return status;
    // Nothing watches a block that is not an operator's output until it is next used.
    if ((!thread.calls.empty() || !extensions_.is_any_opaque()) && may_release_memory()) {
      buffers_.record_observed_block(*block, classify_allocation(thread));
    }
    return status;
  }

  /// For a kernel that is launched on the current stream before this thread's next operator or
  /// allocation, or before the running operator returns.
  static void record_launch(BufferHandle handle, c10::Device device) {
    HeldBuffers& holds = get_thread().holds;
    holds.add_access(handle, device.index(), 0, /*is_write=*/true);
    holds.submit({.signature = 0, .pattern = AccessPattern::kRepeated});
  }
  static bool is_in_operator() { return !get_thread().calls.empty(); }

  /// For code that may write on any stream, and keep the address while it has a reference.
  void record_foreign_access(BufferHandle handle, c10::Device device, AccessPattern pattern) {
    const spillway_stream stream =
        to_spillway_stream(c10::cuda::getCurrentCUDAStream(device.index()));
    const BufferAccess access{handle.buffer, 0, /*is_write=*/true};
    handle.pager->hold_buffers({0, pattern, stream.handle, stream.lasting, true, {&access, 1}});
    handle.pager->release_buffers({&handle.buffer, 1});
    is_scan_requested_ = true;
  }

  // ---- PagingClient ----

  void record_overflow(int device) noexcept override {
    has_overflowed_ = true;
    buffers_.update_min_size(device);
    const ScopedLock lock(callback_mutex_);
    if (is_paging(to_cuda_device(device))) return;
    if (!callback_handle_) {
      callback_handle_ = at::addGlobalCallback(
          at::RecordFunctionCallback(start_range, end_range)
              .needsInputs(true)
              .needsOutputs(true)
              .scopes({at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION,
                       at::RecordScope::TORCHSCRIPT_FUNCTION}));
    }
    ++generation;
    paging_devices |= std::uint64_t{1} << device;
  }

  void record_stop(int device) noexcept override {
    const ScopedLock lock(callback_mutex_);
    paging_devices &= ~(std::uint64_t{1} << device);
    buffers_.expire_blocks();
    if (!is_enabled()) at::removeCallback(std::exchange(callback_handle_, {}).value_or(0));
  }

  bool are_accesses_known() noexcept override {
    return is_confirmed() && (kHasMaterializer || !extensions_.is_any_opaque());
  }

  bool may_release_memory() noexcept override {
    // TorchScript's fused kernels read their inputs' addresses, and then allocate their outputs.
    return !is_thread_exiting && (kHasMaterializer || get_thread().script_depth == 0) &&
           at::isRecordFunctionEnabled() && !extensions_.is_any_running();
  }

  bool repoint(void* owner, void* from, void* to) noexcept override {
    return StorageBuffers::repoint(owner, from, to);
  }

  void set_allocating_owner(void* owner) noexcept override {
    StorageBuffers::set_allocating_owner(owner);
  }

  void set_watched(void* owner, bool is_watched) noexcept override {
    StorageBuffers::set_materializer(owner, is_watched ? &record_unreported_access : nullptr);
  }

 private:
  struct ThreadState {
    ~ThreadState() {
      is_thread_exiting = true;
      if (spillway_is_active()) holds.release_all();
    }

    /// The monitored operators that are running, outermost first.
    std::vector<const at::RecordFunction*> calls;
    HeldBuffers holds;
    /// What to do with the held buffers when the outermost operator returns.
    bool pins_buffers = false;
    bool is_foreign = false;
    bool is_at_safe_point = false;
    int backward_depth = 0;
    int script_depth = 0;
    /// By the address of the name in the operator's schema.
    ska::flat_hash_map<const char*, OperatorTraits> traits;
  };

  static ThreadState& get_thread() {
    thread_local ThreadState state;
    return state;
  }

  static BufferCategory classify_allocation(const ThreadState& thread) {
    if (c10::GradMode::is_enabled()) return BufferCategory::kActivations;
    return thread.backward_depth > 0 ? BufferCategory::kGradients : BufferCategory::kOther;
  }

  /// The materializer of every buffer that is cleared and not held.
  static void record_unreported_access(c10::StorageImpl* storage) {
    if (!spillway_is_active()) return;
    if (const auto handle = get_instance().find_buffer(storage)) {
      get_instance().record_foreign_access(*handle, storage->device(), AccessPattern::kRepeated);
    }
  }

  /// Replaces Extensions::kTensorCaster. The tensor is the caster's only member.
  static bool load_extension_argument(at::Tensor* caster, void* object, bool may_convert) {
    static auto* const original = reinterpret_cast<decltype(&load_extension_argument)>(
        dlsym(dlopen("libtorch_python.so", RTLD_LAZY | RTLD_NOLOAD), Extensions::kTensorCaster));
    if (!original(caster, object, may_convert)) return false;
    record_unreported_access(get_storage(*caster));
    return true;
  }

  static OperatorTraits get_traits(ThreadState& thread, const at::RecordFunction& call) {
    const auto cached = thread.traits.find(call.name());
    if (cached != thread.traits.end()) return cached->second;
    const std::optional<c10::FunctionSchema> schema = call.operator_schema();
    if (!schema) return {};
    return thread.traits[call.name()] = OperatorTraits::from_schema(*schema);
  }

  /// Calls `action(const at::Tensor&)` for each tensor in `value`.
  static void visit_tensors(const c10::IValue& value, const auto& action) {
    if (value.isTensor()) {
      action(value.toTensor());
    } else if (value.isList()) {
      for (const c10::IValue& element : value.toListRef()) visit_tensors(element, action);
    }
  }

  /// A boxed call reports its caller's whole stack, which ends with the operator's own values.
  static std::span<const c10::IValue> get_last(const auto& values, size_t count) {
    return std::span(values.data(), values.size()).last(std::min(count, values.size()));
  }

  /// Adds an access for each paged tensor in `values`. Returns whether any is on the CPU.
  bool add_accesses(ThreadState& thread, std::span<const c10::IValue> values,
                    const OperatorTraits& traits) {
    bool has_cpu_operand = false;
    std::uint32_t tensor_index = 0;
    for (size_t index = 0; index < values.size(); ++index) {
      has_cpu_operand |= values[index].isDevice() && values[index].toDevice().is_cpu();
      visit_tensors(values[index], [&](const at::Tensor& tensor) {
        // A sparse tensor's kernels use its inner tensors, which no callback lists.
        thread.pins_buffers |= tensor.key_set().has_any(kSparseKeys);
        c10::StorageImpl* const storage = get_storage(tensor);
        has_cpu_operand |= storage != nullptr && storage->device_type() == c10::kCPU;
        if (const auto handle = find_buffer(storage)) {
          thread.holds.add_access(*handle, storage->device().index(), tensor_index,
                                  traits.writes_argument(index));
        }
        ++tensor_index;
      });
    }
    return has_cpu_operand;
  }

  static std::uint64_t compute_signature(const ThreadState& thread, const at::RecordFunction& call,
                                         bool is_output) {
    return (std::bit_cast<std::uintptr_t>(call.name()) << 2U) |
           (thread.backward_depth > 0 ? 2U : 0U) | (is_output ? 1U : 0U);
  }

  void reach_safe_point(ThreadState& thread) {
    thread.holds.release_all();
    const bool extensions_were_known = is_confirmed();
    if (extensions_.update()) {
      // It may have used any tensor already, so paging starts over.
      buffers_.expire_blocks();
      for (int device = 0; device < c10::cuda::device_count(); ++device) {
        StorageBuffers::get_pager(device).invalidate_buffers();
      }
      if (extensions_were_known) outside_kernel_generation = ++generation;
      if (!kHasMaterializer && extensions_.is_any_opaque()) {
        spillway_internal_log_warning(
            "no tensor will move, because an extension's accesses cannot be observed",
            "PyTorch 2.13 and newer report them");
      }
    }
    if (std::exchange(thread.is_at_safe_point, true)) return;
    safe_point_callback_();
    thread.is_at_safe_point = false;
  }

  void start_operator(ThreadState& thread, const at::RecordFunction& call) {
    const OperatorTraits traits = get_traits(thread, call);
    if (!traits.is_monitored) return;
    if (thread.calls.empty()) {
      reach_safe_point(thread);
      ++running_count_;
      if (is_excluding_operators_) const ScopedLock wait(idle_mutex_);
    }
    thread.calls.push_back(&call);
    thread.pins_buffers |= traits.pins_buffers;
    thread.is_foreign |= traits.is_custom && extensions_.is_any_loaded();
    const bool is_transfer =
        add_accesses(thread, get_last(call.inputs(), call.num_inputs()), traits) && traits.is_copy;
    thread.holds.submit({.signature = compute_signature(thread, call, /*is_output=*/false),
                         .pattern = is_transfer ? AccessPattern::kInPlace : traits.pattern,
                         .is_foreign = thread.pins_buffers});
    if (!traits.is_lazy_clone) return;
    if (c10::StorageImpl* const storage = get_storage(call.inputs().back().toTensor())) {
      buffers_.remove_buffer(*storage);
    }
  }

  void end_operator(ThreadState& thread, const at::RecordFunction& call) {
    add_accesses(thread, get_last(call.outputs(), call.num_outputs()), {});
    thread.holds.submit({.signature = compute_signature(thread, call, /*is_output=*/true),
                         .pattern = AccessPattern::kOutput});
    thread.calls.pop_back();
    if (!thread.calls.empty()) return;
    const bool pins_buffers = std::exchange(thread.pins_buffers, false);
    if (std::exchange(thread.is_foreign, false) || pins_buffers) {
      thread.holds.visit_buffers([pins_buffers](BufferHandle handle) {
        handle.pager->invalidate_buffer(handle.buffer, /*is_permanent=*/pins_buffers);
      });
      is_scan_requested_ = true;
    }
    thread.holds.release_all();
    --running_count_;
  }

  void start_node(ThreadState& thread, const at::RecordFunction& call) {
    ++thread.backward_depth;
    record_outside_kernel();
    if (!extensions_.is_any_loaded() || !std::string_view(call.name()).starts_with(kCppNodeName)) {
      return;
    }
    for (const c10::IValue& input : call.inputs()) {
      visit_tensors(input, [](const at::Tensor& gradient) {
        record_unreported_access(get_storage(gradient));
      });
    }
  }

  // In a forked child, a thread that no longer exists may hold any lock.

  static std::unique_ptr<at::ObserverContext> start_range(const at::RecordFunction& call) {
    if (is_thread_exiting || !spillway_is_active()) return nullptr;
    ThreadState& thread = get_thread();
    if (call.scope() == at::RecordScope::FUNCTION) {
      get_instance().start_operator(thread, call);
    } else if (call.scope() == at::RecordScope::BACKWARD_FUNCTION) {
      get_instance().start_node(thread, call);
    } else {
      ++thread.script_depth;
    }
    return nullptr;
  }

  static void end_range(const at::RecordFunction& call, at::ObserverContext* /*context*/) {
    if (is_thread_exiting || !spillway_is_active()) return;
    ThreadState& thread = get_thread();
    if (call.scope() == at::RecordScope::BACKWARD_FUNCTION) {
      --thread.backward_depth;
    } else if (call.scope() == at::RecordScope::TORCHSCRIPT_FUNCTION) {
      --thread.script_depth;
    } else if (!thread.calls.empty() && thread.calls.back() == &call) {
      get_instance().end_operator(thread, call);
    }
  }

  /// The backward function of an extension's torch::autograd::Function.
  static constexpr std::string_view kCppNodeName = "torch::autograd::CppNode";
  static constexpr c10::DispatchKeySet kSparseKeys{c10::DispatchKey::Sparse,
                                                   c10::DispatchKey::SparseCsr};

  /// A bit for each device.
  static inline std::atomic<std::uint64_t> paging_devices = 0;
  /// It advances each time that a device starts paging.
  static inline std::atomic<std::uint64_t> generation = 0;
  static inline thread_local std::uint64_t outside_kernel_generation = 0;
  static inline thread_local bool is_thread_exiting = false;

  StorageBuffers buffers_;
  Extensions extensions_{reinterpret_cast<void*>(&load_extension_argument)};
  SafePointCallback* safe_point_callback_ = nullptr;
  std::atomic<std::uint64_t> confirmed_generation_ = 0;
  std::atomic<bool> is_scan_requested_ = false;
  std::atomic<bool> has_overflowed_ = false;

  Mutex callback_mutex_;
  std::optional<at::CallbackHandle> callback_handle_ SPILLWAY_GUARDED_BY(callback_mutex_);

  /// The threads that are in an operator.
  std::atomic<int> running_count_ = 0;
  std::atomic<bool> is_excluding_operators_ = false;
  Mutex idle_mutex_;
};

}  // namespace spillway::adapter
