#include "torch/abi/dispatch.h"

#include <atomic>
#include <string>

#include "sm90/device.h"
#include "torch/abi/errors.h"

namespace qgemm::ops {
namespace {

std::atomic<bool> diverted{false};

}  // namespace

void divert(bool to_python) { diverted = to_python; }

bool runs_here(Views outputs, Views inputs) {
  const int device = (*inputs.begin())->device;
  if (diverted.load(std::memory_order_relaxed) || !is_hopper(device)) return false;
  for (const Views& views : {outputs, inputs}) {
    for (const View* view : views) {
      if (!view->absent() && (view->device != device || view->is_tracked())) return false;
      for (const View* output : outputs) {
        if (output != view && output->overlaps(*view)) return false;
      }
    }
  }
  return true;
}

void call_python(const char* op, StableIValue* stack) {
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(op, "", stack, TORCH_ABI_VERSION));
  const std::string error = take_string(torch::stable::detail::to<StringHandle>(stack[0]));
  if (!error.empty()) throw_python_error(error);
}

Tensor declined_result() {
  StableIValue result;
  TORCH_ERROR_CODE_CHECK(
      torch_call_dispatcher("qgemm::_declined_result", "", &result, TORCH_ABI_VERSION));
  return torch::stable::detail::to<Tensor>(result);
}

OnDevice::OnDevice(int device) : device_(device) {
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_cuda_guard(device, &guard_));
  // torch binds no context to a new thread until it needs one, and the TMA encoder needs one now.
  ensure_context(device);
}

OnDevice::~OnDevice() { aoti_torch_delete_cuda_guard(guard_); }

cudaStream_t OnDevice::stream() const {
  void* stream;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device_, &stream));
  return static_cast<cudaStream_t>(stream);
}

}  // namespace qgemm::ops
