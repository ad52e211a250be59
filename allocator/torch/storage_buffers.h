// Associates PyTorch's storages with the pager's buffers.
//
// The DataPtr of a paged storage has the buffer as its context. A move changes only its address, so
// a free on another thread always finds the buffer, and through it the current block.
#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/core/StorageImpl.h>
#include <c10/util/flat_hash_map.h>

#include <array>
#include <atomic>
#include <optional>

#include "base/thread_annotations.h"
#include "torch/history.h"
#include "torch/library_calls.h"

namespace spillway::adapter {

/// From 2.13, PyTorch can report the next mutable access to a storage's address.
template <typename Storage>
concept WithMaterializer = requires(Storage storage) { storage.has_materializer(); };
inline constexpr bool kHasMaterializer = WithMaterializer<c10::StorageImpl>;

/// Returns null if the tensor has none.
inline c10::StorageImpl* get_storage(const at::TensorBase& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

struct BufferHandle {
  PagerInterface* pager;
  Buffer* buffer;
};

/// Any thread may call it. Its lock comes before the pager's.
class StorageBuffers {
 public:
  static constexpr int kMaxDeviceCount = 64;

  /// `free_block` is the deleter of the allocator's other storages.
  static void initialize(c10::DeleterFnPtr free_block, History& allocator_history) {
    block_deleter = free_block;
    history = &allocator_history;
  }
  static void set_pager(int device, PagerInterface* pager) { pagers.at(device) = pager; }
  static PagerInterface& get_pager(int device) { return *pagers.at(device); }

  static bool is_paged(const c10::DataPtr& pointer) {
    return pointer.get_deleter() == &free_buffer;
  }
  /// The checked accessors would run the materializer, or throw for a tensor subclass.
  static c10::DataPtr& get_pointer(c10::StorageImpl& storage) {
    return storage._mutable_data_ptr_no_checks();
  }

  void update_min_size(int device) {
    min_sizes_.at(device) = get_pager(device).get_min_buffer_size();
  }
  [[nodiscard]] bool is_large_enough(int device, size_t size) const {
    return size >= min_sizes_[device].load(std::memory_order_relaxed);
  }

  /// Returns the storage's buffer, which it adds if the storage is large and Spillway's.
  std::optional<BufferHandle> find_buffer(c10::StorageImpl& storage) {
    c10::DataPtr& pointer = get_pointer(storage);
    const c10::Device device = pointer.device();
    if (!is_paged(pointer) && (pointer.get_deleter() != block_deleter ||
                               !is_large_enough(device.index(), storage.nbytes()))) {
      return std::nullopt;
    }
    PagerInterface& pager = get_pager(device.index());
    const ScopedLock lock(mutex_);
    if (is_paged(pointer)) return BufferHandle{&pager, get_owner(pointer)->buffer};

    void* const block = pointer.get();
    const auto observed = observed_blocks_.find(block);
    const bool is_observed = observed != observed_blocks_.end() && !are_blocks_expired_;
    auto owner = std::make_unique<Owner>(storage, pager);
    owner->buffer = pager.add_buffer(
        owner.get(), block, is_observed ? observed->second : BufferCategory::kOther, is_observed);
    if (is_observed) observed_blocks_.erase(observed);
    if (owner->buffer == nullptr) return std::nullopt;
    owner->context = history->get_allocation_context(reinterpret_cast<std::uintptr_t>(block));
    const BufferHandle handle{&pager, owner->buffer};
    static_cast<void>(pointer.release_context());
    pointer = c10::DataPtr(block, owner.release(), &free_buffer, device);
    return handle;
  }

  /// Gives a paged storage a plain DataPtr again, at its current address.
  void remove_buffer(c10::StorageImpl& storage) {
    const ScopedLock lock(mutex_);
    c10::DataPtr& pointer = get_pointer(storage);
    if (!is_paged(pointer)) return;
    const std::unique_ptr<Owner> owner(get_owner(pointer));
    void* const block = owner->pager.remove_buffer(owner->buffer);
    static_cast<void>(pointer.release_context());
    pointer = c10::DataPtr(block, block, block_deleter, pointer.device());
  }

  /// Keeps a paged DataPtr at its address permanently.
  static void pin(const c10::DataPtr& pointer) {
    const Owner& owner = *get_owner(pointer);
    owner.pager.invalidate_buffer(owner.buffer, /*is_permanent=*/true);
  }

  /// Records a new block, to which every access will be reported.
  void record_observed_block(void* block, BufferCategory category) {
    const ScopedLock lock(mutex_);
    if (are_blocks_expired_.exchange(false)) observed_blocks_.clear();
    observed_blocks_[block] = category;
  }
  void forget_block(void* block) {
    const ScopedLock lock(mutex_);
    observed_blocks_.erase(block);
  }
  /// Records that accesses to those blocks may go unreported. It takes no lock.
  void expire_blocks() { are_blocks_expired_ = true; }

  // These three implement PagingClient.

  static void set_allocating_owner(void* owner) {
    History::override_context(owner != nullptr ? &static_cast<Owner*>(owner)->context : nullptr);
  }

  static bool repoint(void* owner, void* from, void* to) {
    c10::StorageImpl* const storage = static_cast<Owner*>(owner)->find_storage();
    // The address is the first member. Another thread may be replacing it, as in a resize.
    return storage != nullptr && std::atomic_ref(*reinterpret_cast<void**>(&get_pointer(*storage)))
                                     .compare_exchange_strong(from, to);
  }

  template <typename Storage = c10::StorageImpl>
  static void set_materializer(void* owner, void (*materializer)(c10::StorageImpl*)) {
    if constexpr (WithMaterializer<Storage>) {
      Storage* const storage = static_cast<Owner*>(owner)->find_storage();
      if (storage == nullptr) return;
      storage->clear_materializer();
      if (materializer != nullptr) storage->set_materializer(materializer);
    }
  }

 private:
  /// The context of a paged DataPtr.
  struct Owner {
    Owner(c10::StorageImpl& first_storage, PagerInterface& its_pager)
        : storage(c10::raw::intrusive_ptr::make_weak(&first_storage)), pager(its_pager) {}
    Owner(const Owner&) = delete;
    Owner& operator=(const Owner&) = delete;
    ~Owner() { c10::raw::weak_intrusive_ptr::decref(storage); }

    /// Returns null if the DataPtr has been moved out of the storage, as by an export.
    [[nodiscard]] c10::StorageImpl* find_storage() const {
      return get_pointer(*storage).get_context() == this ? storage : nullptr;
    }

    /// A weak reference. A strong one could need the GIL, or free the storage under a lock.
    c10::StorageImpl* storage;
    PagerInterface& pager;
    Buffer* buffer = nullptr;
    /// The stack trace of the first allocation, which the history gives to each later block too.
    GatheredContextPtr context;
  };

  static Owner* get_owner(const c10::DataPtr& pointer) {
    return static_cast<Owner*>(pointer.get_context());
  }

  static void free_buffer(void* context) {
    // A forked child frees nothing: another thread may have held any of the locks at the fork.
    if (!spillway_is_active()) return;
    const std::unique_ptr<Owner> owner(static_cast<Owner*>(context));
    block_deleter(owner->pager.remove_buffer(owner->buffer));
  }

  static inline c10::DeleterFnPtr block_deleter = nullptr;
  static inline History* history = nullptr;
  static inline std::array<PagerInterface*, kMaxDeviceCount> pagers{};

  std::array<std::atomic<size_t>, kMaxDeviceCount> min_sizes_{};
  std::atomic<bool> are_blocks_expired_ = false;
  Mutex mutex_;
  ska::flat_hash_map<void*, BufferCategory> observed_blocks_ SPILLWAY_GUARDED_BY(mutex_);
};

}  // namespace spillway::adapter
