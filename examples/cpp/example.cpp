// Multiplies INT8 matrices with an installed qgemm, one at a time and then all in one launch.
#include <cuda_runtime_api.h>
#include <qgemm/qgemm.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

namespace {

constexpr int kNoCard = 77;  // which ctest counts as a skip

// In memory that both the host and the device can reach, until the program ends.
template <class T>
T* small_integers(size_t count) {
  void* memory = nullptr;
  if (cudaMallocManaged(&memory, count * sizeof(T)) != cudaSuccess) std::abort();
  T* const values = static_cast<T*>(memory);
  for (size_t i = 0; i < count; ++i) values[i] = std::rand() % 9 - 4;
  return values;
}

qgemm::ScaledMm make_problem(int m, int n, int k) {
  qgemm::ScaledMm mm{m, n, k};
  mm.a = {small_integers<int8_t>(m * k), qgemm::Dtype::kInt8};
  mm.b = {small_integers<int8_t>(n * k), qgemm::Dtype::kInt8};
  mm.out = {small_integers<float>(m * n), qgemm::Dtype::kFP32};
  mm.a_scales = {small_integers<float>(m)};
  mm.b_scales = {small_integers<float>(n)};
  mm.bias = {small_integers<float>(n), qgemm::Dtype::kFP32};
  return mm;
}

int count_wrong(const qgemm::ScaledMm& mm) {
  const auto *a = static_cast<const int8_t*>(mm.a.data), *b = static_cast<const int8_t*>(mm.b.data);
  int wrong = 0;
  for (int row = 0; row < mm.m; ++row) {
    for (int column = 0; column < mm.n; ++column) {
      int sum = 0;
      for (int i = 0; i < mm.k; ++i) sum += a[row * mm.k + i] * b[column * mm.k + i];
      const float expected = mm.a_scales.data[row] * mm.b_scales.data[column] * sum +
                             static_cast<const float*>(mm.bias.data)[column];
      wrong += static_cast<float*>(mm.out.data)[row * mm.n + column] != expected;
    }
  }
  return wrong;
}

}  // namespace

int main() {
  int major = 0;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
  if (major != 9) {
    std::puts("There is no Hopper card here.");
    return kNoCard;
  }
  const qgemm::ScaledMm one = make_problem(33, 200, 512);
  const std::vector<qgemm::ScaledMm> many{make_problem(1, 64, 32), make_problem(70, 129, 1040),
                                          make_problem(300, 17, 256)};
  void* const workspace = small_integers<char>(qgemm::foreach_workspace_bytes(many.size()));

  cudaStream_t stream;
  cudaStreamCreate(&stream);
  qgemm::scaled_mm(one, stream);
  qgemm::foreach_scaled_mm(many.data(), many.size(), workspace, stream);
  const cudaError_t status = cudaStreamSynchronize(stream);
  if (status != cudaSuccess) {
    std::puts(cudaGetErrorString(status));
    return 1;
  }

  int wrong = count_wrong(one);
  for (const qgemm::ScaledMm& mm : many) wrong += count_wrong(mm);
  std::printf("%d wrong values\n", wrong);
  return wrong > 0;
}
