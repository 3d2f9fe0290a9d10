#pragma once

#include <limits>

#include "tessera/tensor/detail/attention_reach.h"
#include "tessera/tensor/detail/draw.h"

namespace tessera::detail::cpu {

template <class T>
constexpr T kNothing = -std::numeric_limits<T>::infinity();

/// The mask and the dropout of one batch row, for the local queries and keys of a problem.
class RowMask : public RowReach {
 public:
  RowMask(const AttentionProblem& problem, int64_t batch)
      : RowReach(problem, batch), batch_(batch) {}

  /// Sets the scores of those `keys` to -inf that documents or padding hide from the query.
  template <class T>
  void hide(int64_t query, Run keys, T* scores) const {
    const int64_t* at = keys_.data() + keys.begin;
    if (documents_) {
      const int64_t own = document_of(query);
      for (int64_t i = 0; i < keys.size(); ++i) {
        scores[i] = documents_[at[i]] == own ? scores[i] : kNothing<T>;
      }
    }
    for (int64_t i = 0; visible_ && i < keys.size(); ++i) {
      scores[i] = visible_[at[i]] != 0 ? scores[i] : kNothing<T>;
    }
  }

  bool drops() const { return problem_.dropout.p > 0; }

  /// Calls `body(i, factor)` for each of `keys`, with zero for a dropped weight and else
  /// 1 / (1 - p).
  template <class T, class Body>
  void for_each_factor(int64_t head, int64_t query, Run keys, const Body& body) const {
    const AttentionDropout& dropout = problem_.dropout;
    const int64_t all_keys = problem_.mask.keys;
    const int64_t row = problem_.query_positions[query] - (all_keys - dropout.queries);
    const int64_t first =
        ((dropout.batch_indices[batch_] * dropout.heads + dropout.head_indices[head]) *
             dropout.queries +
         row) *
        all_keys;
    const Distribution kept{Distribution::Kind::bernoulli, 1 - dropout.p, 0};
    Draw draw(kept, dropout.state, DType::boolean);
    const auto gain = static_cast<T>(1 / (1 - dropout.p));
    for (int64_t i = 0; i < keys.size(); ++i) {
      body(i, draw.happens(first + keys_[keys.begin + i]) ? gain : T(0));
    }
  }

 private:
  int64_t batch_;
};

}  // namespace tessera::detail::cpu
