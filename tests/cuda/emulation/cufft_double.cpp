// cuFFT's complex transforms of dense rows, by the sum that its manual defines them with.

#if __has_include(<cufft.h>)

#include <complex>
#include <map>
#include <numbers>
#include <vector>

#include <cufft.h>

#include "tests/cuda/emulation/machine.h"

namespace emulation {
namespace {

constexpr size_t kFftWorkBytes = 512;

struct RowTransforms {
  bool allocates = true;
  cufftType type = CUFFT_R2C;
  int64_t n = 0;
  int64_t rows = 0;
  cudaStream_t stream = nullptr;
  void* work_area = nullptr;
};

std::map<cufftHandle, RowTransforms>& fft_plans() {
  static auto* const plans = new std::map<cufftHandle, RowTransforms>;
  return *plans;
}

template <class T>
void transform_rows(const RowTransforms& plan, const void* from, void* to, int direction) {
  const size_t bytes = plan.rows * plan.n * sizeof(std::complex<T>);
  const auto* in = reinterpret_cast<const std::complex<T>*>(resolve(from, bytes, "cuFFT"));
  auto* out = reinterpret_cast<std::complex<T>*>(resolve(to, bytes, "cuFFT"));
  if (in == nullptr || out == nullptr || resolve(plan.work_area, kFftWorkBytes, "cuFFT") == nullptr)
    return;
  for (int64_t row = 0; row < plan.rows; ++row, in += plan.n, out += plan.n) {
    const std::vector<std::complex<double>> line(in, in + plan.n);
    for (int64_t k = 0; k < plan.n; ++k) {
      std::complex<double> total;
      for (int64_t j = 0; j < plan.n; ++j) {
        const double turns = static_cast<double>(j * k % plan.n) / static_cast<double>(plan.n);
        total += line[j] * std::polar(1.0, 2 * std::numbers::pi * direction * turns);
      }
      out[k] = std::complex<T>(total);
    }
  }
}

template <class T>
cufftResult queue_transforms(cufftHandle handle, cufftType type, const void* from, void* to,
                             int direction) {
  if (!thread_has_context()) violation("cuFFT: the thread has no context");
  const Lock lock = lock_machine();
  const RowTransforms plan = fft_plans().at(handle);
  const std::shared_ptr<Queue> queue = queue_of(plan.stream, "cuFFT");
  const auto addresses = reinterpret_cast<uintptr_t>(from) | reinterpret_cast<uintptr_t>(to);
  if (!queue || plan.type != type || plan.allocates || addresses % sizeof(std::complex<T>) != 0) {
    violation(
        "cuFFT: the plan is of another type or takes memory of its own, or the data is misaligned");
    return CUFFT_INVALID_VALUE;
  }
  ++controls.launches;
  queue->push([=] {
    if (!fft_plans().contains(handle)) violation("cuFFT: a plan was destroyed while it was queued");
    transform_rows<T>(plan, from, to, direction);
    return true;
  });
  return CUFFT_SUCCESS;
}

template <class Change>
cufftResult change_plan(cufftHandle handle, const Change& change) {
  const Lock lock = lock_machine();
  change(fft_plans().at(handle));
  return CUFFT_SUCCESS;
}

}  // namespace
}  // namespace emulation

using namespace emulation;

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name,
// readability-non-const-parameter)

cufftResult cufftCreate(cufftHandle* handle) {
  static cufftHandle last = 0;
  const Lock lock = lock_machine();
  fft_plans()[*handle = ++last] = {};
  return CUFFT_SUCCESS;
}

cufftResult cufftDestroy(cufftHandle handle) {
  const Lock lock = lock_machine();
  fft_plans().erase(handle);
  return CUFFT_SUCCESS;
}

cufftResult cufftSetAutoAllocation(cufftHandle handle, int allocates) {
  return change_plan(handle, [=](RowTransforms& plan) { plan.allocates = allocates != 0; });
}

cufftResult cufftSetStream(cufftHandle handle, cudaStream_t stream) {
  return change_plan(handle, [=](RowTransforms& plan) { plan.stream = stream; });
}

cufftResult cufftSetWorkArea(cufftHandle handle, void* area) {
  return change_plan(handle, [=](RowTransforms& plan) { plan.work_area = area; });
}

// Without the embeddings, cuFFT ignores the strides and distances.
cufftResult cufftMakePlanMany64(cufftHandle handle, int dims, long long* n, long long* in_embedding,
                                long long /*in_stride*/, long long /*in_distance*/,
                                long long* out_embedding, long long /*out_stride*/,
                                long long /*out_distance*/, cufftType type, long long rows,
                                size_t* work_bytes) {
  if (dims != 1 || *n < 1 || rows < 1 || in_embedding != nullptr || out_embedding != nullptr)
    return CUFFT_INVALID_SIZE;
  *work_bytes = kFftWorkBytes;
  return change_plan(handle, [=](RowTransforms& plan) {
    plan.type = type;
    plan.n = *n;
    plan.rows = rows;
  });
}

cufftResult cufftExecC2C(cufftHandle handle, cufftComplex* from, cufftComplex* to, int direction) {
  return queue_transforms<float>(handle, CUFFT_C2C, from, to, direction);
}

cufftResult cufftExecZ2Z(cufftHandle handle, cufftDoubleComplex* from, cufftDoubleComplex* to,
                         int direction) {
  return queue_transforms<double>(handle, CUFFT_Z2Z, from, to, direction);
}

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name,
// readability-non-const-parameter)

#endif
