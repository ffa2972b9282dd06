// Decides whether a call stays in C++, and hands the others to Python.
#pragma once

#include <cuda_runtime_api.h>
#include <torch/csrc/stable/library.h>

#include <initializer_list>
#include <tuple>

#include "torch/abi/view.h"

namespace qgemm::ops {

using Views = std::initializer_list<const View*>;

// Hands every call to Python, or stops doing so.
void divert(bool to_python);

// Whether Python has not claimed every call, all tensors are on one Hopper card, autograd tracks
// none, and no output's bytes can touch another tensor's.
bool runs_here(Views outputs, Views inputs);

// Calls `run` if so. Returns whether that launched anything, which it says too.
template <class Run>
bool try_here(Views outputs, Views inputs, Run run) {
  if (!runs_here(outputs, inputs) || !run()) return false;
  for (const View* output : outputs) output->mark_written();
  return true;
}

// Calls `op` with its arguments on `stack`, and throws the error that it returns, if any.
void call_python(const char* op, StableIValue* stack);

template <class... Arguments>
void decline(const char* op, const Arguments&... arguments) {
  StableIValue stack[] = {torch::stable::detail::from(arguments)...};
  call_python(op, stack);
}

using Name = std::optional<std::string>;

inline Name take_name(const MaybeString& name) {
  return name ? Name(take_string(*name)) : std::nullopt;
}

// As a declined call takes it.
inline int64_t address_of(const Name& name) { return name ? int64_t(name->c_str()) : 0; }

// What the op that this thread has just declined returned: each call gives its next tensor.
Tensor declined_result();

using TwoTensors = std::tuple<Tensor, Tensor>;

inline TwoTensors declined_results() {
  const Tensor first = declined_result();
  return {first, declined_result()};
}

// Makes a device current while it lives.
class OnDevice {
 public:
  explicit OnDevice(int device);
  ~OnDevice();
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;

  cudaStream_t stream() const;

 private:
  int device_;
  CUDAGuardHandle guard_;
};

}  // namespace qgemm::ops
