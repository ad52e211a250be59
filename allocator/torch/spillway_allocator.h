// Implements PyTorch's CUDAAllocator interface. It routes each request to Spillway's heap or to the
// native allocator, and forwards everything else to a member.
#pragma once

#include <c10/util/ScopeExit.h>
#include <c10/util/env.h>
#include <torch/headeronly/version.h>

#include <atomic>
#include <cstdlib>
#include <mutex>

#include "torch/access_monitor.h"
#include "torch/code_location.h"
#include "torch/device_stats.h"
#include "torch/history.h"
#include "torch/ipc.h"
#include "torch/memory_copy.h"
#include "torch/native_delegate.h"
#include "torch/oom_handler_search.h"
#include "torch/oom_observers.h"
#include "torch/pluggable_inspector.h"
#include "torch/private_pools.h"
#include "torch/profiler.h"
#include "torch/snapshot_builder.h"

namespace spillway::adapter {

/// Updates two registries: `torch.cuda` reads the first, and `torch.accelerator` the second.
inline void set_current_allocator(caching::CUDAAllocator* allocator) {
  caching::allocator.store(allocator);
  c10::SetAllocator(c10::kCUDA, allocator, UINT8_MAX);
}

/// A process creates at most one, and never destroys it. versions.h adds the overrides that only
/// some PyTorch releases declare.
class SpillwayAllocator : public caching::CUDAAllocator {
 public:
  explicit SpillwayAllocator(CUDAAllocator& native) : native_(native) {
    // PyTorch asserts that `backend:native` in its settings is the current allocator's name.
    caching::CUDAAllocatorConfig::instance();
    auto& parser_hook = c10::CachingAllocator::AcceleratorAllocatorConfig::getConfigParserHook();
    parser_hook = [this, previous_hook = parser_hook](const std::string& settings) {
      is_parsing_settings = true;
      const auto guard = c10::make_scope_exit([] { is_parsing_settings = false; });
      if (previous_hook) previous_hook(settings);
      apply_settings();
      apply_expandable_segments(settings);
    };
    // The program may have changed the settings before it started CUDA.
    const std::string last_settings = c10::CachingAllocator::getAllocatorSettings();
    if (last_settings != c10::utils::get_env("PYTORCH_ALLOC_CONF") &&
        last_settings != c10::utils::get_env("PYTORCH_CUDA_ALLOC_CONF")) {
      apply_expandable_segments(last_settings);
    }
    StorageBuffers::initialize(&deallocate, history_);
    instance = this;
  }

  /// Returns null if none has been created.
  static SpillwayAllocator* get_instance() { return instance; }

  std::string name() override {
    return has_fallen_back_ || is_parsing_settings ? "native" : "spillway";
  }
  bool initialized() override { return is_initialized_; }

  /// PyTorch calls this as it initializes CUDA. The driver must not be called earlier.
  void init(int device_count) override {
    native_.init(device_count);
    const spillway_status status = spillway_start();
    if (status == SPILLWAY_UNAVAILABLE) {
      spillway_internal_log_fallback(spillway_last_error());
      set_current_allocator(&native_);
      return;
    }
    check_status(status);
    const double fraction = caching::CUDAAllocatorConfig::per_process_memory_fraction();
    for (int device = 0; device < device_count; ++device) {
      check_status(spillway_set_memory_fraction(device, fraction));
    }
    if (is_initialized_.exchange(true)) return;
    apply_settings();
    check_status(spillway_add_pressure_callback(release_unused_pools, nullptr));
    check_status(spillway_internal_set_oom_handler_probe(OomHandlerSearch::caller_handles_oom));
    // Otherwise NCCL registers, by address, each buffer that it uses during a capture.
    setenv("NCCL_GRAPH_REGISTER", "0", 0);
    spillway_internal_log_activation(TORCH_VERSION);
  }

  // ---- Blocks ----

  c10::DataPtr allocate(size_t size) override {
    if (C10_UNLIKELY(!is_caching_)) return native_.allocate(size);
    const spillway_stream stream = get_current_stream();
    void* const block = allocate_on_stream(stream, size);
    return {block, block, &deallocate, to_cuda_device(stream.device)};
  }

  void* raw_alloc(size_t size) override {
    return is_caching_ ? allocate_on_stream(get_current_stream(), size) : native_.raw_alloc(size);
  }

  void* raw_alloc_with_stream(size_t size, cudaStream_t handle) override {
    if (!is_caching_) return native_.raw_alloc_with_stream(size, handle);
    const spillway_stream current = get_current_stream();
    const bool lasting = current.lasting && current.handle == handle;
    return allocate_on_stream({.handle = handle, .device = current.device, .lasting = lasting},
                              size);
  }

  static void deallocate(void* block) {
    if (C10_UNLIKELY(is_slow_path_needed() || profiler::is_enabled())) {
      instance->deallocate_slow(block);
    } else {
      check_status(spillway_deallocate(block));
    }
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override {
    return is_caching_ ? &deallocate : native_.raw_deleter();
  }
  void raw_delete(void* block) override {
    const bool is_uncached = !is_caching_ && !spillway_internal_owns_pointer(block) &&
                             !native_delegate_.owns_block(block);
    is_uncached ? native_.raw_delete(block) : deallocate(block);
  }

  /// With caching disabled, the native allocator calls cudaMalloc for each block.
  void enable(bool enabled) override { native_.enable(is_caching_ = enabled); }
  [[nodiscard]] bool isEnabled() const override { return is_caching_; }

  using CUDAAllocator::recordStream;
  void recordStream(const c10::DataPtr& block, c10::cuda::CUDAStream stream) override {
    if (StorageBuffers::is_paged(block)) {
      // The heap ignores a block's own stream, which a later move could change.
      StorageBuffers::pin(block);
    } else if (block.get_deleter() != &deallocate) {
      return;  // external memory, such as a DLPack import
    }
    if (native_delegate_.owns_block(block.get())) {
      native_delegate_.record_stream(block, stream);
    } else {
      check_status(spillway_record_stream(block.get(), to_spillway_stream(stream)));
    }
  }

  void* getBaseAllocation(void* block, size_t* size) override {
    if (native_delegate_.owns_block(block)) return native_.getBaseAllocation(block, size);
    const size_t block_size = describe_block(block).size;
    if (size != nullptr) *size = block_size;
    return block;
  }

  void emptyCache(c10::MempoolId_t pool) override {
    if (!is_initialized_) return;
    if (pool == c10::MempoolId_t{} && !pools_.is_capturing()) {
      const History::ContextScope context_scope(history_, RecordContext::ALL);
      check_status(spillway_empty_cache());
    }
    if (use_slow_path || pool != c10::MempoolId_t{}) native_delegate_.empty_cache(pool);
  }

  // ---- Copies, peer access and IPC ----

  void copy_data(void* destination, const void* source, std::size_t size) const override {
    C10_CUDA_CHECK(cudaMemcpyAsync(destination, source, size, cudaMemcpyDefault,
                                   c10::cuda::getCurrentCUDAStream()));
  }

  cudaError_t memcpyAsync(void* destination, int destination_device, const void* source,
                          int source_device, size_t size, cudaStream_t stream,
                          bool has_peer_access) override {
    return copy_memory_async(destination, destination_device, source, source_device, size, stream,
                             has_peer_access);
  }

  void enablePeerAccess(c10::DeviceIndex device, c10::DeviceIndex owner_device) override {
    // This calls cudaDeviceEnablePeerAccess, which does not cover Spillway's mappings.
    native_.enablePeerAccess(device, owner_device);
    check_status(spillway_share(owner_device, device));
  }

  caching::ShareableHandle shareIpcHandle(void* block) override {
    if (!spillway_internal_owns_pointer(block) || native_delegate_.owns_block(block)) {
      return native_.shareIpcHandle(block);
    }
    caching::ShareableHandle handle = ipc::export_block(block);
    has_exported_ = use_slow_path = true;
    return handle;
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    return ipc::is_spillway_handle(handle) ? ipc::import_block(handle)
                                           : native_.getIpcDevPtr(std::move(handle));
  }

  // ---- Limits and statistics ----

  double getMemoryFraction(c10::DeviceIndex device) override {
    double fraction = 1;
    check_status(spillway_get_memory_fraction(device, &fraction));
    return fraction;
  }
  void setMemoryFraction(double fraction, c10::DeviceIndex device) override {
    check_status(spillway_set_memory_fraction(device, fraction));
  }

  /// cuDNN's benchmark uses `largest_block` as the upper limit of its workspace size.
  void cacheInfo(c10::DeviceIndex device, size_t* largest_block) override {
    if (is_native_request(get_current_stream())) {
      native_.cacheInfo(device, largest_block);
      return;
    }
    std::uint64_t available_bytes = 0;
    check_status(spillway_internal_get_available_bytes(device, &available_bytes));
    *largest_block = std::max<size_t>(*largest_block, available_bytes);
  }

  DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    DeviceStats stats = get_combined_stats(native_, device);
    stats.num_ooms = oom_observers_.get_event_count(device);
    return stats;
  }
  void resetPeakStats(c10::DeviceIndex device) override {
    native_.resetPeakStats(device);
    check_status(spillway_reset_peaks(device));
  }
  void resetAccumulatedStats(c10::DeviceIndex device) override {
    native_.resetAccumulatedStats(device);
    oom_observers_.reset_event_count(device);
    check_status(spillway_reset_totals(device));
  }

  // ---- Private pools ----

  void createOrIncrefPool(c10::DeviceIndex device, c10::MempoolId_t pool,
                          std::shared_ptr<CUDAAllocator> allocator) override {
    // If the pool allocated its segments from Spillway, they would be counted twice.
    if (allocator && PluggableInspector::uses_spillway_malloc(*allocator)) allocator = nullptr;
    pools_.retain_pool({device, pool}, allocator);
  }
  void beginAllocateToPool(c10::DeviceIndex device, c10::MempoolId_t pool,
                           PrivatePools::Filter filter) override {
    use_slow_path = true;
    pools_.begin_scope({device, pool}, filter);
  }
  void endAllocateToPool(c10::DeviceIndex device, c10::MempoolId_t pool) override {
    pools_.end_scope({device, pool});
  }
  void releasePool(c10::DeviceIndex device, c10::MempoolId_t pool) override {
    pools_.release_pool({device, pool});
  }
  void setUseOnOOM(c10::DeviceIndex device, c10::MempoolId_t pool, bool use_on_oom) override {
    pools_.set_use_on_oom({device, pool}, use_on_oom);
  }
  void setNoSplit(c10::DeviceIndex device, c10::MempoolId_t pool) override {
    pools_.set_no_split({device, pool});
  }
  int getPoolUseCount(c10::DeviceIndex device, c10::MempoolId_t pool) override {
    return native_.getPoolUseCount(device, pool);
  }
  bool checkPoolLiveAllocations(c10::DeviceIndex device, c10::MempoolId_t pool,
                                const std::unordered_set<void*>& expected) override {
    return native_.checkPoolLiveAllocations(device, pool, expected);
  }
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(
      c10::DeviceIndex device) override {
    return native_.getExpandableSegmentSizes(device);
  }

  std::shared_ptr<caching::AllocatorState> getCheckpointState(c10::DeviceIndex device,
                                                              c10::MempoolId_t pool) override {
    return native_.getCheckpointState(device, pool);
  }
  caching::CheckpointDelta setCheckpointPoolState(
      c10::DeviceIndex device, std::shared_ptr<caching::AllocatorState> state) override {
    caching::CheckpointDelta delta = native_.setCheckpointPoolState(device, std::move(state));
    for (const void* block : delta.ptrs_freed) native_delegate_.unregister_block(block);
    for (c10::DataPtr& block : delta.dataptrs_allocd) {
      native_delegate_.register_data_ptr(block, raw_deleter());
    }
    publish_native_stats(native_, device);
    return delta;
  }

  // ---- History, snapshots and observers ----

  bool isHistoryEnabled() override { return history_.is_enabled(); }

  void recordHistory(bool enabled, caching::CreateContextFn gather_context, size_t max_entries,
                     RecordContext when, bool clear,
                     const std::vector<std::string>& skipped_actions) override {
    native_.recordHistory(enabled, gather_context, max_entries, when, clear, skipped_actions);
    std::call_once(native_tracker_attached_, [this] {
      native_.attachAllocatorTraceTracker(
          [this](const TraceEntry& entry) { history_.record_native_event(entry); });
    });
    History::Settings settings{.enabled = enabled, .max_entries = max_entries, .when = when};
    for (const std::string& action : skipped_actions) {
      settings.skipped_actions.set(c10::CachingDeviceAllocator::parseTraceEntryAction(action));
    }
    history_.apply_settings(settings, gather_context, clear);
    if (clear || !enabled) snapshots_.clear_peaks();
    update_trace_listener();
  }

  /// Spillway emits no SEGMENT_ALLOC, because NCCL's trackers would register the segment by
  /// address.
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    native_.attachAllocatorTraceTracker(tracker);
    // The trackers in libtorch_cuda.so are NCCL's. They handle only segment events, so they need
    // not force the slow path.
    const auto* const function = tracker.target<void (*)(const TraceEntry&)>();
    if (function != nullptr && CodeLocation(reinterpret_cast<const void*>(*function))
                                   .library.ends_with("libtorch_cuda.so")) {
      return;
    }
    history_.add_tracker(std::move(tracker));
    update_trace_listener();
  }

  /// Never inlined, so that the return address identifies the caller.
  C10_NOINLINE caching::SnapshotInfo snapshot(c10::MempoolId_t pool, bool include_traces) override {
    return snapshots_.build_snapshot(pool, include_traces, __builtin_return_address(0));
  }

  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& metadata) override {
    native_.recordAnnotation(metadata);
  }
  void pushCompileContext(std::string& compile_context) override {
    native_.pushCompileContext(compile_context);
    if (isHistoryEnabled()) History::push_compile_context(compile_context);
  }
  void popCompileContext() override {
    native_.popCompileContext();
    if (isHistoryEnabled()) History::pop_compile_context();
  }
  std::string getUserMetadata() override { return native_.getUserMetadata(); }
  void setUserMetadata(const std::string& metadata) override {
    native_.setUserMetadata(metadata);
    History::set_user_metadata(metadata);
  }

  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    oom_observers_.attach_observer(std::move(observer));
  }

 private:
  friend class VersionedAllocator;

  /// Called when CUDA is initialized, and whenever PyTorch's allocator settings change.
  virtual void apply_settings() {}
  /// Throws c10::OutOfMemoryError if PyTorch's settings reject a request that Spillway would serve.
  virtual void check_rejection(spillway_stream /*stream*/, size_t /*size*/) {}

  /// A program disables `expandable_segments` at run time to get memory from cudaMalloc, which is
  /// the only kind that cudaIpcGetMemHandle accepts.
  void apply_expandable_segments(const std::string& settings) {
    if (settings.find("expandable_segments") == std::string::npos) return;
    prefers_cuda_malloc_ =
        !c10::CachingAllocator::AcceleratorAllocatorConfig::use_expandable_segments();
    if (!prefers_cuda_malloc_) return;
    use_slow_path = true;
    static std::once_flag warned;
    std::call_once(warned, spillway_internal_log_warning,
                   "the program turned expandable_segments off",
                   "until it sets expandable_segments:True, new tensors come from cudaMalloc, and "
                   "cannot move");
  }

  static bool is_slow_path_needed() {
    return use_slow_path.load(std::memory_order_relaxed) || AccessMonitor::is_enabled();
  }

  bool is_native_request(spillway_stream stream) {
    return has_fallen_back_ || pools_.has_active_pool(stream);
  }

  void* allocate_on_stream(spillway_stream stream, size_t size) {
    if (C10_UNLIKELY(is_slow_path_needed())) return allocate_slow(stream, size);
    void* block = nullptr;
    const spillway_status status = spillway_allocate(size, stream, &block);
    return finish_allocation(status, block, stream, size);
  }

  void* finish_allocation(spillway_status status, void* block, spillway_stream stream,
                          size_t size) {
    if (C10_UNLIKELY(status != SPILLWAY_OK)) return handle_allocation_failure(status, stream, size);
    if (C10_UNLIKELY(profiler::is_enabled()) && block != nullptr) {
      profiler::report_block(block, describe_block(block), /*is_allocation=*/true);
    }
    return block;
  }

  C10_NOINLINE void* allocate_slow(spillway_stream stream, size_t size) {
    if (size == 0) return nullptr;
    snapshots_.save_expiring_peaks();
    if (is_native_request(stream)) return allocate_native(stream, size);
    if (prefers_cuda_malloc_) {
      try {
        return native_delegate_.allocate(stream, size);
      } catch (const c10::OutOfMemoryError&) {  // NOLINT(bugprone-empty-catch): the heap may spill
      }
    }
    if (has_exported_ && !spillway_internal_has_cached_block(size, stream)) {
      // These free the exported blocks that other processes have released.
      auto& callbacks = *c10::FreeCudaMemoryCallbacksRegistry();
      for (const std::string& key : callbacks.Keys()) callbacks.Create(key)->Execute();
    }
    check_rejection(stream, size);
    const History::ContextScope context_scope(history_, RecordContext::STATE);
    void* block = nullptr;
    const spillway_status status = AccessMonitor::get_instance().allocate(stream, size, &block);
    return finish_allocation(status, block, stream, size);
  }

  void* allocate_native(spillway_stream stream, size_t size) {
    try {
      return native_delegate_.allocate(stream, size);
    } catch (const c10::OutOfMemoryError&) {
      const History::ContextScope context_scope(history_, RecordContext::STATE);
      record_oom(stream, size);
      throw;
    }
  }

  C10_NOINLINE void deallocate_slow(void* block) {
    // A forked child frees nothing: another thread may have held any of the locks at the fork.
    if (block == nullptr || !spillway_is_active() || native_delegate_.free_if_owned(block)) return;
    if (AccessMonitor::is_enabled())
      AccessMonitor::get_instance().get_buffers().forget_block(block);
    const bool is_profiling = profiler::is_enabled();
    const BlockDescription description = is_profiling ? describe_block(block) : BlockDescription{};
    const History::ContextScope context_scope(history_, RecordContext::ALL);
    check_status(spillway_deallocate(block));
    if (is_profiling) profiler::report_block(block, description, /*is_allocation=*/false);
    snapshots_.save_expiring_peaks();
  }

  /// Handles a `status` from spillway_allocate. Returns a block of the native allocator, or throws.
  C10_NOINLINE void* handle_allocation_failure(spillway_status status, spillway_stream stream,
                                               size_t size) {
    const std::string message = spillway_last_error();  // later calls may overwrite it
    if (status == SPILLWAY_UNAVAILABLE && spillway_is_active()) {
      spillway_internal_log_fallback(("the driver cannot map memory: " + message).c_str());
      has_fallen_back_ = use_slow_path = true;
      return allocate_native(stream, size);
    }
    TORCH_CHECK(status == SPILLWAY_OUT_OF_MEMORY, message);
    try {
      if (pools_.has_use_on_oom_pool(stream.device)) {
        use_slow_path = true;
        return native_delegate_.allocate(stream, size);
      }
    } catch (const c10::OutOfMemoryError&) {  // NOLINT(bugprone-empty-catch)
      // `message` has more detail than the native allocator's error.
    }
    profiler::report_oom(stream.device, size);
    record_oom(stream, size);
    C10_THROW_ERROR(OutOfMemoryError, message);
  }

  /// Call before an out-of-memory error from either allocator is thrown to the program.
  void record_oom(spillway_stream stream, size_t size) {
    const auto [free_bytes, total_bytes] = getMemoryInfo(to_cuda_device(stream.device).index());
    history_.record_event(TraceEntry::OOM, stream.device, free_bytes, size, stream.handle);
    oom_observers_.notify_observers(stream.device, size, total_bytes, free_bytes);
  }

  void update_trace_listener() {
    use_slow_path = true;
    check_status(
        spillway_internal_set_trace_listener(history_.needs_events() ? on_trace : nullptr));
  }

  /// An internal_api::TraceListener.
  static void on_trace(TraceAction action, int device, std::uintptr_t address, size_t size,
                       void* stream) noexcept {
    try {
      instance->history_.record_event(to_torch_action(action), device, address, size, stream,
                                      /*completes_free=*/action == TraceAction::kFree);
    } catch (const std::exception& error) {
      spillway_internal_log_warning("a trace tracker failed", error.what());
    }
  }

  /// A spillway_pressure_callback. Releases the memory of private pools whose use count is 0.
  static void release_unused_pools(int /*device*/, size_t /*shortfall*/, void* /*user*/) noexcept {
    try {
      if (use_slow_path && !instance->pools_.is_capturing()) {
        instance->native_delegate_.empty_cache({});
      }
    } catch (const std::exception& error) {
      spillway_internal_log_warning("releasing the memory of unused private pools failed",
                                    error.what());
    }
  }

  static inline SpillwayAllocator* instance = nullptr;
  /// Set permanently by the first use of any feature that the fast path does not handle.
  static inline std::atomic<bool> use_slow_path = false;
  static inline thread_local bool is_parsing_settings = false;

  std::atomic<bool> is_initialized_ = false;
  std::atomic<bool> is_caching_ = true;
  /// The driver cannot map memory, so the native allocator serves every new request.
  std::atomic<bool> has_fallen_back_ = false;
  /// A block of Spillway's has been exported to another process.
  std::atomic<bool> has_exported_ = false;
  std::atomic<bool> prefers_cuda_malloc_ = false;
  std::once_flag native_tracker_attached_;

  CUDAAllocator& native_;
  PrivatePools pools_{native_};
  NativeDelegate native_delegate_{native_, pools_};
  History history_;
  SnapshotBuilder snapshots_{native_, history_};
  OomObservers<caching::OutOfMemoryObserver> oom_observers_;
};

}  // namespace spillway::adapter
