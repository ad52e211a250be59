// The interface between the pager, which is in libspillway.so, and the adapter, which observes
// PyTorch. The adapter includes this file, so it is C++20. No method throws.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace spillway {

/// The memory of one storage, which the pager may move between the device and the host, as a whole.
struct Buffer;

enum class BufferCategory : std::uint8_t {
  kWeights,
  kGradients,
  kOptimizerState,
  kActivations,
  kOther
};

struct BufferAccess {
  Buffer* buffer;
  /// The index among the operator's tensors. It increases within an operator.
  std::uint32_t argument;
  bool is_write;
};

enum class AccessPattern : std::uint8_t {
  /// A kernel may load each byte many times, so the buffers are fetched.
  kRepeated,
  /// Each byte is loaded once, so the buffers are fetched only if together they are small.
  kSinglePass,
  /// The buffers are used where they are, and the use is not predicted.
  kInPlace,
  /// The operator has just created the buffers.
  kOutput,
};

struct OperatorAccesses {
  /// Equal for the corresponding operators of two iterations.
  std::uint64_t signature;
  AccessPattern pattern;
  /// A cudaStream_t. Unless it is never destroyed, the accesses count as foreign.
  void* stream;
  bool is_stream_lasting;
  /// Whether the code may use any stream, or keep an address for as long as it has a reference.
  /// The buffers then stay where they are until `clear_buffer`.
  bool is_foreign;
  std::span<const BufferAccess> accesses;
};

/// What the pager needs of the code that owns the pointers. It is called under the pager's lock.
class PagingClient {
 public:
  /// The client must report every access to a buffer of `device` from now until `record_stop`.
  virtual void record_overflow(int device) noexcept = 0;
  virtual void record_stop(int device) noexcept = 0;
  /// Whether every operator that is running was reported.
  virtual bool are_accesses_known() noexcept = 0;
  /// Whether the callers on this thread hold no address but those of held buffers.
  virtual bool may_release_memory() noexcept = 0;
  /// Replaces the pointer in `owner`. Returns false if `owner` no longer has the buffer.
  virtual bool repoint(void* owner, void* from, void* to) noexcept = 0;
  /// This thread's next allocation is for `owner`'s buffer, until it is called with null.
  virtual void set_allocating_owner(void* owner) noexcept = 0;
  /// While a buffer is watched, any use of its address is a foreign access.
  virtual void set_watched(void* owner, bool is_watched) noexcept = 0;

 protected:
  ~PagingClient() = default;
};

/// One GPU's pager. Any thread may call it.
class PagerInterface {
 public:
  /// Smaller blocks are not worth a buffer.
  virtual std::size_t get_min_buffer_size() noexcept = 0;
  /// Returns null unless `block` is a live block of this GPU. `is_cleared` promises that every use
  /// of the block so far was on its own stream, by code that does not keep the address.
  virtual Buffer* add_buffer(void* owner, void* block, BufferCategory category,
                             bool is_cleared) noexcept = 0;
  /// Returns the buffer's block, for the caller to free.
  virtual void* remove_buffer(Buffer* buffer) noexcept = 0;

  /// Orders the operator after the buffers' transfers, and holds each buffer at its address until
  /// `release_buffers`.
  virtual void hold_buffers(const OperatorAccesses& accesses) noexcept = 0;
  /// As `hold_buffers`, for code that only compares the address.
  virtual void hold_address(Buffer* buffer) noexcept = 0;
  /// Adds or removes a hold for a reader that is not running. The buffer is still watched.
  virtual void keep_address(Buffer* buffer, bool is_kept) noexcept = 0;
  /// Call once the kernels that use the buffers have been launched.
  virtual void release_buffers(std::span<Buffer* const> buffers) noexcept = 0;

  /// Records that no code has the buffer's address by way of a reference. Returns whether
  /// the buffer may move now and could not before.
  virtual bool clear_buffer(Buffer* buffer) noexcept = 0;
  /// Records that accesses may have gone unreported, which undoes every `clear_buffer`.
  virtual void invalidate_buffers() noexcept = 0;
  /// The same for one buffer. If `is_permanent`, it never moves again.
  virtual void invalidate_buffer(Buffer* buffer, bool is_permanent) noexcept = 0;
  /// Records the user's promise that no code keeps the buffer's address.
  virtual void trust_buffer(Buffer* buffer, bool is_last_resort) noexcept = 0;
  virtual bool is_trusted(const Buffer* buffer) noexcept = 0;
  virtual void set_category(Buffer* buffer, BufferCategory category) noexcept = 0;

 protected:
  ~PagerInterface() = default;
};

}  // namespace spillway
