#include "tessera/tensor/cuda/elements.cuh"
#include "tessera/tensor/cuda/walk.cuh"
#include "tessera/tensor/detail/draw.h"

namespace tessera::detail::cuda {
namespace {

struct RandomArguments {
  Table<> global_indices;
  Draw draw;
  bool whole_numbers;
  Elements out;
  int64_t count;
};

/// A thread takes two neighbours, which mostly share a Philox block.
__global__ void random_kernel(const __grid_constant__ RandomArguments a) {
  for_each_item(ceil_div(a.count, 2), [&](int64_t pair) {
    Draw draw = a.draw;
    for (int64_t i = 2 * pair; i < lesser(2 * pair + 2, a.count); ++i) {
      const int64_t index = offset_of(a.global_indices.data(), i);
      a.whole_numbers ? a.out.store(i, draw.integer(index)) : a.out.store(i, draw.real(index));
    }
  });
}

}  // namespace

void CudaKernels::random(const Distribution& distribution, GeneratorState state,
                         const Shape& global_shape, const Selection& held,
                         const Tensor& out) const {
  const Shape strides = row_major_strides(global_shape);
  std::vector<Region::Level> levels(held.size());
  for (int dim = 0; dim < global_shape.size(); ++dim) levels[dim] = {held[dim], strides[dim]};
  std::vector<int64_t> walk;
  encode_walk(levels, walk);
  Tensor table;
  launch(random_kernel, thread_each(ceil_div(out.numel(), 2)),
         {Table<>(walk, table), Draw(distribution, state, out.dtype()),
          distribution.kind >= Distribution::Kind::integers, Elements(out), out.numel()});
}

}  // namespace tessera::detail::cuda
