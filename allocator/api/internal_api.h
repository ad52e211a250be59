// The private interface between libspillway.so and its adapter. They ship together, so it may
// change in any release. The adapter includes this file, so it is C++20.
#pragma once

#include <array>
#include <cstdint>

#include "api/python_bindings.h"
#include "api/spillway.h"
#include "base/paging_interface.h"
#include "base/stat_set.h"
#include "base/trace_action.h"

namespace spillway::internal_api {

struct Stat {
  std::int64_t current;
  std::int64_t peak;
  std::int64_t allocated;
  std::int64_t freed;
};

/// Indexed as PyTorch's StatType: both pools, the small pool, the large pool.
using StatsByPool = std::array<Stat, 3>;

struct DeviceStats : StatSet<StatsByPool> {
  std::int64_t retry_count;
  std::int64_t flush_count;
};

/// Called under the device heap's lock. It must not call the library, or throw.
using TraceListener = void(TraceAction action, int device, std::uintptr_t address, size_t size,
                           void* stream);

struct SpanInfo {
  std::uintptr_t address;
  size_t size;
  /// For a free span, that of the last block freed into it, as in PyTorch.
  size_t requested_size;
  bool is_large;
  bool is_live;
  bool is_pending_free;
};
/// Called as a TraceListener is.
using SpanVisitor = void(const SpanInfo& span, void* user);

/// Lets another process map a block.
using IpcHandle = std::array<char, 64>;
inline constexpr char kIpcHandleFirstByte = 0x7F;

/// Which current allocator the adapter may replace.
enum class ReplacePolicy : std::uint8_t {
  /// PyTorch's own allocator, or a CUDAPluggableAllocator that holds spillway_malloc.
  kAnyDefault,
  /// Only the latter: the program may be using spillway_malloc for a MemPool alone.
  kOurPluggable,
};

/// The adapter's entry point. Any status but SPILLWAY_OK sets `reason`. `earlier` is an allocator
/// that was current before, or null.
using Attach = spillway_status(ReplacePolicy policy, void* earlier, const char** reason);
inline constexpr const char* kAttachSymbol = "spillway_adapter_attach";

/// Returns whether the caller of the allocator catches an out-of-memory error. It must skip the
/// stack frames of the library, whose code lies from `library_begin` to `library_end`.
using OomHandlerProbe = bool(std::uintptr_t library_begin, std::uintptr_t library_end);

}  // namespace spillway::internal_api

extern "C" {
// ---- Statistics and history ----

spillway_status spillway_internal_get_stats(int device, spillway::internal_api::DeviceStats* stats);
/// Makes the `current` values of PyTorch's own allocator count in the statistics and the limit.
spillway_status spillway_internal_set_native_stats(
    int device, const spillway::internal_api::DeviceStats* stats);
spillway_status spillway_internal_set_trace_listener(
    spillway::internal_api::TraceListener* listener);
spillway_status spillway_internal_visit_spans(int device,
                                              spillway::internal_api::SpanVisitor* visit,
                                              void* user);

// ---- Blocks ----

bool spillway_internal_owns_pointer(const void* pointer);
/// Gives the stream on which a live block is reused once freed.
spillway_status spillway_internal_get_stream(const void* block, spillway_stream* stream);
/// Returns whether a request would be served from the cache.
bool spillway_internal_has_cached_block(size_t size, spillway_stream stream);
/// Records that code which may cache it has read a block's address. Ignores any other pointer.
void spillway_internal_expose_address(const void* block);
spillway_status spillway_internal_set_oom_handler_probe(
    spillway::internal_api::OomHandlerProbe* probe);

// ---- Paging ----

/// `client` is never destroyed.
spillway_status spillway_internal_attach_pager(int device, spillway::PagingClient* client,
                                               spillway::PagerInterface** interface);
/// As spillway_allocate, but it first evicts buffers. `size` is not 0.
spillway_status spillway_internal_allocate_with_paging(size_t size, spillway_stream stream,
                                                       void** block);

// ---- CUDA graphs ----

/// While `stream` is registered, the calling thread may capture a graph on it.
spillway_status spillway_internal_register_capture_stream(spillway_stream stream, bool registered);
/// Records that a graph may refer to the pages in use now, or else that no graph is left.
spillway_status spillway_internal_set_graph_referenced(int device, bool referenced);
/// No block that is live now, on any device, moves until the graph with `epoch` is removed.
spillway_status spillway_internal_add_graph(std::uint32_t* epoch);
spillway_status spillway_internal_remove_graph(std::uint32_t epoch);

// ---- IPC ----

/// `offset` is the block's, from the address that spillway_internal_import_block gives.
spillway_status spillway_internal_export_block(void* block,
                                               spillway::internal_api::IpcHandle* handle,
                                               ptrdiff_t* offset);
spillway_status spillway_internal_import_block(const spillway::internal_api::IpcHandle* handle,
                                               int device, void** pages);
spillway_status spillway_internal_release_import(void* pages, int device);

// ---- The log. Each of these logs once in a process. ----

/// Also installs the Python package's hooks.
void spillway_internal_log_activation(const char* torch_version);
void spillway_internal_log_fallback(const char* reason);
}
