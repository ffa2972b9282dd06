#include "torch/abi/errors.h"

#include <pybind11/pytypes.h>

namespace qgemm::ops {
namespace {

// torch's own exception classes lie outside its stable ABI. But its bindings are pybind11's, which
// let an exception of this kind set Python's error.
struct PythonError : pybind11::builtin_exception {
  using builtin_exception::builtin_exception;

  void set_error() const override {
    PyObject* const module = PyImport_ImportModule("qgemm._ops.library");
    if (module) Py_DecRef(PyObject_CallMethod(module, "raise_declined", nullptr));
    Py_DecRef(module);
  }
};

}  // namespace

void throw_python_error(const std::string& text) { throw PythonError(text); }

}  // namespace qgemm::ops
