// The changes of a tile's scores, as passes of their own before and after the softmax.

#include "tessera/tensor/cuda/teams.cuh"
#include "tessera/tensor/cuda/tile_rows.cuh"

namespace tessera::detail::cuda {
namespace {

template <class T>
struct ChangeArguments {
  TileRows rows;
  T* scores;
  T* derivatives;
};

template <class T>
__global__ void __launch_bounds__(kLargestTeam, 1)
    change_scores_kernel(const __grid_constant__ ChangeArguments<T> a) {
  for_each_row(a.rows.count, [&](int64_t r) {
    const RowChanges<T> row = QueryRow(a.rows, r).template changes<T>();
#pragma unroll 1
    for (int64_t i = threadIdx.x; i < a.rows.width; i += blockDim.x) {
      const int64_t at = r * a.rows.leading + i;
      const int64_t key[] = {a.rows.tile.keys.begin + i};
      T score[] = {a.scores[at]};
      T derivative[1];
      row.apply(key, score, derivative);
      a.scores[at] = score[0];
      if (a.derivatives) a.derivatives[at] = derivative[0];
    }
  });
}

/// The rows of a tile that share a row of the bias with row `r`. The first of them adds up their
/// gradients, so there are no atomics. With 2 key heads, the pairs 1 to 5 and a bias that serves
/// all batch rows, pair 1 sums the pairs 1, 3 and 5, and pair 2 the pairs 2 and 4.
class SharedBiasRow {
 public:
  __device__ SharedBiasRow(const TileRows& rows, int64_t r)
      : rows_(rows),
        strides_(rows.mask.changes.grad_bias.strides),
        pair_(r / rows.in_pair),
        within_(r % rows.in_pair),
        pair_step_(strides_[1] == 0 ? 1 : rows.mask.key_heads) {}

  __device__ bool is_first() const {
    return (pair_ < pair_step_ || !shares(pair_ - pair_step_)) &&
           (strides_[1] != 0 || within_ % rows_.mask.group == 0) &&
           (strides_[2] != 0 || within_ < rows_.mask.group);
  }

  /// Calls `body(row)` for each, if this is the first.
  template <class Body>
  __device__ void for_each(const Body& body) const {
    const int64_t group = rows_.mask.group;
    const int64_t heads = strides_[1] == 0 ? group : 1;
    const int64_t end = strides_[2] == 0 ? rows_.in_pair : within_ + 1;
#pragma unroll 1
    for (int64_t pair = pair_; pair < rows_.tile.pairs.end - rows_.tile.pairs.begin && shares(pair);
         pair += pair_step_) {
#pragma unroll 1
      for (int64_t row = within_; row < end; row += group) {
#pragma unroll 1
        for (int64_t head = 0; head < heads; ++head) body(pair * rows_.in_pair + row + head);
      }
    }
  }

 private:
  /// For a pair that is some steps away.
  __device__ bool shares(int64_t pair) const {
    const int64_t first = rows_.tile.pairs.begin;
    return strides_[0] == 0 ||
           (first + pair) / rows_.mask.key_heads == (first + pair_) / rows_.mask.key_heads;
  }

  const TileRows& rows_;
  const int64_t* strides_;
  int64_t pair_;
  int64_t within_;
  int64_t pair_step_;
};

template <class T>
struct ThroughChangesArguments {
  TileRows rows;
  const T* grad_changed;
  const T* derivatives;
  Elements grad_scores;
};

template <class T>
__global__ void __launch_bounds__(kLargestTeam, 1)
    through_changes_kernel(const __grid_constant__ ThroughChangesArguments<T> a) {
  const GpuMatrix& grad_bias = a.rows.mask.changes.grad_bias;
  // Where the keys share an element too, the first column sums them all.
  const int64_t span = grad_bias.strides[3] == 0 ? a.rows.width : 1;
  for_each_row(a.rows.count, [&](int64_t r) {
    const SharedBiasRow shared(a.rows, r);
    const bool sums = grad_bias.data && shared.is_first();
    const RowChanges<T> row = QueryRow(a.rows, r).template changes<T>();
#pragma unroll 1
    for (int64_t i = threadIdx.x; i < a.rows.width; i += blockDim.x) {
      const int64_t at = r * a.rows.leading + i;
      a.grad_scores.store_float(at, a.grad_changed[at] * a.derivatives[at]);
      if (!sums || i + span > a.rows.width) continue;
      double total = 0;
      shared.for_each([&](int64_t other) {
#pragma unroll 1
        for (int64_t j = i; j < i + span; ++j) total += a.grad_changed[other * a.rows.leading + j];
      });
      row.grad_bias(a.rows.tile.keys.begin + i) += static_cast<T>(total);
    }
  });
}

}  // namespace

void change_scores(const GpuMask& mask, const AttentionTile& tile, const Tensor& scores,
                   const Tensor& derivatives) {
  const TileRows rows(mask, tile, scores);
  with_float_type(scores.dtype(), [&]<class T>(T) {
    launch(change_scores_kernel<T>, team_each(rows.count, rows.width),
           {rows, on_gpu<T>(scores), on_gpu<T>(derivatives)});
  });
}

void through_changes(const GpuMask& mask, const AttentionTile& tile, const Tensor& grad_changed,
                     const Tensor& derivatives, const Tensor& grad_scores) {
  const TileRows rows(mask, tile, grad_changed);
  with_float_type(grad_changed.dtype(), [&]<class T>(T) {
    launch(through_changes_kernel<T>, team_each(rows.count, rows.width),
           {rows, on_gpu<T>(grad_changed), on_gpu<T>(derivatives), Elements(grad_scores)});
  });
}

}  // namespace tessera::detail::cuda
