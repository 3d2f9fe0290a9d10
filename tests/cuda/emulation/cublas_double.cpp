// cuBLAS's products, column-major as its manual defines them.

#include <algorithm>
#include <bit>
#include <vector>

#include <cublas_v2.h>

#include "tests/cuda/emulation/machine.h"

// NOLINTNEXTLINE(readability-identifier-naming): cuBLAS's header names it.
struct cublasContext {
  cudaStream_t stream = nullptr;
  bool keeps_sums_wide = false;
};

namespace emulation {
namespace {

size_t size_of(cudaDataType type) {
  if (type == CUDA_R_64F) return 8;
  return type == CUDA_R_32F ? 4 : 2;
}

/// A batch of `rows` by `columns`, as it is used: after the transposition.
struct Matrices {
  int64_t stored_rows() const { return operation == CUBLAS_OP_N ? rows : columns; }
  int64_t span() const { return leading * (rows + columns - stored_rows() - 1) + stored_rows(); }

  bool find(int64_t batch) {
    const bool aligned = reinterpret_cast<uintptr_t>(address) % size_of(type) == 0;
    if (!aligned) violation("cuBLAS: a matrix is misaligned");
    data = resolve(address, ((batch - 1) * stride + span()) * size_of(type), "cuBLAS");
    return data != nullptr;
  }

  std::byte* at(int64_t i, int64_t row, int64_t column) const {
    const int64_t offset =
        operation == CUBLAS_OP_N ? column * leading + row : row * leading + column;
    return data + (i * stride + offset) * size_of(type);
  }

  double load(const std::byte* element) const {
    if (type == CUDA_R_64F) return *reinterpret_cast<const double*>(element);
    if (type == CUDA_R_32F) return *reinterpret_cast<const float*>(element);
    if (type == CUDA_R_16F) return __half2float(*reinterpret_cast<const __half*>(element));
    return __bfloat162float(*reinterpret_cast<const __nv_bfloat16*>(element));
  }

  void store(std::byte* element, double value) const {
    const auto narrow = static_cast<float>(value);
    if (type == CUDA_R_64F) *reinterpret_cast<double*>(element) = value;
    if (type == CUDA_R_32F) *reinterpret_cast<float*>(element) = narrow;
    if (type == CUDA_R_16F) *reinterpret_cast<__half*>(element) = __float2half(narrow);
    if (type == CUDA_R_16BF) *reinterpret_cast<__nv_bfloat16*>(element) = __float2bfloat16(narrow);
  }

  /// Matrix `i`, dense and column-major. TF32 keeps ten bits of a float's fraction.
  template <class T>
  std::vector<T> dense(int64_t i, bool as_tf32) const {
    std::vector<T> values;
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = 0; row < rows; ++row) {
        const auto value = static_cast<T>(load(at(i, row, column)));
        const auto bits = std::bit_cast<uint32_t>(static_cast<float>(value));
        values.push_back(as_tf32 ? std::bit_cast<float>(bits & ~0x1fffU) : value);
      }
    }
    return values;
  }

  const void* address;
  cudaDataType type;
  cublasOperation_t operation;
  int64_t rows;
  int64_t columns;
  int64_t leading;
  int64_t stride;
  std::byte* data = nullptr;
};

struct Product {
  bool is_supported() const {
    if (a.type != b.type) return false;
    if (arithmetic == CUBLAS_COMPUTE_64F) return a.type == CUDA_R_64F && c.type == CUDA_R_64F;
    if (arithmetic == CUBLAS_COMPUTE_32F_FAST_TF32)
      return a.type == CUDA_R_32F && c.type == CUDA_R_32F;
    return arithmetic == CUBLAS_COMPUTE_32F && a.type != CUDA_R_64F &&
           (c.type == a.type || c.type == CUDA_R_32F);
  }

  /// Empty products and batches beyond a grid's layers are refused too, since versions of cuBLAS
  /// differ about them.
  bool is_well_formed() const {
    const auto fits = [this](const Matrices& x) {
      return x.rows > 0 && x.columns > 0 && x.leading >= x.stored_rows() &&
             (batch == 1 || x.stride > 0);
    };
    return batch > 0 && batch <= 65535 && fits(a) && fits(b) && fits(c) &&
           (batch == 1 || c.stride >= c.span());
  }

  template <class T>
  void run(T alpha, T beta) {
    if (!a.find(batch) || !b.find(batch) || !c.find(batch)) return;
    const bool as_tf32 = arithmetic == CUBLAS_COMPUTE_32F_FAST_TF32;
    for (int64_t i = 0; i < batch; ++i) {
      const std::vector<T> left = a.dense<T>(i, as_tf32);
      const std::vector<T> right = b.dense<T>(i, as_tf32);
      for (int64_t column = 0; column < c.columns; ++column) {
        std::vector<T> sums(c.rows);
        for (int64_t l = 0; l < a.columns; ++l) {
          const T factor = right[column * b.rows + l];
          for (int64_t row = 0; row < c.rows; ++row) sums[row] += left[l * a.rows + row] * factor;
        }
        for (int64_t row = 0; row < c.rows; ++row) {
          std::byte* element = c.at(i, row, column);
          c.store(element, beta == 0 ? alpha * sums[row]
                                     : alpha * sums[row] + beta * static_cast<T>(c.load(element)));
        }
      }
    }
  }

  Matrices a;
  Matrices b;
  Matrices c;
  int64_t batch;
  cublasComputeType_t arithmetic;
};

template <class T>
Queue::Task task_of(Product product, const void* alpha, const void* beta) {
  return [product, alpha = *static_cast<const T*>(alpha),
          beta = *static_cast<const T*>(beta)]() mutable {
    product.run(alpha, beta);
    return true;
  };
}

[[maybe_unused]] const void* address_in(const void* const* entry, bool on_tensor_cores) {
  const std::byte* stored = resolve(entry, sizeof(void*), "cuBLAS");
  const void* address = stored ? *reinterpret_cast<const void* const*>(stored) : nullptr;
  if (on_tensor_cores && reinterpret_cast<uintptr_t>(address) % 16 != 0)
    violation("cuBLAS: a matrix of a group is misaligned");
  return address;
}

}  // namespace
}  // namespace emulation

using namespace emulation;

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  *handle = new cublasContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  handle->keeps_sums_wide = (mode & CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION) != 0;
  return CUBLAS_STATUS_SUCCESS;
}

const char* cublasGetStatusName(cublasStatus_t /*status*/) { return "an emulated error"; }

cublasStatus_t cublasGemmStridedBatchedEx_64(
    cublasHandle_t handle, cublasOperation_t on_a, cublasOperation_t on_b, int64_t m, int64_t n,
    int64_t k, const void* alpha, const void* a, cudaDataType a_type, int64_t a_leading,
    long long a_stride, const void* b, cudaDataType b_type, int64_t b_leading, long long b_stride,
    const void* beta, void* c, cudaDataType c_type, int64_t c_leading, long long c_stride,
    int64_t batch, cublasComputeType_t arithmetic, cublasGemmAlgo_t /*algorithm*/) {
  const Product product{{a, a_type, on_a, m, k, a_leading, a_stride},
                        {b, b_type, on_b, k, n, b_leading, b_stride},
                        {c, c_type, CUBLAS_OP_N, m, n, c_leading, c_stride},
                        batch,
                        arithmetic};
  if (!thread_has_context()) violation("cuBLAS: the thread has no context");
  const Lock lock = lock_machine();
  const std::shared_ptr<Queue> queue = queue_of(handle->stream, "cuBLAS");
  if (!queue || !product.is_supported() || !product.is_well_formed()) {
    violation("cuBLAS: the types, sizes or strides of a product are not allowed");
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  if (size_of(c_type) == 2 && !handle->keeps_sums_wide) violation("cuBLAS may round partial sums");
  ++controls.launches;
  queue->push(arithmetic == CUBLAS_COMPUTE_64F ? task_of<double>(product, alpha, beta)
                                               : task_of<float>(product, alpha, beta));
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx_64(cublasHandle_t handle, cublasOperation_t on_a,
                               cublasOperation_t on_b, int64_t m, int64_t n, int64_t k,
                               const void* alpha, const void* a, cudaDataType a_type,
                               int64_t a_leading, const void* b, cudaDataType b_type,
                               int64_t b_leading, const void* beta, void* c, cudaDataType c_type,
                               int64_t c_leading, cublasComputeType_t arithmetic,
                               cublasGemmAlgo_t algorithm) {
  return cublasGemmStridedBatchedEx_64(handle, on_a, on_b, m, n, k, alpha, a, a_type, a_leading, 0,
                                       b, b_type, b_leading, 0, beta, c, c_type, c_leading, 0, 1,
                                       arithmetic, algorithm);
}

#if CUBLAS_VERSION >= 120500

// The lists of addresses lie on the GPU, so they are read only when the stream comes to the call.
cublasStatus_t cublasGemmGroupedBatchedEx_64(
    cublasHandle_t handle, const cublasOperation_t* on_a, const cublasOperation_t* on_b,
    const int64_t* m, const int64_t* n, const int64_t* k, const void* alpha, const void* const* a,
    cudaDataType a_type, const int64_t* a_leading, const void* const* b, cudaDataType b_type,
    const int64_t* b_leading, const void* beta, void* const* c, cudaDataType c_type,
    const int64_t* c_leading, int64_t groups, const int64_t* group_sizes,
    cublasComputeType_t arithmetic) {
  if (!thread_has_context()) violation("cuBLAS: the thread has no context");
  const Lock lock = lock_machine();
  const std::shared_ptr<Queue> queue = queue_of(handle->stream, "cuBLAS");
  const bool is_wide = arithmetic == CUBLAS_COMPUTE_64F;
  const bool on_tensor_cores = size_of(a_type) == 2 || arithmetic == CUBLAS_COMPUTE_32F_FAST_TF32;
  ++controls.launches;
  for (int64_t group = 0, entry = 0; group < groups; ++group) {
    const Product outline{{nullptr, a_type, on_a[group], m[group], k[group], a_leading[group], 0},
                          {nullptr, b_type, on_b[group], k[group], n[group], b_leading[group], 0},
                          {nullptr, c_type, CUBLAS_OP_N, m[group], n[group], c_leading[group], 0},
                          1,
                          arithmetic};
    if (!queue || a_type != c_type || !outline.is_supported() || !outline.is_well_formed()) {
      violation("cuBLAS: the types, sizes or strides of a group are not allowed");
      return CUBLAS_STATUS_INVALID_VALUE;
    }
    const auto factor = [&](const void* list) -> double {
      return is_wide ? static_cast<const double*>(list)[group]
                     : static_cast<const float*>(list)[group];
    };
    for (const int64_t end = entry + group_sizes[group]; entry < end; ++entry) {
      queue->push([=, product = outline, alpha = factor(alpha), beta = factor(beta)]() mutable {
        product.a.address = address_in(a + entry, on_tensor_cores);
        product.b.address = address_in(b + entry, on_tensor_cores);
        product.c.address = address_in(c + entry, on_tensor_cores);
        is_wide ? product.run(alpha, beta)
                : product.run(static_cast<float>(alpha), static_cast<float>(beta));
        return true;
      });
    }
  }
  return CUBLAS_STATUS_SUCCESS;
}

#endif

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
