#include "api/python_bridge.h"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <format>
#include <memory>
#include <string>

#include "api/internal_api.h"

namespace spillway::python {
namespace {

template <typename Signature>
Signature* find_function(const char* name) {
  return reinterpret_cast<Signature*>(dlsym(RTLD_DEFAULT, name));
}

bool is_running() {
  auto* const is_initialized = find_function<int()>("Py_IsInitialized");
  dlerror();  // leave no error for the program to find
  return is_initialized != nullptr && is_initialized() != 0;
}

void with_gil(const auto& body) {
  if (!is_running()) return;
  const int state = find_function<int()>("PyGILState_Ensure")();
  body();
  find_function<void(int)>("PyGILState_Release")(state);
}

void add_pending_call(int (*action)(void*), void* argument) {
  find_function<int(int (*)(void*), void*)>("Py_AddPendingCall")(action, argument);
}

/// Calls a Python function. A signal handler may run within it and raise, as on Ctrl-C. ctypes
/// would drop that exception; here the main thread raises it when it next runs Python.
void call_python(void* callable, const char* format, auto... arguments) {
  using Exception = std::array<void*, 3>;
  with_gil([&] {
    void* const result = find_function<void*(void*, const char*, ...)>("PyObject_CallFunction")(
        callable, format, arguments...);
    find_function<void(void*)>("Py_DecRef")(result);
    if (result != nullptr) return;
    auto* const caught = new Exception{};
    auto& [type, value, traceback] = *caught;
    find_function<void(void**, void**, void**)>("PyErr_Fetch")(&type, &value, &traceback);
    const auto raise = [](void* stored) {
      const std::unique_ptr<Exception> exception(static_cast<Exception*>(stored));
      std::apply(find_function<void(void*, void*, void*)>("PyErr_Restore"), *exception);
      return -1;
    };
    add_pending_call(raise, caught);
  });
}

/// Calls a function of the package. That may be installed for another interpreter, as with pipx, so
/// it is also looked for around this library. The script runs in a namespace of its own.
void call_package_function(const char* module, const char* name) {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&is_running), &self);
  std::string library;
  for (const unsigned char byte : std::string_view(self.dli_fname)) {
    library += std::format("{:02x}", byte);
  }
  const std::string script = std::format(R"(
import importlib.util as util, importlib, os, sys
init_path = os.path.join(os.path.dirname(os.fsdecode(bytes.fromhex('{}'))), '__init__.py')
if 'torch' in sys.modules and not util.find_spec('spillway') and os.path.exists(init_path):
    spec = util.spec_from_file_location('spillway', init_path)
    spec.loader.exec_module(sys.modules.setdefault('spillway', util.module_from_spec(spec)))
if 'torch' in sys.modules and util.find_spec('spillway'):
    importlib.import_module('spillway.{}').{}()
)",
                                         library, module, name);
  with_gil([&] {
    void* const builtins = find_function<void*()>("PyEval_GetBuiltins")();
    void* const exec =
        find_function<void*(void*, const char*)>("PyDict_GetItemString")(builtins, "exec");
    call_python(exec, "s{}", script.c_str());
  });
}

constinit std::atomic<void*> oom_context_provider = nullptr;

}  // namespace

void install_hooks() { call_package_function("_startup", "install_hooks"); }

OomContext get_oom_context(int device) {
  spillway_oom_context context{};
  if (void* const provider = oom_context_provider) {
    call_python(provider, "ik", device, reinterpret_cast<std::uintptr_t>(&context));
  }
  return {.phase = static_cast<TrainingPhase>(context.phase),
          .optimizer_state = {context.optimizer_state_bytes}};
}

void schedule_binding_patch() {
  if (!is_running()) return;
  const auto patch_bindings = [](void* /*unused*/) {
    call_package_function("_torch.pluggable", "patch_allocator_bindings");
    return 0;
  };
  add_pending_call(patch_bindings, nullptr);
}

}  // namespace spillway::python

void spillway_internal_call_python_pressure_callback(int device, size_t shortfall, void* function) {
  spillway::python::call_python(function, "ik", device, shortfall);
}

void spillway_internal_call_python(void* function) {
  spillway::python::call_python(function, "()");
}

void spillway_internal_set_oom_context_provider(void* function) {
  spillway::python::oom_context_provider = function;
}
