#include "tessera/tensor/cuda/blas.h"

#include <algorithm>

#include <cublas_v2.h>

#include "tessera/base/detail/format.h"
#include "tessera/tensor/cuda.h"
#include "tessera/tensor/cuda/library.h"

namespace tessera::detail::cuda {
namespace {

/// Some kernels of cuBLAS have failed on batches beyond a grid's 65535 layers. This one is round,
/// so that later pieces are aligned like the first.
constexpr int64_t kLargestBatch = 65280;
/// The most memory for the copies of a matrix that a whole batch shares.
constexpr int64_t kMostRepeatedBytes = int64_t{16} << 20;

struct Cublas {
  Library library{text("libcublas.so.{}", CUBLAS_VER_MAJOR), TESSERA_CUBLAS_FOLDER,
                  "cublasCreate_v2"};
  TESSERA_IMPORT(create, cublasCreate_v2);
  TESSERA_IMPORT(destroy, cublasDestroy_v2);
  TESSERA_IMPORT(set_stream, cublasSetStream_v2);
  TESSERA_IMPORT(set_math_mode, cublasSetMathMode);
  TESSERA_IMPORT(status_name, cublasGetStatusName);
  TESSERA_IMPORT(gemm, cublasGemmEx_64);
  TESSERA_IMPORT(batched_gemm, cublasGemmStridedBatchedEx_64);
};

const Cublas& cublas() {
  static const Cublas functions;
  return functions;
}

void check_status(cublasStatus_t status, std::string_view doing) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    fail("cuda: {} failed with {}", doing, cublas().status_name(status));
  }
}

cudaDataType data_type(DType dtype) {
  if (dtype == DType::float16) return CUDA_R_16F;
  if (dtype == DType::bfloat16) return CUDA_R_16BF;
  return dtype == DType::float32 ? CUDA_R_32F : CUDA_R_64F;
}

cublasComputeType_t arithmetic(DType dtype) {
  if (dtype == DType::float64) return CUBLAS_COMPUTE_64F;
  const bool rounds = dtype == DType::float32 && tessera::cuda::allow_tf32();
  return rounds ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
}

/// cuBLAS is column-major, so it sees dense rows as the transpose. That is what the product
/// out' = b' a' needs, and dense columns are what it must be told to transpose.
struct Operand {
  explicit Operand(const Tensor& x) : tensor(x) {
    if (!describe()) {
      tensor = x.clone();
      describe();
    }
  }

  bool describe() {
    const Shape& shape = tensor.shape();
    const Shape& strides = tensor.strides();
    batch_stride = shape[0] == 1 ? 0 : strides[0];
    for (const int along : {2, 1}) {
      const int across = 3 - along;
      operation = along == 2 ? CUBLAS_OP_N : CUBLAS_OP_T;
      leading = shape[across] == 1 ? shape[along] : strides[across];
      const bool dense = shape[along] == 1 || strides[along] == 1;
      if (dense && leading >= shape[along] && batch_stride >= 0) return true;
    }
    return false;
  }

  Tensor tensor;
  cublasOperation_t operation = CUBLAS_OP_N;
  int64_t leading = 0;
  int64_t batch_stride = 0;
};

bool repeats(const Tensor& x) { return x.shape()[0] > 1 && x.strides()[0] == 0; }

/// How many matrices of `x` one call may take.
int64_t largest_piece(const Tensor& x) {
  const int64_t batch = std::min(x.shape()[0], kLargestBatch);
  if (!repeats(x)) return batch;
  return std::clamp<int64_t>(kMostRepeatedBytes / (x.nbytes() / x.shape()[0]), 1, batch);
}

/// An operand's batch in pieces. cuBLAS's manual forbids a batch stride of zero, so a shared matrix
/// is written out as often as one piece needs it.
class Pieces {
 public:
  Pieces(const Tensor& x, int64_t size)
      : repeats_(repeats(x)), source_(repeats_ ? x.narrow(0, 0, size) : x) {
    if (repeats(source_)) source_ = source_.clone();
  }

  Tensor at(int64_t first, int64_t count) const {
    return source_.narrow(0, repeats_ ? 0 : first, count);
  }

 private:
  bool repeats_;
  Tensor source_;
};

}  // namespace

void load_cublas() { cublas(); }

Blas::Blas(Gpu& gpu) {
  // A handle takes a workspace, for which the cache may have left no room.
  if (cublas().create(&handle_) != CUBLAS_STATUS_SUCCESS) {
    gpu.memory().release_cached();
    check_status(cublas().create(&handle_), "starting cuBLAS");
  }
  check_status(cublas().set_stream(handle_, gpu.stream()), "giving cuBLAS its stream");
  // Else a product of half types may round the partial sums of a split k.
  check_status(cublas().set_math_mode(handle_, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
               "setting the precision of cuBLAS");
}

Blas::~Blas() { cublas().destroy(handle_); }

void Blas::multiply(const Tensor& a, const Tensor& b, const Tensor& out, double alpha,
                    double beta) const {
  const int64_t batch = out.shape()[0];
  if (batch <= kLargestBatch && !repeats(a) && !repeats(b))
    return multiply_at_once(a, b, out, alpha, beta);
  const int64_t size = std::min(largest_piece(a), largest_piece(b));
  const Pieces left(a, size);
  const Pieces right(b, size);
  for (int64_t first = 0; first < batch; first += size) {
    const int64_t count = std::min(size, batch - first);
    multiply_at_once(left.at(first, count), right.at(first, count), out.narrow(0, first, count),
                     alpha, beta);
  }
}

void Blas::multiply_at_once(const Tensor& a, const Tensor& b, const Tensor& out, double alpha,
                            double beta) const {
  const Operand left(a);
  const Operand right(b);
  const int64_t batch = out.shape()[0];
  const int64_t m = out.shape()[1];
  const int64_t n = out.shape()[2];
  const int64_t k = a.shape()[2];
  const int64_t leading = m == 1 ? n : out.strides()[1];
  // The factors have the type of the arithmetic, not that of the matrices.
  const float narrow[] = {static_cast<float>(alpha), static_cast<float>(beta)};
  const bool wide = a.dtype() == DType::float64;
  const void* alpha_at = wide ? static_cast<const void*>(&alpha) : &narrow[0];
  const void* beta_at = wide ? static_cast<const void*>(&beta) : &narrow[1];
  const cudaDataType type = data_type(a.dtype());
  const cublasStatus_t status =
      batch == 1
          ? cublas().gemm(handle_, right.operation, left.operation, n, m, k, alpha_at,
                          on_gpu(right.tensor), type, right.leading, on_gpu(left.tensor), type,
                          left.leading, beta_at, on_gpu(out), data_type(out.dtype()), leading,
                          arithmetic(a.dtype()), CUBLAS_GEMM_DEFAULT)
          : cublas().batched_gemm(
                handle_, right.operation, left.operation, n, m, k, alpha_at, on_gpu(right.tensor),
                type, right.leading, right.batch_stride, on_gpu(left.tensor), type, left.leading,
                left.batch_stride, beta_at, on_gpu(out), data_type(out.dtype()), leading,
                out.strides()[0], batch, arithmetic(a.dtype()), CUBLAS_GEMM_DEFAULT);
  if (status == CUBLAS_STATUS_SUCCESS) return;
  check_status(status, text("the product of {}{} and {}", a.dtype(), a.shape(), b.shape()));
}

#if CUBLAS_VERSION >= 120500

bool Blas::multiply_group(std::span<const MatrixProduct> products, bool adds) const {
  // The library that is loaded may be older than the headers.
  static const auto grouped_gemm =
      cublas().library.find_if_present<decltype(cublasGemmGroupedBatchedEx_64)>(
          "cublasGemmGroupedBatchedEx_64");
  const DType dtype = products[0].out.dtype();
  if (grouped_gemm == nullptr || products[0].a.dtype() != dtype || products[0].b.dtype() != dtype)
    return false;

  // As in `multiply_at_once`, cuBLAS's first operand is b, and its m is our n.
  const auto count = std::ssize(products);
  std::vector<Tensor> copies;
  std::vector<cublasOperation_t> operations(2 * count);
  std::vector<int64_t> leading(3 * count);
  std::vector<int64_t> addresses(3 * count);
  std::vector<int64_t> extents(3 * count);
  for (int64_t i = 0; i < count; ++i) {
    const auto& [a, b, out] = products[i];
    int64_t at = i;
    for (const Operand& x : {Operand(b), Operand(a)}) {
      operations[at] = x.operation;
      leading[at] = x.leading;
      addresses[at] = reinterpret_cast<int64_t>(on_gpu(copies.emplace_back(x.tensor)));
      at += count;
    }
    leading[at] = out.size(2);
    addresses[at] = reinterpret_cast<int64_t>(on_gpu(out));
    extents[i] = out.size(2);
    extents[count + i] = out.size(1);
    extents[2 * count + i] = a.size(2);
  }
  const bool on_tensor_cores = is_half(dtype) || arithmetic(dtype) == CUBLAS_COMPUTE_32F_FAST_TF32;
  if (on_tensor_cores && std::ranges::any_of(addresses, [](int64_t at) { return at % 16 != 0; }))
    return false;

  // The lists of addresses lie on the GPU, and all others on the host.
  const Tensor table = Tensor::from(addresses).to(Device::cuda);
  void** const matrices = on_gpu<void*>(table);
  const Tensor alphas = Tensor::ones({count}, compute_type(dtype));
  const Tensor betas = Tensor::full({count}, adds ? 1 : 0, compute_type(dtype));
  const std::vector<int64_t> one_each(count, 1);
  const cudaDataType type = data_type(dtype);
  check_status(
      grouped_gemm(handle_, operations.data(), &operations[count], extents.data(), &extents[count],
                   &extents[2 * count], alphas.bytes(), matrices, type, leading.data(),
                   matrices + count, type, &leading[count], betas.bytes(), matrices + 2 * count,
                   type, &leading[2 * count], count, one_each.data(), arithmetic(dtype)),
      "a group of products");
  return true;
}

#else

bool Blas::multiply_group(std::span<const MatrixProduct> /*products*/, bool /*adds*/) const {
  return false;
}

#endif

}  // namespace tessera::detail::cuda
