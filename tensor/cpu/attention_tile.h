#pragma once

#include <utility>
#include <vector>

#include "tessera/tensor/cpu/attention_changes.h"
#include "tessera/tensor/cpu/attention_mask.h"
#include "tessera/tensor/cpu/matrix.h"
#include "tessera/tensor/cpu/row_math.h"
#include "tessera/tensor/detail/kernels.h"

namespace tessera::detail::cpu {

constexpr int64_t kQueryTile = 96;
constexpr int64_t kKeyTile = 256;
/// The distance of rows of scores. A power of two would crowd a column into a few cache sets.
constexpr int64_t kScoreStride = kKeyTile + 16;

/// What attention writes, and for backward also reads.
struct AttentionResults {
  const Tensor& out;
  const Tensor& lse;
};

struct AttentionGradients {
  const Tensor& out;
  const Tensor& q;
  const Tensor& k;
  const Tensor& v;
};

/// Some queries of one head, against one tile of keys at a time.
template <class T>
class QueryTile {
 public:
  /// `scratch` has room for two tiles of scores and one more row, and holds nothing between calls.
  QueryTile(const AttentionProblem& problem, const AttentionResults& results, int64_t head,
            Run queries, T* scratch)
      : problem_(problem),
        batch_(head / problem.q.shape()[1]),
        head_(head % problem.q.shape()[1]),
        key_head_(head_ / (problem.q.shape()[1] / problem.k.shape()[1])),
        mask_(problem, batch_),
        first_(queries.begin),
        rows_(queries.size()),
        depth_(problem.q.shape()[3]),
        value_depth_(problem.v.shape()[3]),
        out_(query_rows(results.out)),
        lse_(query_rows(results.lse)),
        scores_(scratch),
        grad_scores_(scratch + rows_ * kScoreStride),
        tangents_(scratch + 2 * rows_ * kScoreStride),
        changes_scores_(problem.changes.any()) {
    for (int64_t r = 0; r < rows_; ++r) reach_[r] = mask_.reach(first_ + r);
  }

  /// The keys outside which no query sees any.
  Run reach() const { return {reach_[0].begin, reach_[rows_ - 1].end}; }

  /// Earlier blocks count as one key whose score is their log-sum-exp and whose value is `out`.
  /// Until `finish_forward`, `lse` holds the highest score and `out` is not normalised.
  void start_forward() {
    for (int64_t r = 0; r < rows_; ++r) of_row_[r] = lse_[r] == kNothing<T> ? 0 : 1;
  }

  void forward(Run keys) {
    if (!score(keys)) return;
    for (int64_t r = 0; r < rows_; ++r) {
      const Run seen = masked(r, keys);
      if (seen.size() == 0) continue;
      T* row = scores_ + r * kScoreStride + (seen.begin - keys.begin);
      const T top = greatest(lse_[r], row, seen.size());
      const T shift = top == kNothing<T> ? T(0) : top;
      if (top != lse_[r]) {
        const T shrink = of_row_[r] == 0 ? T(1) : std::exp(lse_[r] - shift);
        of_row_[r] *= shrink;
        scale_row(r, shrink);
        lse_[r] = top;
      }
      of_row_[r] += exponentiate(row, seen.size(), shift);
      if (mask_.drops()) {
        mask_.for_each_factor<T>(head_, first_ + r, seen,
                                 [row](int64_t i, T factor) { row[i] *= factor; });
      }
    }
    add_product(out_, rows_, value_depth_, keys.size(), {scores_, kScoreStride},
                keys_of(problem_.v, keys), 1);
    set_aside(out_, value_depth_);
  }

  void finish_forward() {
    take_back(out_);
    for (int64_t r = 0; r < rows_; ++r) {
      if (of_row_[r] == 0 || of_row_[r] == 1) continue;
      scale_row(r, static_cast<T>(1 / of_row_[r]));
      lse_[r] += std::log(of_row_[r]);
    }
  }

  void start_backward(const AttentionGradients& grads) {
    const Matrix<T> g = queries_of(grads.out);
    for (int64_t r = 0; r < rows_; ++r) {
      of_row_[r] = dot(g.from(r, 0).data, out_ + r * value_depth_, value_depth_);
    }
  }

  void backward(Run keys, const AttentionGradients& grads) {
    if (!score(keys)) return;
    const int64_t columns = keys.size();
    const Matrix<T> g = queries_of(grads.out);
    multiply_cached(Product<T>{rows_, columns, value_depth_, g,
                               keys_of(problem_.v, keys).transpose(), grad_scores_, kScoreStride});
    for (int64_t r = 0; r < rows_; ++r) {
      const Run seen = masked(r, keys);
      zero_outside(seen, keys, grad_scores_ + r * kScoreStride);
      const int64_t offset = r * kScoreStride + (seen.begin - keys.begin);
      through_softmax(r, seen, offset);
      if (changes_scores_) changes(r, seen).backward(grad_scores_ + offset, tangents_);
    }
    const auto scale = static_cast<T>(problem_.scale);
    const Matrix<T> slopes{grad_scores_, kScoreStride};
    add_product(key_rows(grads.v, keys), columns, value_depth_, rows_,
                {scores_, kScoreStride, true}, g, 1);
    add_product(query_rows(grads.q), rows_, depth_, columns, slopes, keys_of(problem_.k, keys),
                scale);
    add_product(key_rows(grads.k, keys), columns, depth_, rows_, slopes.transpose(),
                queries_of(problem_.q), scale);
    set_aside(query_rows(grads.q), depth_);
  }

  void finish_backward(const AttentionGradients& grads) const { take_back(query_rows(grads.q)); }

 private:
  /// After every few tiles of keys, the rows' sums move into float64, so that they do not drift.
  void set_aside(T* sums, int64_t width) {
    constexpr int64_t kTilesInSum = 4;
    if (++tiles_ % kTilesInSum != 0) return;
    earlier_.resize(rows_ * width);
    for (size_t i = 0; i < earlier_.size(); ++i) earlier_[i] += std::exchange(sums[i], T(0));
  }

  void take_back(T* sums) const {
    for (size_t i = 0; i < earlier_.size(); ++i) sums[i] = static_cast<T>(sums[i] + earlier_[i]);
  }

  /// Narrows `keys` to those that matter and fills the scores. False if all are masked.
  bool score(Run& keys) const {
    keys = {std::max(keys.begin, reach().begin), std::min(keys.end, reach().end)};
    if (keys.begin >= keys.end) return false;
    keys = mask_.trim({first_, first_ + rows_}, keys);
    const auto reaches = [keys](Run reach) {
      return reach.begin < keys.end && keys.begin < reach.end;
    };
    if (keys.size() == 0 || std::none_of(reach_, reach_ + rows_, reaches)) return false;
    multiply_cached(Product<T>{rows_, keys.size(), depth_, queries_of(problem_.q),
                               keys_of(problem_.k, keys).transpose(), scores_, kScoreStride,
                               static_cast<T>(problem_.scale)});
    return true;
  }

  /// To a dense `c` of [m, n].
  static void add_product(T* c, int64_t m, int64_t n, int64_t k, Matrix<T> a, Matrix<T> b,
                          T alpha) {
    multiply_cached(Product<T>{m, n, k, a, b, c, n, alpha, true});
  }

  RowChanges<T> changes(int64_t row, Run keys) const {
    return {problem_, batch_, head_, first_ + row, keys};
  }

  /// The part of `keys` in the row's reach. Scores outside it become a weight of zero. Those inside
  /// are changed, and become -inf if they are hidden.
  Run masked(int64_t row, Run keys) const {
    T* scores = scores_ + row * kScoreStride;
    const int64_t begin = std::clamp(reach_[row].begin, keys.begin, keys.end);
    const Run seen{begin, std::clamp(reach_[row].end, begin, keys.end)};
    zero_outside(seen, keys, scores);
    T* inside = scores + (seen.begin - keys.begin);
    if (changes_scores_) changes(row, seen).apply(inside, tangents_);
    mask_.hide(first_ + row, seen, inside);
    return seen;
  }

  static void zero_outside(Run seen, Run keys, T* row) {
    std::fill(row, row + (seen.begin - keys.begin), T(0));
    std::fill(row + (seen.end - keys.begin), row + keys.size(), T(0));
  }

  /// x[i] = exp(x[i] - shift), with no x[i] above the shift. Returns their sum.
  [[gnu::flatten]] static T exponentiate(T* x, int64_t count, T shift) {
    Vector<T> sum = {};
    in_vectors<T>(count, [&](int64_t i, int64_t n) {
      const Vector<T> term = exp_of<true>(load(x + i, n) - shift);
      store(term, x + i, n);
      sum += first_lanes(term, n, T(0));
    });
    return sum_of_lanes<T>(sum);
  }

  /// Turns scores into the weights that were used, and their gradients into those of the scores.
  [[gnu::flatten]] void through_softmax(int64_t row, Run seen, int64_t offset) const {
    T* weights = scores_ + offset;
    T* grads = grad_scores_ + offset;
    const T shift = lse_[row] == kNothing<T> ? T(0) : lse_[row];
    const auto expected = static_cast<T>(of_row_[row]);
    if (!mask_.drops()) {
      return in_vectors<T>(seen.size(), [&](int64_t i, int64_t n) {
        const Vector<T> weight = exp_of<true>(load(weights + i, n) - shift);
        store(weight, weights + i, n);
        store(weight * (load(grads + i, n) - expected), grads + i, n);
      });
    }
    exponentiate(weights, seen.size(), shift);
    mask_.for_each_factor<T>(head_, first_ + row, seen, [&](int64_t i, T factor) {
      grads[i] = weights[i] * (grads[i] * factor - expected);
      weights[i] *= factor;
    });
  }

  void scale_row(int64_t row, T factor) {
    T* y = out_ + row * value_depth_;
    for (int64_t i = 0; i < value_depth_; ++i) y[i] *= factor;
    if (earlier_.empty()) return;
    for (int64_t i = 0; i < value_depth_; ++i) earlier_[row * value_depth_ + i] *= factor;
  }

  T* rows_of(const Tensor& x, int64_t head, int64_t row) const {
    const Shape& strides = x.strides();
    return output<T>(x) + batch_ * strides[0] + head * strides[1] + row * strides[2];
  }
  T* query_rows(const Tensor& x) const { return rows_of(x, head_, first_); }
  T* key_rows(const Tensor& x, Run keys) const { return rows_of(x, key_head_, keys.begin); }
  static int64_t leading(const Tensor& x) { return std::max(x.strides()[2], x.shape()[3]); }
  Matrix<T> queries_of(const Tensor& x) const { return {query_rows(x), leading(x)}; }
  Matrix<T> keys_of(const Tensor& x, Run keys) const { return {key_rows(x, keys), leading(x)}; }

  const AttentionProblem& problem_;
  int64_t batch_;
  int64_t head_;
  int64_t key_head_;
  RowMask mask_;
  int64_t first_;
  int64_t rows_;
  int64_t depth_;
  int64_t value_depth_;
  T* out_;
  T* lse_;
  T* scores_;
  T* grad_scores_;
  /// Those of the soft cap, for one row.
  T* tangents_;
  bool changes_scores_;
  Run reach_[kQueryTile];
  /// Forward, the sum of a row's weights; backward, their gradients' expectation.
  double of_row_[kQueryTile];
  int64_t tiles_ = 0;
  std::vector<double> earlier_;
};

}  // namespace tessera::detail::cpu
