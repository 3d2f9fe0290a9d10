// A thread takes one column of one bag, so neighbouring threads read neighbouring elements.

#include "tessera/tensor/cuda/elements.cuh"
#include "tessera/tensor/detail/scatter_sums.h"

namespace tessera::detail::cuda {
namespace {

template <class T>
struct BagArguments {
  Bags::Mode mode;
  Elements table;
  const int64_t* positions;
  const int64_t* starts;
  const int64_t* ends;
  /// Each may be null.
  const T* weights;
  const T* maxima;
  int64_t picks;
  int64_t width;
  int64_t count;
  Elements out;
};

template <class T>
__global__ void bag_kernel(const __grid_constant__ BagArguments<T> a) {
  for_each_item(a.count, [&](int64_t element) {
    const int64_t bag = element / a.width;
    const int64_t column = element - bag * a.width;
    const int64_t begin = greater<int64_t>(a.starts[bag], 0);
    const int64_t end = lesser(a.ends[bag], a.picks);
    const auto for_each_value = [&](int64_t first, int64_t last, const auto& use) {
      for (int64_t pick = first; pick < last; ++pick) {
        const int64_t row = a.positions[pick];
        if (row >= 0) use(pick, a.table.template load_float<T>(row * a.width + column));
      }
    };
    if (a.mode == Bags::Mode::sum) {
      double total = 0;
      for (int64_t first = begin; first < end; first += kDirectTerms) {
        T sum = 0;
        for_each_value(first, lesser(first + kDirectTerms, end), [&](int64_t pick, T value) {
          sum += a.weights ? a.weights[pick] * value : value;
        });
        total += sum;
      }
      a.out.template at<T>(element) = static_cast<T>(total);
    } else if (a.mode == Bags::Mode::max) {
      T most = -kInfinity<T>;
      for_each_value(begin, end, [&](int64_t /*pick*/, T value) {
        most = apply<MapOp::maximum, T>(most, value, 0);
      });
      a.out.template at<T>(element) = most;
    } else {
      int64_t place = INT64_MAX;
      for_each_value(begin, end, [&](int64_t pick, T value) {
        if (value == a.maxima[element] || is_nan(value)) place = lesser(place, pick - begin);
      });
      a.out.template at<int64_t>(element) = place;
    }
  });
}

}  // namespace

void CudaKernels::reduce_bags(const Bags& bags, const Tensor& out) const {
  with_float_type(bags.table.dtype(), [&]<class T>(T) {
    launch(
        bag_kernel<T>, thread_each(out.numel()),
        {bags.mode, Elements(bags.table), on_gpu<int64_t>(bags.positions),
         on_gpu<int64_t>(bags.starts), on_gpu<int64_t>(bags.ends), on_gpu<T>(bags.weights),
         on_gpu<T>(bags.maxima), bags.positions.numel(), out.size(1), out.numel(), Elements(out)});
  });
}

}  // namespace tessera::detail::cuda
