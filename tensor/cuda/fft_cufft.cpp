#include <array>
#include <map>

#include <cufft.h>

#include "tessera/base/detail/format.h"
#include "tessera/tensor/cuda/cuda_kernels.h"
#include "tessera/tensor/cuda/gpu.h"
#include "tessera/tensor/cuda/library.h"

namespace tessera::detail::cuda {
namespace {

/// Each plan keeps its twiddle factors on the GPU.
constexpr size_t kMostFftPlans = 64;

struct Cufft {
  Library library{text("libcufft.so.{}", CUFFT_VER_MAJOR), TESSERA_CUBLAS_FOLDER, "cufftCreate"};
  TESSERA_IMPORT(create, cufftCreate);
  TESSERA_IMPORT(destroy, cufftDestroy);
  TESSERA_IMPORT(set_auto_allocation, cufftSetAutoAllocation);
  TESSERA_IMPORT(make_plan, cufftMakePlanMany64);
  TESSERA_IMPORT(set_stream, cufftSetStream);
  TESSERA_IMPORT(set_work_area, cufftSetWorkArea);
  TESSERA_IMPORT(run_floats, cufftExecC2C);
  TESSERA_IMPORT(run_doubles, cufftExecZ2Z);
};

const Cufft& cufft() {
  static const Cufft functions;
  return functions;
}

void check_result(cufftResult result, std::string_view doing) {
  if (result != CUFFT_SUCCESS)
    fail("cuda: {} failed with cuFFT's error {}", doing, static_cast<int>(result));
}

/// For dense rows. The work area comes from the rank's allocator, for each run.
class FftPlan {
 public:
  FftPlan() { check_result(cufft().create(&handle_), "starting a Fourier transform"); }
  FftPlan(const FftPlan&) = delete;
  FftPlan& operator=(const FftPlan&) = delete;
  ~FftPlan() { cufft().destroy(handle_); }

  void prepare(int64_t rows, int64_t n, DType dtype) {
    long long points = n;  // NOLINT(google-runtime-int): cuFFT's type.
    check_result(cufft().set_auto_allocation(handle_, 0), "starting a Fourier transform");
    check_result(
        cufft().make_plan(handle_, 1, &points, nullptr, 1, n, nullptr, 1, n,
                          dtype == DType::complex64 ? CUFFT_C2C : CUFFT_Z2Z, rows, &work_bytes_),
        text("planning {} transforms of {} points", rows, n));
    check_result(cufft().set_stream(handle_, Gpu::current().stream()), "giving cuFFT its stream");
  }

  void run(const Tensor& x, int direction, const Tensor& out) const {
    const Tensor work =
        Tensor::empty({static_cast<int64_t>(work_bytes_) + 1}, DType::uint8, Device::cuda);
    check_result(cufft().set_work_area(handle_, on_gpu(work)), "giving cuFFT its work area");
    check_result(x.dtype() == DType::complex64
                     ? cufft().run_floats(handle_, on_gpu<cufftComplex>(x),
                                          on_gpu<cufftComplex>(out), direction)
                     : cufft().run_doubles(handle_, on_gpu<cufftDoubleComplex>(x),
                                           on_gpu<cufftDoubleComplex>(out), direction),
                 "a Fourier transform");
  }

 private:
  cufftHandle handle_ = 0;
  size_t work_bytes_ = 0;
};

}  // namespace

class FftPlans {
 public:
  const FftPlan& for_rows(int64_t rows, int64_t n, DType dtype) {
    const std::array key = {rows, n, item_size(dtype)};
    if (const auto known = plans_.find(key); known != plans_.end()) return *known->second;
    if (plans_.size() == kMostFftPlans) {
      // Queued transforms still need theirs.
      Gpu::current().synchronize();
      plans_.clear();
    }
    auto plan = std::make_unique<FftPlan>();
    plan->prepare(rows, n, dtype);
    return *(plans_[key] = std::move(plan));
  }

 private:
  std::map<std::array<int64_t, 3>, std::unique_ptr<FftPlan>> plans_;
};

void CudaKernels::fft(const Tensor& x, bool inverse, double scale, const Tensor& out) const {
  if (x.size(2) > 1) {
    const Tensor rows = x.transpose(1, 2).clone();
    const Tensor lines = rows.reshape({-1, x.size(1), 1});
    fft(lines, inverse, scale, lines);
    return copy(rows.transpose(1, 2), out);
  }
  std::shared_ptr<FftPlans>& plans = Gpu::current().fft_plans();
  if (!plans) plans = std::make_shared<FftPlans>();
  plans->for_rows(x.size(0), x.size(1), x.dtype())
      .run(x, inverse ? CUFFT_INVERSE : CUFFT_FORWARD, out);
  if (scale == 1) return;
  const Tensor parts = out.view_as_real();
  const Tensor factor = Tensor::full({}, scale, DType::float64);
  const Tensor* operands[] = {&parts, &factor};
  map(MapOp::mul, parts.dtype(), operands, parts);
}

}  // namespace tessera::detail::cuda
