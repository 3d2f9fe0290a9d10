// Attention in tiles with a running softmax, so that memory is linear in the length.

#include <limits>

#include "tessera/tensor/cpu/cpu_kernels.h"
#include "tessera/tensor/cpu/matrix.h"
#include "tessera/tensor/cpu/parallel.h"
#include "tessera/tensor/cpu/row_math.h"

namespace tessera::detail::cpu {
namespace {

constexpr int64_t kQueryTile = 128;
constexpr int64_t kKeyTile = 512;

template <class T>
constexpr T kNothing = -std::numeric_limits<T>::infinity();

/// Some queries of one head, against one tile of keys at a time.
template <class T>
class QueryTile {
 public:
  QueryTile(const AttentionProblem& problem, int64_t batch, int64_t head, int64_t first)
      : problem_(problem),
        batch_(batch),
        head_(head),
        key_head_(head / (problem.q.shape()[1] / problem.k.shape()[1])),
        first_(first),
        rows_(std::min(kQueryTile, problem.q.shape()[2] - first)),
        depth_(problem.q.shape()[3]),
        value_depth_(problem.v.shape()[3]),
        keys_(visible_keys(rows_ - 1)) {}

  void forward(const Tensor& out, const Tensor& lse, T* scores) const {
    T* y = query_rows(out);
    std::fill_n(y, rows_ * value_depth_, T(0));
    T highest[kQueryTile];
    T total[kQueryTile] = {};
    std::fill_n(highest, rows_, kNothing<T>);
    for (int64_t key = 0; key < keys_; key += kKeyTile) {
      const int64_t columns = score(key, scores);
      for (int64_t r = 0; r < rows_; ++r) {
        T* row = scores + r * columns;
        const int64_t seen = mask(r, key, columns, row);
        const T top = fold<MapOp::maximum>(highest[r], seen, [row](int64_t i) { return row[i]; });
        const T shift = top == kNothing<T> ? T(0) : top;
        const T shrink = std::exp(highest[r] - shift);
        total[r] = total[r] * shrink + exponentiate(row, seen, shift);
        highest[r] = top;
        if (key > 0) scale_row(y + r * value_depth_, shrink);
      }
      multiply<T>({rows_,
                   value_depth_,
                   columns,
                   {scores, columns},
                   keys_of(problem_.v, key),
                   y,
                   value_depth_,
                   1,
                   true});
    }
    for (int64_t r = 0; r < rows_; ++r) {
      if (total[r] != 0) scale_row(y + r * value_depth_, 1 / total[r]);
      query_rows(lse)[r] = highest[r] + std::log(total[r]);
    }
  }

  void backward(const Tensor& out, const Tensor& lse, const Tensor& grad, const Tensor& grad_q,
                const Tensor& grad_k, const Tensor& grad_v, T* scores, T* grad_scores) const {
    const Matrix<T> g = queries_of(grad);
    const auto scale = static_cast<T>(problem_.scale);
    T expected[kQueryTile];
    for (int64_t r = 0; r < rows_; ++r) {
      expected[r] = dot(g.data + r * g.leading, query_rows(out) + r * value_depth_, value_depth_);
    }
    for (int64_t key = 0; key < keys_; key += kKeyTile) {
      const int64_t columns = score(key, scores);
      multiply<T>({rows_, columns, value_depth_, g, keys_of(problem_.v, key).transpose(),
                   grad_scores, columns});
      for (int64_t r = 0; r < rows_; ++r) {
        T* p = scores + r * columns;
        T* ds = grad_scores + r * columns;
        const int64_t seen = mask(r, key, columns, p);
        const T shift = query_rows(lse)[r];
        exponentiate(p, seen, shift == kNothing<T> ? T(0) : shift);
        for (int64_t i = 0; i < seen; ++i) ds[i] = p[i] * (ds[i] - expected[r]);
        std::fill(ds + seen, ds + columns, T(0));
      }
      multiply<T>({columns,
                   value_depth_,
                   rows_,
                   {scores, columns, true},
                   g,
                   key_rows(grad_v, key),
                   value_depth_,
                   1,
                   true});
      multiply<T>({rows_,
                   depth_,
                   columns,
                   {grad_scores, columns},
                   keys_of(problem_.k, key),
                   query_rows(grad_q),
                   depth_,
                   scale,
                   true});
      multiply<T>({columns,
                   depth_,
                   rows_,
                   {grad_scores, columns, true},
                   queries_of(problem_.q),
                   key_rows(grad_k, key),
                   depth_,
                   scale,
                   true});
    }
  }

 private:
  /// Positions ascend, so a query sees a leading stretch of the keys.
  int64_t visible_keys(int64_t row) const {
    const std::span<const int64_t> keys = problem_.key_positions;
    if (!problem_.causal) return std::ssize(keys);
    return std::upper_bound(keys.begin(), keys.end(), problem_.query_positions[first_ + row]) -
           keys.begin();
  }

  /// Fills `scores` for the keys from `key` on, and returns how many it took.
  int64_t score(int64_t key, T* scores) const {
    const int64_t columns = std::min(kKeyTile, keys_ - key);
    multiply<T>({rows_, columns, depth_, queries_of(problem_.q),
                 keys_of(problem_.k, key).transpose(), scores, columns,
                 static_cast<T>(problem_.scale)});
    return columns;
  }

  /// Zeroes the weights of the keys that the row cannot see, and returns how many it sees.
  int64_t mask(int64_t row, int64_t key, int64_t columns, T* weights) const {
    const int64_t seen = std::clamp<int64_t>(visible_keys(row) - key, 0, columns);
    std::fill(weights + seen, weights + columns, T(0));
    return seen;
  }

  void scale_row(T* row, T factor) const {
    for (int64_t i = 0; i < value_depth_; ++i) row[i] *= factor;
  }

  T* rows_of(const Tensor& x, int64_t head, int64_t row) const {
    const Shape& strides = x.strides();
    return output<T>(x) + batch_ * strides[0] + head * strides[1] + row * strides[2];
  }
  T* query_rows(const Tensor& x) const { return rows_of(x, head_, first_); }
  T* key_rows(const Tensor& x, int64_t key) const { return rows_of(x, key_head_, key); }
  static int64_t leading(const Tensor& x) { return std::max(x.strides()[2], x.shape()[3]); }
  Matrix<T> queries_of(const Tensor& x) const { return {query_rows(x), leading(x)}; }
  Matrix<T> keys_of(const Tensor& x, int64_t key) const { return {key_rows(x, key), leading(x)}; }

  const AttentionProblem& problem_;
  int64_t batch_;
  int64_t head_;
  int64_t key_head_;
  int64_t first_;
  int64_t rows_;
  int64_t depth_;
  int64_t value_depth_;
  int64_t keys_;
};

/// Calls `body(tile, scratch, more_scratch)` for every tile. The heads that share a key head stay
/// on one thread, since they add to the same gradients.
template <class T, class Body>
void for_each_tile(const AttentionProblem& problem, const Body& body) {
  const Shape& q = problem.q.shape();
  const Shape& k = problem.k.shape();
  const int64_t group = q[1] / k[1];
  const int64_t scores = std::min(kQueryTile, q[2]) * std::min(kKeyTile, k[2]);
  parallel_for(k[0] * k[1], group * q[2] * k[2] * q[3] / 4, [&](int64_t begin, int64_t end) {
    std::vector<T> scratch(2 * scores);
    for (int64_t head = begin * group; head < end * group; ++head) {
      for (int64_t first = 0; first < q[2]; first += kQueryTile) {
        body(QueryTile<T>(problem, head / q[1], head % q[1], first), scratch.data(),
             scratch.data() + scores);
      }
    }
  });
}

}  // namespace

void CpuKernels::attention(const AttentionProblem& problem, const Tensor& out,
                           const Tensor& lse) const {
  with_float_type(out.dtype(), [&]<class T>(T) {
    for_each_tile<T>(
        problem, [&](const QueryTile<T>& tile, T* scores, T*) { tile.forward(out, lse, scores); });
  });
}

void CpuKernels::attention_backward(const AttentionProblem& problem, const Tensor& out,
                                    const Tensor& lse, const Tensor& grad, const Tensor& grad_q,
                                    const Tensor& grad_k, const Tensor& grad_v) const {
  with_float_type(out.dtype(), [&]<class T>(T) {
    for_each_tile<T>(problem, [&](const QueryTile<T>& tile, T* scores, T* grad_scores) {
      tile.backward(out, lse, grad, grad_q, grad_k, grad_v, scores, grad_scores);
    });
  });
}

}  // namespace tessera::detail::cpu
