// Records the memory history of both Spillway and the native allocator, and passes Spillway's
// events to PyTorch's trace trackers.
#pragma once

#include <atomic>
#include <bitset>
#include <unordered_map>
#include <vector>

#include "base/spin_lock.h"
#include "base/thread_annotations.h"
#include "torch/trace_buffer.h"

namespace spillway::adapter {

using caching::RecordContext;

/// Lock order: either allocator's lock, then `mutex_`. The GIL is never acquired under `mutex_`.
class History {
 public:
  struct Settings {
    bool enabled = false;
    size_t max_entries = 1;
    RecordContext when = RecordContext::NEVER;
    std::bitset<32> skipped_actions;
  };

  /// Gathers the calling thread's stack trace if `Settings::when` is at least `level`, and attaches
  /// it to the events that the thread records during this object's lifetime.
  class ContextScope {
   public:
    C10_ALWAYS_INLINE ContextScope(const History& history, RecordContext level) {
      if (const auto gather_context = history.gather_context_.load()) {
        if (history.when_ >= level) context_ = gather_context();
        outer_context_ = std::exchange(thread_state.context, &context_);
      }
    }
    ContextScope(const ContextScope&) = delete;
    ContextScope& operator=(const ContextScope&) = delete;
    C10_ALWAYS_INLINE ~ContextScope() {
      if (outer_context_) thread_state.context = *outer_context_;
    }

   private:
    GatheredContextPtr context_;
    std::optional<const GatheredContextPtr*> outer_context_;
  };

  /// Attaches `context` to the calling thread's events, until it is called with null. These calls
  /// do not nest.
  static void override_context(const GatheredContextPtr* context) {
    thread_local const GatheredContextPtr* outer_context = nullptr;
    if (context != nullptr) outer_context = thread_state.context;
    thread_state.context = context != nullptr ? context : outer_context;
  }

  void apply_settings(const Settings& settings, caching::CreateContextFn gather_context,
                      bool clear) {
    const ScopedLock lock(mutex_);
    if (!clock_) clock_.emplace();
    buffers_.resize(c10::cuda::device_count());
    for (TraceBuffer& buffer : buffers_) {
      if (clear || !settings.enabled || !settings_.enabled) buffer = {};
      buffer.set_capacity(settings.max_entries);
    }
    if (!settings.enabled) allocation_contexts_.clear();
    settings_ = settings;
    when_ = settings.enabled ? settings.when : RecordContext::NEVER;
    gather_context_ = when_ != RecordContext::NEVER ? gather_context : nullptr;
  }

  void add_tracker(caching::AllocatorTraceTracker tracker) {
    const ScopedLock lock(mutex_);
    trackers_.push_back(std::move(tracker));
  }

  bool is_enabled() {
    const ScopedLock lock(mutex_);
    return settings_.enabled;
  }
  bool needs_events() {
    const ScopedLock lock(mutex_);
    return settings_.enabled || !trackers_.empty();
  }

  // These three set the labels of the calling thread's later entries.

  static void set_user_metadata(const std::string& metadata) {
    update_labels([&](TraceEntry& labels) { labels.user_metadata_ = metadata; });
  }
  static void push_compile_context(const std::string& compile_context) {
    get_thread_labels().compile_contexts.push_back(compile_context);
    update_labels([&](TraceEntry& labels) { labels.compile_context_ = compile_context; });
  }
  static void pop_compile_context() {
    std::vector<std::string>& stack = get_thread_labels().compile_contexts;
    if (!stack.empty()) stack.pop_back();
    update_labels([&](TraceEntry& labels) {
      labels.compile_context_ = stack.empty() ? CompactTraceEntry::kNoCompileContext : stack.back();
    });
  }

  /// Records an event of Spillway's, and notifies the trackers.
  [[gnu::flatten]] void record_event(TraceEntry::Action action, int device, std::uintptr_t address,
                                     size_t size, void* stream, bool completes_free = false) {
    // In a shared library, each access to thread-local storage is a function call.
    const ThreadState state =
        gather_context_.load() != nullptr || has_labels ? thread_state : ThreadState{};
    CompactTraceEntry entry{.action = action,
                            .completes_free = completes_free,
                            .address = address,
                            .size = size,
                            .stream = stream,
                            .time = c10::getApproximateTime(),
                            .context = state.context != nullptr ? *state.context : nullptr,
                            .labels = state.labels != nullptr ? state.labels->fields : nullptr};
    const ScopedLock lock(mutex_);
    update_allocation_context(entry);
    if (when_ < RecordContext::ALLOC) entry.context = nullptr;
    for (const auto& tracker : trackers_) entry.for_each_trace_entry(device, std::cref(tracker));
    append_entry(device, std::move(entry));
  }

  /// Records an event of the native allocator's, which notifies the trackers itself.
  void record_native_event(const TraceEntry& entry) {
    // The adapter records these two itself, because they concern both allocators.
    if (entry.action_ == TraceEntry::OOM || entry.action_ == TraceEntry::SNAPSHOT) return;
    const ScopedLock lock(mutex_);
    if (!settings_.enabled) return;
    append_entry(entry.device_, {.action = entry.action_,
                                 .address = entry.addr_,
                                 .size = entry.size_,
                                 .stream = entry.stream_,
                                 .time = entry.time_.approx_t_,
                                 .context = entry.context_,
                                 .labels = std::make_shared<TraceEntry>(entry)});
  }

  /// Returns the stack trace that allocated a live block of Spillway's, or null if none was
  /// gathered.
  GatheredContextPtr get_allocation_context(std::uintptr_t block) {
    const ScopedLock lock(mutex_);
    const auto found = allocation_contexts_.find(block);
    return found != allocation_contexts_.end() ? found->second : nullptr;
  }

  /// Returns the entries oldest first, with times in microseconds of Unix time.
  std::vector<TraceEntry> get_trace(int device, bool only_since_peak = false) {
    const ScopedLock lock(mutex_);
    if (!clock_) return {};
    TraceBuffer& buffer = buffers_[device];
    auto trace = buffer.get_latest_entries(
        device, only_since_peak ? buffer.get_events_since_peak() : SIZE_MAX);
    const auto to_nanoseconds = clock_->makeConverter();
    for (TraceEntry& entry : trace) entry.time_.t_ = to_nanoseconds(entry.time_.approx_t_) / 1000;
    return trace;
  }

  /// Returns and clears the bit mask of devices whose peak will soon be overwritten in the history.
  std::uint64_t take_expiring_peaks() {
    return expiring_peaks_.load(std::memory_order_relaxed) == 0 ? 0 : expiring_peaks_.exchange(0);
  }

 private:
  struct Labels {
    std::shared_ptr<const TraceEntry> fields;
    std::vector<std::string> compile_contexts;
  };

  /// It has no destructor, since a thread's last destructors may still free tensors.
  struct ThreadState {
    const GatheredContextPtr* context;
    const Labels* labels;
  };
  static inline thread_local ThreadState thread_state{};
  static inline std::atomic<bool> has_labels = false;

  static Labels& get_thread_labels() {
    struct OwnedLabels : Labels {
      ~OwnedLabels() { thread_state.labels = nullptr; }
    };
    thread_local OwnedLabels labels;
    thread_state.labels = &labels;
    has_labels = true;
    return labels;
  }

  static void update_labels(const auto& modify) {
    auto& fields = get_thread_labels().fields;
    auto new_fields =
        std::make_shared<TraceEntry>(fields ? *fields : CompactTraceEntry::make_default());
    modify(*new_fields);
    fields = std::move(new_fields);
  }

  /// Saves the context of an allocation, and copies it to the block's free events that have none.
  void update_allocation_context(CompactTraceEntry& entry) SPILLWAY_REQUIRES(mutex_) {
    if (entry.action == TraceEntry::ALLOC && entry.context) {
      allocation_contexts_[entry.address] = entry.context;
    }
    const bool completes_free = entry.completes_free || entry.action == TraceEntry::FREE_COMPLETED;
    if (allocation_contexts_.empty() ||
        (!completes_free && entry.action != TraceEntry::FREE_REQUESTED)) {
      return;
    }
    const auto found = allocation_contexts_.find(entry.address);
    if (found == allocation_contexts_.end()) return;
    if (!entry.context) entry.context = found->second;
    if (completes_free) allocation_contexts_.erase(found);
  }

  void append_entry(int device, CompactTraceEntry&& entry) SPILLWAY_REQUIRES(mutex_) {
    if (settings_.skipped_actions[TraceEntry::FREE_COMPLETED]) entry.completes_free = false;
    if (settings_.skipped_actions[entry.action]) {
      if (!std::exchange(entry.completes_free, false)) return;
      entry.action = TraceEntry::FREE_COMPLETED;
    }
    if (settings_.enabled && buffers_[device].append_entry(std::move(entry))) {
      expiring_peaks_ |= std::uint64_t{1} << static_cast<unsigned>(device);
    }
  }

  std::atomic<std::uint64_t> expiring_peaks_ = 0;
  std::atomic<caching::CreateContextFn> gather_context_ = nullptr;
  std::atomic<RecordContext> when_ = RecordContext::NEVER;

  SpinLock mutex_;
  Settings settings_ SPILLWAY_GUARDED_BY(mutex_);
  std::optional<c10::ApproximateClockToUnixTimeConverter> clock_ SPILLWAY_GUARDED_BY(mutex_);
  std::vector<TraceBuffer> buffers_ SPILLWAY_GUARDED_BY(mutex_);
  std::unordered_map<std::uintptr_t, GatheredContextPtr> allocation_contexts_
      SPILLWAY_GUARDED_BY(mutex_);
  std::vector<caching::AllocatorTraceTracker> trackers_ SPILLWAY_GUARDED_BY(mutex_);
};

}  // namespace spillway::adapter
