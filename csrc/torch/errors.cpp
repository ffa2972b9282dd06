#include "torch/errors.h"

#include <pybind11/pytypes.h>

namespace qgemm::ops {
namespace {

// torch's own exception classes lie outside its stable ABI. But its bindings are pybind11's, which
// let an exception of this kind name its Python type.
class PythonError : public pybind11::builtin_exception {
 public:
  PythonError(const std::string& type, const std::string& message)
      : builtin_exception(message), type_(type) {}

  void set_error() const override {
    PyObject* const module =
        PyImport_ImportModule(type_ == "OutOfMemoryError" ? "torch" : "builtins");
    PyObject* const type = module ? PyObject_GetAttrString(module, type_.c_str()) : nullptr;
    if (type) PyErr_SetString(type, what());
    Py_DecRef(type);
    Py_DecRef(module);
  }

 private:
  std::string type_;
};

}  // namespace

void throw_python_error(const std::string& error) {
  const size_t colon = error.find(':');
  const std::string type = error.substr(0, colon), message = error.substr(colon + 1);
  if (type == "ValueError") throw std::invalid_argument(message);
  if (type == "RuntimeError") throw std::runtime_error(message);
  throw PythonError(type, message);
}

}  // namespace qgemm::ops
