#pragma once

#include "tessera/tensor/cuda/attention_mask.cuh"
#include "tessera/tensor/cuda/elements.cuh"

namespace tessera::detail::cuda {

/// The changes of the scores of one query of one head, which counts within the pair's group. `T` is
/// the compute type.
template <class T>
class RowChanges {
 public:
  __device__ RowChanges(const PairMask& pair, int64_t query, int64_t head)
      : mask_(pair.mask),
        batch_(pair.batch),
        head_(static_cast<int>(pair.key_head * pair.mask.group + head)),
        query_(query) {}

  /// For several local keys at once, so that their loads travel together. `derivatives` gets those
  /// of the changed scores by the given ones.
  template <int kCount, class Key>
  __device__ __forceinline__ void apply(const Key (&keys)[kCount], T (&scores)[kCount],
                                        T (&derivatives)[kCount]) const {
    const GpuChanges& changes = mask_.changes;
    const auto for_each = [](const auto& body) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) body(i);
    };
    const auto limit = static_cast<T>(changes.softcap);
    for_each([&](int i) {
      const T tangent = limit == 0 ? 0 : std::tanh(scores[i] / limit);
      if (limit != 0) scores[i] = limit * tangent;
      derivatives[i] = 1 - tangent * tangent;
    });
    const auto add_bias = [&]<class Stored>(Stored /*type*/) {
      for_each([&](int i) { scores[i] += converted<T>(element<Stored>(changes.bias, keys[i])); });
    };
    if (changes.bias.data) {
      if (changes.bias.dtype == DType::bfloat16) add_bias(__nv_bfloat16());
      if (changes.bias.dtype == DType::float16) add_bias(__half());
      if (changes.bias.dtype == DType::float32) add_bias(float());
      if (changes.bias.dtype == DType::float64) add_bias(double());
    }
    if (changes.slopes) {
      const T slope = static_cast<const T*>(changes.slopes)[head_];
      const int64_t position = entry_of(mask_.query_positions, query_);
      for_each([&](int i) {
        const int64_t gap = entry_of(mask_.key_positions, keys[i]) - position;
        scores[i] -= slope * std::abs(static_cast<T>(gap));
      });
    }
    if (!changes.mask.data) return;
    for_each([&](int i) {
      if (element<uint8_t>(changes.mask, keys[i]) == 0) scores[i] = -kInfinity<T>;
    });
  }

  /// The element of the bias's gradient, to which only one thread may add.
  __device__ T& grad_bias(int64_t key) const { return element<T>(mask_.changes.grad_bias, key); }

 private:
  template <class Stored>
  __device__ Stored& element(const GpuMatrix& matrix, int64_t key) const {
    const int64_t column = mask_.changes.has_all_columns ? entry_of(mask_.key_positions, key) : key;
    return reinterpret_cast<Stored*>(
        matrix.data)[batch_ * matrix.strides[0] + head_ * matrix.strides[1] +
                     query_ * matrix.strides[2] + column * matrix.strides[3]];
  }

  const GpuMask& mask_;
  int batch_;
  int head_;
  int64_t query_;
};

}  // namespace tessera::detail::cuda
