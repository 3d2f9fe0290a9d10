#include "tessera/tensor/cuda/device.h"
#include "tessera/tensor/cuda/elements.cuh"
#include "tessera/tensor/cuda/report.cuh"
#include "tessera/tensor/cuda/walk.cuh"
#include "tessera/tensor/detail/local_ops.h"
#include "tessera/tensor/detail/scatter_sums.h"

namespace tessera::detail::cuda {
namespace {

struct LocateArguments {
  /// Each run's first index and first position, and then a pair for the end.
  Table<> runs;
  int64_t run_count;
  int64_t extent;
  Check check;
  const int64_t* indices;
  int64_t* out;
  int64_t count;
};

__global__ void locate_kernel(const __grid_constant__ LocateArguments a) {
  for_each_item(a.count, [&](int64_t i) {
    const int64_t index = a.indices[i];
    a.out[i] = -1;
    if (index < 0 || index >= a.extent) return report(a.check, index, a.extent);
    if (a.run_count == 0) return;
    const int64_t* run = pair_at_or_below(a.runs.data(), a.run_count, index);
    const int64_t position = run[1] + index - run[0];
    if (index >= run[0] && position < run[3]) a.out[i] = position;
  });
}

struct RefusalArguments {
  const uint8_t* fault;
  Check check;
};

__global__ void refusal_kernel(const __grid_constant__ RefusalArguments a) {
  if (*a.fault != 0) report(a.check);
}

/// A strided [outer, n, inner] of int64.
struct Positions {
  explicit Positions(const Tensor& x)
      : data(on_gpu<int64_t>(x)), strides{x.strides()[0], x.strides()[1], x.strides()[2]} {}

  __device__ int64_t at(int64_t o, int64_t j, int64_t i) const {
    return data[o * strides[0] + j * strides[1] + i * strides[2]];
  }

  const int64_t* data;
  int64_t strides[3];
};

/// Between a `dense` [outer, length, inner], shaped like the positions, and an `indexed`
/// [outer, extent, inner].
template <class T>
struct Indexing {
  Indexing(const Tensor& at, const Tensor& dense_side, const Tensor& indexed_side)
      : positions(at),
        dense(on_gpu<T>(dense_side)),
        indexed(on_gpu<T>(indexed_side)),
        count(at.numel()),
        length(at.shape()[1]),
        inner(at.shape()[2]),
        extent(indexed_side.shape()[1]) {}

  template <class Body>
  __device__ void for_each(const Body& body) const {
    for_each_item(count, [&](int64_t element) {
      const int64_t line = element / inner;
      const int64_t o = line / length;
      body(element, o, line - o * length, element - line * inner);
    });
  }

  Positions positions;
  T* dense;
  T* indexed;
  int64_t count;
  int64_t length;
  int64_t inner;
  int64_t extent;
};

template <class T>
__global__ void gather_kernel(const __grid_constant__ Indexing<T> a) {
  a.for_each([&](int64_t element, int64_t o, int64_t j, int64_t i) {
    const int64_t position = a.positions.at(o, j, i);
    a.dense[element] = position < 0 ? T(0) : a.indexed[(o * a.extent + position) * a.inner + i];
  });
}

template <class T>
struct ScatterArguments {
  Indexing<T> indexing;
  /// Each line's j, in a stable sort by position.
  Positions order;
  /// The dense side, which may be of a half type.
  Elements terms;
  MapOp step;
};

/// The thread at the last of equal positions writes.
template <class T>
__global__ void overwrite_kernel(const __grid_constant__ ScatterArguments<T> arguments) {
  const Indexing<T>& a = arguments.indexing;
  a.for_each([&](int64_t /*element*/, int64_t o, int64_t place, int64_t i) {
    const int64_t j = arguments.order.at(o, place, i);
    const int64_t position = a.positions.at(o, j, i);
    const bool is_last = place + 1 == a.length ||
                         a.positions.at(o, arguments.order.at(o, place + 1, i), i) != position;
    if (position < 0 || !is_last) return;
    a.indexed[(o * a.extent + position) * a.inner + i] = a.dense[(o * a.length + j) * a.inner + i];
  });
}

/// The thread at the first of equal positions takes them all, in order. So sums have the CPU's
/// bits, which atomics would not give.
template <class T>
__global__ void scatter_kernel(const __grid_constant__ ScatterArguments<T> arguments) {
  const Indexing<T>& a = arguments.indexing;
  a.for_each([&](int64_t /*element*/, int64_t o, int64_t place, int64_t i) {
    const auto position_at = [&](int64_t at) {
      return a.positions.at(o, arguments.order.at(o, at, i), i);
    };
    const int64_t position = position_at(place);
    if (position < 0 || (place > 0 && position_at(place - 1) == position)) return;
    T& target = a.indexed[(o * a.extent + position) * a.inner + i];
    T value = target;
    const bool sums_floats = arguments.step == MapOp::add && std::is_floating_point_v<T>;
    const int64_t late = sums_floats ? place + kDirectTerms : a.length;
    double rest = 0;
    for (; place < a.length && position_at(place) == position; ++place) {
      const T term = arguments.terms.template load<T>(
          (o * a.length + arguments.order.at(o, place, i)) * a.inner + i);
      if (place < late) {
        value = reduction_step(arguments.step, value, term);
      } else {
        rest += term;
      }
    }
    target = place > late ? static_cast<T>(value + rest) : value;
  });
}

}  // namespace

void refuse_if(const Tensor& fault, std::string_view message) {
  launch(refusal_kernel, {1, dim3(1)},
         {on_gpu<uint8_t>(fault), Gpu::current().checks().with_message(message)});
}

void CudaKernels::locate(std::string_view op, const Tensor& indices, const Runs& held,
                         int64_t extent, const Tensor& out) const {
  std::vector<int64_t> runs;
  int64_t position = 0;
  for (const Run run : held) {
    runs.insert(runs.end(), {run.begin, position});
    position += run.size();
  }
  runs.insert(runs.end(), {extent, position});
  Tensor table;
  launch(locate_kernel, thread_each(out.numel()),
         {Table<>(runs, table), held.run_count(), extent, Gpu::current().checks().of_indices(op),
          on_gpu<int64_t>(indices), on_gpu<int64_t>(out), out.numel()});
}

void CudaKernels::gather(const Tensor& x, const Tensor& positions, const Tensor& out) const {
  with_item_type(item_size(x.dtype()), [&]<class T>(T) {
    launch(gather_kernel<T>, thread_each(out.numel()), Indexing<T>(positions, out, x));
  });
}

void CudaKernels::scatter(const Tensor& source, const Tensor& positions, std::optional<ReduceOp> op,
                          const Tensor& out) const {
  // Lines that are broadcast from one are sorted once.
  Tensor distinct = positions;
  for (const int dim : {0, 2}) {
    if (positions.strides()[dim] == 0) distinct = distinct.narrow(dim, 0, 1);
  }
  const Tensor order =
      local::sort(distinct, 1, positions.shape()[1], false).expand(positions.shape());
  const auto start = [&]<class T>(void (*kernel)(ScatterArguments<T>)) {
    launch(kernel, thread_each(source.numel()),
           {Indexing<T>(positions, source, out), Positions(order), Elements(source),
            step_of(op.value_or(ReduceOp::sum))});
  };
  if (op) return with_compute_type(out.dtype(), [&]<class T>(T) { start(scatter_kernel<T>); });
  with_item_type(item_size(out.dtype()), [&]<class T>(T) { start(overwrite_kernel<T>); });
}

}  // namespace tessera::detail::cuda
