// Classifies the Python code that is reading a tensor's address.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

#include "torch/python_api.h"

namespace spillway::adapter {

/// Every method requires the GIL.
class AddressReaders {
 public:
  enum class Reader : std::uint8_t {
    /// It may use the address at any later time.
    kUnknown,
    /// It uses the address within one expression, as to check its alignment.
    kTransient,
    /// It compares addresses to find tensors that share memory, while its function runs.
    kComparer,
    /// It launches a kernel on the current stream before it calls PyTorch again.
    kLauncher,
    /// It launches a kernel before its function returns.
    kKernelLibrary,
    // These two are resolved to one of the above.
    kAuditedByFunction,
    kForwarding,
  };

  /// Classifies the running Python code.
  Reader classify_caller() {
    const Reader reader = classify_globals(python::PyEval_GetGlobals());
    if (reader == Reader::kAuditedByFunction) return classify_function();
    if (reader != Reader::kForwarding) return reader;
    const Reader caller = find_frame(python::PyEval_GetFrame(),
                                     [](Reader each) { return each != Reader::kForwarding; });
    return caller == Reader::kAuditedByFunction ? Reader::kUnknown : caller;
  }

  /// Whether any thread is in a function of a comparer or a kernel library.
  bool is_any_reader_running() {
    python::Object* const frames =
        python::PyObject_CallNoArgs(python::PySys_GetObject("_current_frames"));
    if (frames == nullptr) {
      python::PyErr_Clear();
      return true;
    }
    const auto is_reader = [](Reader each) {
      return each == Reader::kComparer || each == Reader::kKernelLibrary;
    };
    bool is_running = false;
    python::Object* frame = nullptr;
    for (std::ptrdiff_t index = 0; python::PyDict_Next(frames, &index, nullptr, &frame) != 0;) {
      is_running |= is_reader(find_frame(frame, is_reader));
    }
    python::Py_DecRef(frames);
    return is_running;
  }

 private:
  struct AuditedName {
    const char* name;
    Reader reader;
  };

  /// Each entry covers its submodules. Inductor's generated modules are not listed: a compiled
  /// function may return an address.
  static constexpr auto kAuditedModules = std::to_array<AuditedName>({
      // Its other functions store addresses as keys.
      {"accelerate.utils.modeling", Reader::kAuditedByFunction},
      {"bitsandbytes", Reader::kKernelLibrary},
      {"huggingface_hub.serialization", Reader::kComparer},
      {"peft.tuners.tuners_utils", Reader::kTransient},
      {"safetensors.torch", Reader::kComparer},
      {"torch._dynamo.utils", Reader::kComparer},
      {"torch._inductor.runtime.static_cuda_launcher", Reader::kLauncher},
      {"torch._inductor.runtime.static_triton_launcher", Reader::kLauncher},
      {"torch._inductor.runtime.triton_heuristics", Reader::kLauncher},
      {"torch._inductor.utils", Reader::kTransient},
      {"torch.nn.modules.rnn", Reader::kComparer},
      {"torch.serialization", Reader::kComparer},
      {"transformers.modeling_utils", Reader::kComparer},
      {"transformers.pytorch_utils", Reader::kComparer},
      {"triton.backends", Reader::kLauncher},
      {"triton.runtime.jit", Reader::kLauncher},
      // These return the address to their caller, which is the real reader. So does code with no
      // module, such as the argument binder that Triton generates.
      {"torch._tensor", Reader::kForwarding},
      {"torch.overrides", Reader::kForwarding},
      {"torch.storage", Reader::kForwarding},
      {"torch.utils._device", Reader::kForwarding},
  });
  /// Of accelerate.utils.modeling. The second looks up addresses that another module has exposed.
  static constexpr auto kAuditedFunctions = std::to_array<AuditedName>({
      {"id_tensor_storage", Reader::kComparer},
      {"set_module_tensor_to_device", Reader::kTransient},
  });

  static Reader classify_module(std::string_view name) {
    const auto* const found =
        std::ranges::find_if(kAuditedModules, [name](const AuditedName& package) {
          const std::string_view prefix = package.name;
          return name.starts_with(prefix) &&
                 (name.size() == prefix.size() || name[prefix.size()] == '.');
        });
    return found != kAuditedModules.end() ? found->reader : Reader::kUnknown;
  }

  /// Returns the class of the innermost frame, from `frame` outwards, that `is_match` accepts.
  Reader find_frame(python::Object* frame, const auto& is_match) {
    for (python::Py_IncRef(frame); frame != nullptr;
         python::Py_DecRef(std::exchange(frame, python::PyFrame_GetBack(frame)))) {
      python::Object* const globals = python::PyObject_GetAttr(frame, globals_attribute_);
      const Reader reader = classify_globals(globals);
      python::Py_DecRef(globals);
      if (!is_match(reader)) continue;
      python::Py_DecRef(frame);
      return reader;
    }
    return Reader::kUnknown;
  }

  static Reader classify_function() {
    python::Object* const code = python::PyFrame_GetCode(python::PyEval_GetFrame());
    python::Object* const name = python::PyObject_GetAttrString(code, "co_name");
    const auto* const found =
        std::ranges::find_if(kAuditedFunctions, [name](const AuditedName& each) {
          return python::PyUnicode_CompareWithASCIIString(name, each.name) == 0;
        });
    python::Py_DecRef(name);
    python::Py_DecRef(code);
    return found != kAuditedFunctions.end() ? found->reader : Reader::kUnknown;
  }

  Reader classify_globals(python::Object* globals) {
    if (globals == nullptr) return Reader::kUnknown;
    python::Object* const name = python::PyDict_GetItem(globals, name_key_);
    if (name == nullptr) return Reader::kForwarding;
    if (const auto cached = readers_by_module_.find(name); cached != readers_by_module_.end()) {
      return cached->second;
    }
    const char* const module_name = python::PyUnicode_AsUTF8AndSize(name, nullptr);
    if (module_name == nullptr) {
      python::PyErr_Clear();
      return Reader::kUnknown;
    }
    python::Py_IncRef(name);
    return readers_by_module_[name] = classify_module(module_name);
  }

  python::Object* name_key_ = python::PyUnicode_InternFromString("__name__");
  python::Object* globals_attribute_ = python::PyUnicode_InternFromString("f_globals");
  /// Holds a reference to each key, so that its address identifies it.
  ska::flat_hash_map<python::Object*, Reader> readers_by_module_;
};

}  // namespace spillway::adapter
