/* The C interface of libspillway.so. Any thread may call any function. See docs/interfaces.md. */
#ifndef SPILLWAY_H
#define SPILLWAY_H

/* NOLINTBEGIN(modernize-*,performance-enum-size): this header is C. */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum spillway_status {
  SPILLWAY_OK = 0,
  SPILLWAY_OUT_OF_MEMORY = 1,
  /* A bad pointer, device, fraction or setting. */
  SPILLWAY_INVALID_ARGUMENT = 2,
  /* Spillway cannot serve this process. */
  SPILLWAY_UNAVAILABLE = 3,
  /* PyTorch has already started CUDA with another allocator. */
  SPILLWAY_TOO_LATE = 4,
  /* A driver call failed, or another error occurred. Nothing was lost, and the call may be tried
     again. */
  SPILLWAY_FAILED = 5
} spillway_status;

/* The message of this thread's last failure. It is valid until the next one. */
const char* spillway_last_error(void);

/* Whether SPILLWAY_CONF is valid. It is read once in a process. */
spillway_status spillway_check_settings(void);

/* ---- Statistics ---- */

typedef struct spillway_stats {
  /* Always the sum of the five that follow. */
  uint64_t reserved_bytes;
  uint64_t live_bytes;     /* requested and not yet freed */
  uint64_t rounding_bytes; /* up to multiples of 512 */
  uint64_t stranded_bytes; /* free, in physical handles that also hold a block */
  uint64_t waiting_bytes;  /* freed, but a stream may still use it */
  uint64_t idle_bytes;     /* in physical handles that are entirely free */
  uint64_t peak_reserved_bytes;
  uint64_t peak_live_bytes;
  uint64_t misses;      /* requests that no free range of their stream could serve */
  uint64_t pages_moved; /* of 2 MiB */
  uint64_t driver_calls;
  /* The fields above are the device's alone. */
  uint64_t host_bytes; /* live in pinned host memory */
  uint64_t peak_host_bytes;
  uint64_t pinned_bytes; /* live there or idle */
  /* Of host_bytes: blocks that outlived a whole iteration, and cannot move. */
  uint64_t stuck_host_bytes;
  uint64_t overflowed_bytes; /* all blocks that overflowed to the host */
  uint64_t moved_to_host_bytes;
  uint64_t moved_to_device_bytes;
  /* Of reserved_bytes: what PyTorch's own allocator holds for CUDA graphs and MemPools. */
  uint64_t private_pool_bytes;
  /* The GPU time spent waiting for transfers, or in kernels that used host memory. */
  uint64_t stall_microseconds;
} spillway_stats;

/* Whether the allocator has started in this process. */
bool spillway_is_active(void);

/* Pass sizeof(spillway_stats) as `size`: later releases may add fields at the end. Gives zeros if
 * Spillway is not active, and never starts CUDA. */
spillway_status spillway_get_stats(int device, spillway_stats* stats, size_t size);
spillway_status spillway_reset_peaks(int device);
spillway_status spillway_reset_totals(int device);

/* ---- Memory ---- */

typedef struct spillway_stream {
  void* handle; /* a cudaStream_t */
  int device;
  /* A promise that the stream is never destroyed. Without it, other streams get this one's freed
   * memory only once the whole device has finished the work queued before the free. */
  bool lasting;
} spillway_stream;

/* Reads SPILLWAY_CONF and checks the driver. The functions below call it if necessary. */
spillway_status spillway_start(void);

/* The block is for use in the order of `stream`. A size of 0 gives a null pointer. */
spillway_status spillway_allocate(size_t size, spillway_stream stream, void** block);
spillway_status spillway_deallocate(void* block);
/* Once freed, the block is not reused until the work then queued on `stream` has finished. */
spillway_status spillway_record_stream(void* block, spillway_stream stream);
/* The rounded size and the device of a live block. */
spillway_status spillway_describe(const void* block, size_t* size, int* device);
/* Releases every device's idle memory to the driver. */
spillway_status spillway_empty_cache(void);
/* Lets `peer` read and write all of Spillway's memory on `device`. */
spillway_status spillway_share(int device, int peer);
spillway_status spillway_set_memory_fraction(int device, double fraction);
spillway_status spillway_get_memory_fraction(int device, double* fraction);

/* ---- Pressure and spill: see docs/spill.md ---- */

/* Called when a request does not fit on a device, before it overflows or fails, on the requesting
 * thread and outside all of Spillway's locks. It may free memory, and the request is then tried
 * again. An exception from it is dropped. It must not rebalance: the running operation may hold
 * any block's address. */
typedef void spillway_pressure_callback(int device, size_t shortfall, void* user);
spillway_status spillway_add_pressure_callback(spillway_pressure_callback* callback, void* user);
/* A call that another thread has begun may still be running afterwards. */
spillway_status spillway_remove_pressure_callback(spillway_pressure_callback* callback, void* user);

/* Called by spillway_rebalance for a block that should move to or from the host. It either calls
 * spillway_move and replaces every pointer to the block, or declines by doing nothing. */
typedef void spillway_mover(void* block, void* user);

/* The block must be used only in the order of `stream`, which must outlive it. Blocks of last
 * resort leave the device after all others. A mark follows its block, and ends with it. */
spillway_status spillway_mark_spillable(void* block, spillway_stream stream, bool last_resort,
                                        spillway_mover* mover, void* user);
/* Overrides any other mark, earlier or later. */
spillway_status spillway_mark_immovable(void* block);

typedef struct spillway_balance {
  /* While false, rebalancing has nothing to do until the next pressure callback. */
  bool spilling;
  /* By how much the iteration overflowed beyond what moving every spillable block would resolve. */
  uint64_t incurable_bytes;
} spillway_balance;

/* Moves just enough spillable blocks to the host for the recent peak to fit. Call it between
 * operations. Blocks return only at the end of an iteration. */
spillway_status spillway_rebalance(int device, bool iteration_ended, spillway_balance* balance);
/* Queues a copy of a spillable block to the other memory, frees it, and gives the new address. On
 * failure the block is unchanged. */
spillway_status spillway_move(void** block);
bool spillway_is_on_host(const void* pointer);

/* Under spill:auto, blocks may overflow only after this call. In Python, a model implies it. */
spillway_status spillway_begin_training(void);
/* While held, nothing overflows. */
spillway_status spillway_hold_overflow(bool held);

/* ---- PyTorch ---- */

/* Makes Spillway the allocator of the PyTorch in this process, from when it starts CUDA. If that
 * cannot be done, logs why and returns SPILLWAY_UNAVAILABLE. */
spillway_status spillway_install(void);

/* Compiles the adapter for the PyTorch whose `lib` directory is given, unless it is cached. The
 * path is valid until this thread's next call. */
spillway_status spillway_build_adapter(const char* torch_lib, const char** path);

/* For CUDAPluggableAllocator. */
struct CUstream_st;
void* spillway_malloc(size_t size, int device, struct CUstream_st* stream);
void spillway_free(void* block, size_t size, int device, struct CUstream_st* stream);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size) */

#endif
