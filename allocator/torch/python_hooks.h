// Hooks PyTorch's Python bindings, to record address reads and to track tensor objects. Each hook
// overwrites a C function pointer, so it covers every alias of a method and is invisible to Dynamo.
#pragma once

#include <array>
#include <string_view>

#include "torch/python_guards.h"

namespace spillway::adapter {

/// Every method requires the GIL.
class PythonHooks {
 public:
  using Object = python::Object;

  /// torch._C.TensorBase. Set it before any hook is installed.
  static inline Object* tensor_type = nullptr;

  /// Hooks the function pointer at `slot`. Returns false if there is no hook called `name`.
  static bool install_hook(std::string_view name, void** slot) {
    PythonGuards::get_instance();
    if (name == "Tensor.data_ptr") return replace_slot<0, read_tensor_address<0>>(slot);
    if (name == "Tensor.const_data_ptr") return replace_slot<1, read_tensor_address<1>>(slot);
    if (name == "UntypedStorage.data_ptr") return replace_slot<2, read_storage_address<2>>(slot);
    if (name == "_to_dlpack") return replace_slot<3, export_capsule<3>>(slot);
    if (name == "_to_dlpack_versioned") return replace_slot<4, export_capsule<4>>(slot);
    if (name == "_dlpack_exchange_api") return replace_slot<5, export_managed_tensor<5>>(slot);
    if (name == "_const_dlpack_exchange_api")
      return replace_slot<6, export_managed_tensor<6>>(slot);
    if (name == "Tensor.tp_alloc") return replace_slot<7, allocate_tensor<7>>(slot);
    if (name == "Parameter.tp_alloc") return replace_slot<8, allocate_tensor<8>>(slot);
    if (name == "TensorBase.tp_dealloc") return replace_slot<9, deallocate_tensor<9>>(slot);
    return false;
  }

 private:
  static inline std::array<void*, 10> original_functions{};

  template <int kIndex, auto kHook>
  static bool replace_slot(void** slot) {
    if (original_functions[kIndex] == nullptr) {
      original_functions[kIndex] = std::exchange(*slot, reinterpret_cast<void*>(kHook));
    }
    return true;
  }

  template <int kIndex, typename Result>
  static Result call_original(auto... arguments) {
    return reinterpret_cast<Result (*)(decltype(arguments)...)>(original_functions[kIndex])(
        arguments...);
  }

  /// Calls the original function with `arguments`. It gives Python the address of `tensor`.
  template <int kIndex, typename Result>
  static Result read_through_tensor(Object* tensor, bool is_export, auto... arguments) {
    // The allocation hook misses a subclass, whose buffer this read may leave uncleared.
    if (AccessMonitor::is_enabled()) PythonGuards::get_instance().tensors.add(tensor);
    return PythonGuards::get_instance().read_address(
        get_storage(TensorTracker::get_tensor(tensor)), is_export,
        [=] { return call_original<kIndex, Result>(arguments...); });
  }

  template <int kIndex>
  static Object* read_tensor_address(Object* tensor, Object* unused) {
    return read_through_tensor<kIndex, Object*>(tensor, /*is_export=*/false, tensor, unused);
  }

  template <int kIndex>
  static Object* read_storage_address(Object* storage, Object* unused) {
    return PythonGuards::get_instance().read_address(
        python::get_value<c10::StorageImpl*>(storage), /*is_export=*/false,
        [=] { return call_original<kIndex, Object*>(storage, unused); });
  }

  /// A consumer may keep the address after it has released the capsule.
  template <int kIndex>
  static Object* export_capsule(Object* module, Object* arguments, Object* keywords) {
    Object* tensor = keywords != nullptr ? python::PyDict_GetItemString(keywords, "data") : nullptr;
    if (python::PyTuple_Size(arguments) > 0) tensor = python::PyTuple_GetItem(arguments, 0);
    if (!is_tensor(tensor)) return call_original<kIndex, Object*>(module, arguments, keywords);
    return read_through_tensor<kIndex, Object*>(tensor, /*is_export=*/true, module, arguments,
                                                keywords);
  }

  template <int kIndex>
  static int export_managed_tensor(Object* tensor, void* result) {
    if (!is_tensor(tensor)) return call_original<kIndex, int>(tensor, result);
    return read_through_tensor<kIndex, int>(tensor, /*is_export=*/true, tensor, result);
  }

  /// `object` may be null.
  static bool is_tensor(Object* object) {
    return object != nullptr && python::PyType_IsSubtype(object->type, tensor_type) != 0;
  }

  template <int kIndex>
  static Object* allocate_tensor(Object* type, std::ptrdiff_t item_count) {
    auto* const tensor = call_original<kIndex, Object*>(type, item_count);
    if (tensor != nullptr) PythonGuards::get_instance().tensors.add(tensor);
    // A kernel that holds an address does not call Python.
    AccessMonitor::record_outside_kernel();
    return tensor;
  }

  template <int kIndex>
  static void deallocate_tensor(Object* tensor) {
    PythonGuards::get_instance().tensors.remove(tensor);
    call_original<kIndex, void>(tensor);
  }
};

}  // namespace spillway::adapter
