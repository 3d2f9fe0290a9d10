#pragma once

// The changes of scores in the fused kernels, which have no registers to spare for them. So a lane
// hands its scores through its local memory to a function that is not inlined. Plain attention only
// passes a branch, and no kernel is compiled twice.

#include "tessera/tensor/cuda/attention_changes.cuh"
#include "tessera/tensor/cuda/fused_tiles.cuh"

namespace tessera::detail::cuda {

/// A lane's part of the tile at `first_row` and `first_key`. With `kKeysDown`, the fragments have a
/// row for each key.
template <class Scores, bool kKeysDown>
class ChangedScores {
 public:
  /// Scales and changes the products q k'. It does nothing unless there are changes.
  __device__ __forceinline__ void apply(const FusedPair& pair, int first_row, int first_key,
                                        Scores& products) {
    if (!pair.in.mask.changes.any) return;
    through_memory(products, [&] { change(pair, first_row, first_key); });
  }

  /// Takes the gradients of the changed scores back through the cap. The kernel that goes along
  /// rows also adds them to that of the bias.
  __device__ __forceinline__ void backward(const FusedPair& pair, int first_row, int first_key,
                                           Scores& grads) {
    if (!pair.in.mask.changes.has_backward) return;
    through_memory(grads, [&] { go_back(pair, first_row, first_key); });
  }

 private:
  static constexpr int kQueries = kKeysDown ? Scores::kOwnColumns : Scores::kOwnRows;
  static constexpr int kKeys = kKeysDown ? Scores::kOwnRows : Scores::kOwnColumns;
  static constexpr int kAtOnce = kKeysDown ? 2 : 4;
  static_assert(kKeys % kAtOnce == 0);

  __device__ static int key_of(int j) { return kKeysDown ? Scores::row(j) : Scores::column(j); }

  template <class Body>
  __device__ __forceinline__ void through_memory(Scores& x, const Body& body) {
    const auto place = [&](int i, int j) -> float& {
      return kKeysDown ? values_[j][i] : values_[i][j];
    };
    x.for_each([&](float& value, int i, int j) { place(i, j) = value; });
    body();
    x.for_each([&](float& value, int i, int j) { value = place(i, j); });
  }

  /// Calls `body(i, changes)` for each of the lane's queries that exists.
  template <class Body>
  __device__ __forceinline__ static void for_each_query(const FusedPair& pair, int first_row,
                                                        const Body& body) {
#pragma unroll 1
    for (int i = 0; i < kQueries; ++i) {
      const int row = first_row + (kKeysDown ? Scores::column(i) : Scores::row(i));
      if (row >= pair.in.rows) break;
      body(i, RowChanges<float>(pair.mask, pair.query_of(row), pair.head_in_group(row)));
    }
  }

  __device__ __attribute__((noinline)) void change(FusedPair pair, int first_row, int first_key) {
    for_each_query(pair, first_row, [&](int i, const RowChanges<float>& row) {
#pragma unroll 1
      for (int first = 0; first < kKeys; first += kAtOnce) {
        int keys[kAtOnce];
        float scores[kAtOnce];
        float derivatives[kAtOnce];
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) {
          // A key past the last is hidden later, so any may stand in for it.
          keys[j] = lesser(first_key + key_of(first + j), pair.keys() - 1);
          scores[j] = scaled(values_[i][first + j], pair.in.scale);
        }
        row.apply(keys, scores, derivatives);
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) {
          values_[i][first + j] = scores[j];
          derivatives_[i][first + j] = derivatives[j];
        }
      }
    });
  }

  __device__ __attribute__((noinline)) void go_back(FusedPair pair, int first_row, int first_key) {
    const bool adds = !kKeysDown && pair.in.mask.changes.grad_bias.data != nullptr;
    for_each_query(pair, first_row, [&](int i, const RowChanges<float>& row) {
#pragma unroll 1
      for (int j = 0; j < kKeys; ++j) {
        const int key = first_key + key_of(j);
        if (adds && key < pair.keys()) row.grad_bias(key) += values_[i][j];
        values_[i][j] *= derivatives_[i][j];
      }
    });
  }

  float values_[kQueries][kKeys];
  float derivatives_[kQueries][kKeys];
};

}  // namespace tessera::detail::cuda
