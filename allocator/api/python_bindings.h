/* The private C functions that the Python package calls. It ships with the library and the adapter,
 * so they may change in any release. The package's prototypes are generated from this file. */
#ifndef SPILLWAY_PYTHON_BINDINGS_H
#define SPILLWAY_PYTHON_BINDINGS_H

/* NOLINTBEGIN(modernize-*,performance-enum-size): this header is C. */
#include "api/spillway.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- libspillway.so ---- */

void spillway_internal_log_warning(const char* summary, const char* detail);
/* Parses a size as SPILLWAY_CONF does. Returns 0 if `text` is not one. */
uint64_t spillway_internal_parse_size(const char* text);
bool spillway_internal_may_spill(void);
bool spillway_internal_is_named_movable(const char* optimizer_class);
/* Gives the adapter's handle from dlopen. */
spillway_status spillway_internal_get_adapter(void** handle);

spillway_status spillway_internal_get_host_budget(uint64_t* bytes);
/* Pins `size` bytes for GPU 0, runs the self-test, and unpins them. */
spillway_status spillway_internal_test_pinning(size_t size);
/* Gives the idle bytes, plus those by which the heap may still grow. */
spillway_status spillway_internal_get_available_bytes(int device, uint64_t* bytes);

/* The maxima over an interval that ended at `time_microseconds` since the epoch. */
typedef struct spillway_usage_sample {
  uint64_t time_microseconds;
  uint64_t live_bytes;
  uint64_t reserved_bytes;
  uint64_t host_bytes;
} spillway_usage_sample;

/* A physical handle at its current address. */
typedef struct spillway_mapping {
  uint64_t address;
  uint64_t size;
} spillway_mapping;

/* These two write up to `capacity` items in order, and return how many there are in all. */
size_t spillway_internal_get_usage_samples(int device, spillway_usage_sample* samples,
                                           size_t capacity);
size_t spillway_internal_get_mappings(int device, spillway_mapping* mappings, size_t capacity);

/* What the program is doing when it runs out of memory. */
typedef enum spillway_training_phase {
  SPILLWAY_PHASE_NOT_TRAINING,
  SPILLWAY_PHASE_FIRST_ITERATION,
  SPILLWAY_PHASE_LATER_ITERATION,
  SPILLWAY_PHASE_FIRST_UPDATE,
  SPILLWAY_PHASE_LATER_UPDATE,
  SPILLWAY_PHASE_SAVING
} spillway_training_phase;

typedef struct spillway_oom_context {
  /* A spillway_training_phase. */
  uint64_t phase;
  /* On the device. */
  uint64_t optimizer_state_bytes;
} spillway_oom_context;

/* The Python callable `function(device, address)` fills the spillway_oom_context at `address`. */
void spillway_internal_set_oom_context_provider(void* function);
/* A pressure callback that calls the Python callable which is its user data. */
void spillway_internal_call_python_pressure_callback(int device, size_t shortfall, void* function);
/* Calls a Python callable with no arguments. The main thread raises any exception from it. */
void spillway_internal_call_python(void* function);

/* Returns a bit for each device. */
uint64_t spillway_internal_get_spilling_devices(void);
/* Whether the device will not spill until spillway_internal_record_model is called. */
bool spillway_internal_needs_model(int device);
spillway_status spillway_internal_record_model(int device);
bool spillway_internal_has_graphs(int device);
/* Whether any thread is handling a request that did not fit on the device. */
bool spillway_internal_is_handling_oom(int device);
/* Whether every stream that can reach the device's memory finished its work within the timeout. */
bool spillway_internal_synchronize(int device, uint32_t timeout_milliseconds);

/* ---- The adapter. Tensors, types and `prepare` are PyObjects. ---- */

/* The snapshot of the pool {SPILLWAY_PEAK_SNAPSHOT_POOL_ID, device} has the events that lead back
 * to the device's peak. It is empty if no peak has come near to leaving the history. */
#define SPILLWAY_PEAK_SNAPSHOT_POOL_ID 0x4000000000000000ULL

#pragma GCC visibility push(default)

/* Call these with the GIL held, all but spillway_adapter_replay. */

/* Replaces the function pointer at `slot`. Returns false if there is no hook called `name`. */
bool spillway_adapter_install_hook(const char* name, void** slot, void* tensor_type);
/* Call once every hook is installed. When paging starts, the Python callable `prepare` must track
 * the tensors that the hooks missed, and then call spillway_adapter_confirm_monitoring. */
void spillway_adapter_enable_paging(void* parameter_type, void* prepare);
/* Records that every operator that began before paging has launched its kernels. */
void spillway_adapter_confirm_monitoring(void);
void spillway_adapter_track_tensor(void* tensor);
/* Whether a tracked torch.nn.Parameter is on the device. */
bool spillway_adapter_has_parameter(int device);
/* Records the user's promise that no code keeps the tensor's address. */
void spillway_adapter_trust_tensor(void* tensor, bool is_last_resort);
void spillway_adapter_mark_optimizer_state(void* tensor);
/* Call between operators. It finds the tensors that may move now. */
void spillway_adapter_scan_tensors(void);
/* Calls `function(NULL)` and returns true, unless an operator may be running. */
bool spillway_adapter_call_between_operators(void (*function)(void*));

/* Blocks and streams are numbered from 0. `bytes` is 0 for a free, and for the end of a step. */
typedef struct spillway_replay_event {
  uint64_t bytes;
  uint32_t block;
  uint32_t stream;
} spillway_replay_event;

/* The `block` of the event that ends a step. */
#define SPILLWAY_REPLAY_END_OF_STEP 0xFFFFFFFFU

/* Replays events through the current allocator. `launch(stream, NULL, 0)` follows each allocation,
 * and `end_step()` each step; either may be null. Returns the number of allocator calls, or 0 if
 * the GPU is too small, or -1. */
int64_t spillway_adapter_replay(const spillway_replay_event* events, size_t count,
                                int (*launch)(struct CUstream_st*, const void*, size_t),
                                void (*end_step)(void));

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size) */

#endif
