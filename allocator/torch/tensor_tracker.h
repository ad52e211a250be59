// Lists Python's tensors, and clears the buffers that nothing else refers to.
//
// A Python tensor reads the address at each use, so it follows a move. C++ code that holds a
// reference may have cached the address.
#pragma once

#include <torch/csrc/autograd/variable.h>

#include "torch/access_monitor.h"
#include "torch/python_api.h"

namespace spillway::adapter {

/// Every method but `get_count` requires the GIL.
class TensorTracker {
 public:
  using Object = python::Object;

  static const at::Tensor& get_tensor(Object* object) {
    return python::get_value<at::Tensor>(object);
  }

  void add(Object* tensor) {
    tensors_.insert(tensor);
    count_.store(tensors_.size(), std::memory_order_relaxed);
  }
  void remove(Object* tensor) { tensors_.erase(tensor); }
  /// It may be too high.
  [[nodiscard]] size_t get_count() const { return count_.load(std::memory_order_relaxed); }

  void set_parameter_type(Object* type) { parameter_type_ = type; }
  [[nodiscard]] bool has_parameter(c10::Device device) const {
    return std::ranges::any_of(tensors_, [&](Object* object) {
      const c10::StorageImpl* const storage = find_storage(object);
      return storage != nullptr && storage->device() == device && is_parameter(object);
    });
  }

  /// Returns whether any buffer became cleared.
  bool clear_buffers(AccessMonitor& monitor) const {
    // By tensor, the references that no other code can have cached an address through.
    ska::flat_hash_map<const c10::TensorImpl*, size_t> known_references;
    ska::flat_hash_map<c10::StorageImpl*, StorageUse> uses;
    for (Object* const object : tensors_) {
      c10::StorageImpl* const storage = find_storage(object);
      if (storage == nullptr || !AccessMonitor::is_paging(storage->device())) continue;
      const at::Tensor& tensor = get_tensor(object);
      const auto* const autograd = torch::autograd::impl::get_autograd_meta(tensor);
      // Not dereferenced, since the autograd thread may be replacing it.
      if (autograd != nullptr) ++known_references[autograd->grad_.unsafeGetTensorImpl()];
      const auto handle = monitor.find_buffer(storage);
      if (!handle) continue;

      if (is_parameter(object))
        handle->pager->set_category(handle->buffer, BufferCategory::kWeights);
      const bool has_accumulator = autograd != nullptr && !autograd->grad_accumulator_.expired();
      known_references[tensor.unsafeGetTensorImpl()] += has_accumulator ? 2 : 1;
      if (tensor.is_view()) ++known_references[tensor._base().unsafeGetTensorImpl()];
      StorageUse& use = uses[storage];
      use.handle = *handle;
      use.tensors.push_back(&tensor);
    }

    bool is_any_cleared = false;
    for (const auto& [storage, use] : uses) {
      const size_t object_count = storage->pyobj_slot()->load_pyobj() != nullptr ? 1 : 0;
      const auto is_explained = [&](const at::Tensor* tensor) {
        return tensor->use_count() == known_references[tensor->unsafeGetTensorImpl()];
      };
      if (c10::raw::intrusive_ptr::use_count(storage) == use.tensors.size() + object_count &&
          std::ranges::all_of(use.tensors, is_explained)) {
        is_any_cleared |= use.handle.pager->clear_buffer(use.handle.buffer);
      }
    }
    return is_any_cleared;
  }

 private:
  struct StorageUse {
    BufferHandle handle{};
    c10::SmallVector<const at::Tensor*, 1> tensors;
  };

  /// Returns null if it has none, or is being constructed or destroyed.
  static c10::StorageImpl* find_storage(Object* object) {
    const bool is_valid =
        object->reference_count != 0 && python::get_value<void*>(object) != nullptr;
    return is_valid ? get_storage(get_tensor(object)) : nullptr;
  }

  [[nodiscard]] bool is_parameter(Object* object) const {
    return python::PyType_IsSubtype(object->type, parameter_type_) != 0;
  }

  ska::flat_hash_set<Object*> tensors_;
  std::atomic<size_t> count_ = 0;
  Object* parameter_type_ = nullptr;
};

}  // namespace spillway::adapter
