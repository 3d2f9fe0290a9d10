#pragma once

#include <vector>

#include "tessera/models/decoder.h"

namespace tessera::models {

using Tokens = std::vector<int64_t>;

struct Sampling {
  /// Zero takes the likeliest token.
  double temperature = 0;
  /// Only so many of the likeliest are drawn from; zero for all.
  int64_t top_k = 0;
  /// Of those, only the fewest whose probabilities add up to this.
  double top_p = 1;
  /// As in transformers: the logit of a token that the text has already is divided by it, or
  /// multiplied if it is negative.
  double repetition_penalty = 1;
};

/// A token for each row of `logits`, [texts, vocabulary], the same on every mesh. It knows no
/// earlier tokens, and so applies no penalty.
Tokens choose_tokens(const DTensor& logits, const Sampling& sampling = {});

/// Continues texts side by side, with a cache of their keys and values. All ranks make the same
/// calls. The model runs without dropout. Stop reading a text's tokens when it has filled the
/// model's context: with learnt positions they mean nothing from there on, and once that holds for
/// all texts it is an error.
class Generator {
 public:
  /// `model` must outlive it.
  explicit Generator(const Decoder& model, const Sampling& sampling = {});

  /// Reads more tokens of each text. Only in the first call may their numbers differ, and the
  /// shorter texts are then padded at the front. Returns the logits after the last token, [texts,
  /// 1, vocabulary], or after each.
  DTensor feed(const std::vector<Tokens>& texts, bool all_logits = false);
  /// The next token of each text, which the next call feeds to the model first.
  Tokens next();

 private:
  DTensor replicated(const Tensor& x) const;

  const Decoder& model_;
  Sampling sampling_;
  KvCache cache_;
  /// How many tokens stand before each text, as a column; undefined if none do.
  DTensor padding_;
  int64_t most_padding_ = 0;
  /// Both are [texts, vocabulary]. The second is kept only for a penalty.
  DTensor logits_;
  DTensor is_seen_;
  std::vector<Tokens> unread_;
};

}  // namespace tessera::models
