// Declares the functions of CPython's stable ABI that the hooks use. They are resolved at run time,
// because users' machines may have no Python headers, and a C++ program has no Python at all.
#pragma once

#include <c10/util/ScopeExit.h>
#include <dlfcn.h>

#include <cstddef>

namespace spillway::adapter::python {

struct Object;

template <typename Signature>
Signature* find_function(const char* name) {
  return reinterpret_cast<Signature*>(dlsym(RTLD_DEFAULT, name));
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define SPILLWAY_PYTHON_FUNCTION(name, signature) \
  inline auto* const name = find_function<signature>(#name)
// NOLINTEND(bugprone-macro-parentheses)

SPILLWAY_PYTHON_FUNCTION(PyDict_GetItem, Object*(Object*, Object*));
SPILLWAY_PYTHON_FUNCTION(PyDict_GetItemString, Object*(Object*, const char*));
SPILLWAY_PYTHON_FUNCTION(PyDict_Next, int(Object*, std::ptrdiff_t*, Object**, Object**));
SPILLWAY_PYTHON_FUNCTION(PyErr_Clear, void());
SPILLWAY_PYTHON_FUNCTION(PyEval_GetFrame, Object*());
SPILLWAY_PYTHON_FUNCTION(PyEval_GetGlobals, Object*());
SPILLWAY_PYTHON_FUNCTION(PyFrame_GetBack, Object*(Object*));
SPILLWAY_PYTHON_FUNCTION(PyFrame_GetCode, Object*(Object*));
SPILLWAY_PYTHON_FUNCTION(PyGILState_Ensure, int());
SPILLWAY_PYTHON_FUNCTION(PyGILState_Release, void(int));
SPILLWAY_PYTHON_FUNCTION(PyObject_CallNoArgs, Object*(Object*));
SPILLWAY_PYTHON_FUNCTION(PyObject_GetAttr, Object*(Object*, Object*));
SPILLWAY_PYTHON_FUNCTION(PyObject_GetAttrString, Object*(Object*, const char*));
SPILLWAY_PYTHON_FUNCTION(PySys_GetObject, Object*(const char*));
SPILLWAY_PYTHON_FUNCTION(PyTuple_GetItem, Object*(Object*, std::ptrdiff_t));
SPILLWAY_PYTHON_FUNCTION(PyTuple_Size, std::ptrdiff_t(Object*));
SPILLWAY_PYTHON_FUNCTION(PyType_IsSubtype, int(Object*, Object*));
SPILLWAY_PYTHON_FUNCTION(PyUnicode_AsUTF8AndSize, const char*(Object*, std::ptrdiff_t*));
SPILLWAY_PYTHON_FUNCTION(PyUnicode_CompareWithASCIIString, int(Object*, const char*));
SPILLWAY_PYTHON_FUNCTION(PyUnicode_InternFromString, Object*(const char*));
SPILLWAY_PYTHON_FUNCTION(Py_DecRef, void(Object*));
SPILLWAY_PYTHON_FUNCTION(Py_IncRef, void(Object*));
SPILLWAY_PYTHON_FUNCTION(Py_IsInitialized, int());

#undef SPILLWAY_PYTHON_FUNCTION

/// PyObject_HEAD. The Python package checks this layout before it installs any hook.
struct Object {
  std::ptrdiff_t reference_count;
  Object* type;
};

/// Returns what follows PyObject_HEAD: a tensor's at::Tensor, or a storage's StorageImpl pointer.
template <typename Value>
const Value& get_value(Object* object) {
  return *reinterpret_cast<const Value*>(object + 1);
}

/// Does nothing once the interpreter is being finalized.
void call_with_gil(const auto& action) {
  if (Py_IsInitialized() == 0) return;
  const auto release =
      c10::make_scope_exit([state = PyGILState_Ensure()] { PyGILState_Release(state); });
  action();
}

}  // namespace spillway::adapter::python
