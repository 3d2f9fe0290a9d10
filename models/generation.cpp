#include "tessera/models/generation.h"

#include <cmath>

#include "tessera/base/detail/format.h"
#include "tessera/dtensor/distribute.h"
#include "tessera/dtensor/grad_mode.h"
#include "tessera/mesh/detail/stage_mesh.h"
#include "tessera/models/detail/evaluating.h"
#include "tessera/models/detail/family.h"
#include "tessera/ops/ops.h"

namespace tessera::models {
namespace {

using detail::fail;

void check_sampling(const Sampling& sampling) {
  const auto [temperature, top_k, top_p, penalty] = sampling;
  if (!std::isfinite(temperature + penalty) || temperature < 0 || top_k < 0 ||
      !(top_p > 0 && top_p <= 1) || penalty <= 0) {
    fail(
        "Sampling: temperature {} and top_k {} must be 0 or more, top_p {} above 0 and at most 1, "
        "and repetition_penalty {} above 0",
        temperature, top_k, top_p, penalty);
  }
}

}  // namespace

Tokens choose_tokens(const DTensor& logits, const Sampling& sampling) {
  check_sampling(sampling);
  if (logits.ndim() != 2)
    fail("choose_tokens: the logits have the shape {}; they must be [texts, vocabulary]",
         logits.shape());
  if (sampling.temperature == 0) return argmax(logits, 1).to_vector<int64_t>();
  // Shifted first, so that a tiny temperature cannot overflow.
  const auto probabilities = [&](const DTensor& x) {
    return softmax(to(x - amax(x, 1, {.keepdim = true}), DType::float64) / sampling.temperature, 1);
  };
  if (sampling.top_k == 0 && sampling.top_p == 1)
    return multinomial(probabilities(logits), 1).to_vector<int64_t>();
  const int64_t vocabulary = logits.size(1);
  const auto [values, tokens] =
      topk(logits, sampling.top_k > 0 ? std::min(sampling.top_k, vocabulary) : vocabulary);
  const DTensor p = probabilities(values);
  const DTensor kept = where(cumsum(p, 1) - p < sampling.top_p, p, 0);
  return gather(tokens, 1, multinomial(kept, 1)).to_vector<int64_t>();
}

Generator::Generator(const Decoder& model, const Sampling& sampling)
    : model_(model), sampling_(sampling) {
  check_sampling(sampling);
}

DTensor Generator::replicated(const Tensor& x) const {
  return distribute_tensor(x, model_.mesh(), Placements(model_.mesh().ndim()),
                           {.from_own_copy = true});
}

DTensor Generator::feed(const std::vector<Tokens>& texts, bool all_logits) {
  if (!unread_.empty()) feed(std::exchange(unread_, {}));
  const int64_t count = std::ssize(texts);
  if (count == 0 || std::ranges::any_of(texts, &Tokens::empty) ||
      (logits_.defined() && count != logits_.size(0))) {
    fail(
        "Generator: it was fed {} texts; give the same number each time, and a token or more of "
        "each",
        count);
  }
  const int64_t length = std::ssize(*std::ranges::max_element(texts, {}, &Tokens::size));
  Tokens rows;
  Tokens padding;
  for (const Tokens& text : texts) {
    // The text's own token is the padding, so the penalty does not meet another.
    rows.insert(rows.end(), padding.emplace_back(length - std::ssize(text)), text[0]);
    rows.insert(rows.end(), text.begin(), text.end());
  }
  const int64_t context = model_.config().context;
  const bool learns_positions = !detail::family_of(model_.config().model_type).positions.empty();
  most_padding_ = logits_.defined() ? most_padding_ : std::ranges::max(padding);
  if (learns_positions && cache_.length + length - most_padding_ > context) {
    fail(
        "Generator: every text is longer than the {} positions that the model has learnt; start a "
        "new generator on their ends",
        context);
  }
  if (std::ranges::max(padding) > 0) {
    if (logits_.defined())
      fail(
          "Generator: only the first tokens of the texts may differ in number, and these have up "
          "to {}",
          length);
    padding_ = replicated(Tensor::from(padding, {count, 1}));
  }

  const detail::Evaluating scope(model_);
  const NoGrad inference;
  const DTensor tokens = replicated(Tensor::from(rows, {count, length}));
  DecoderInputs inputs{.cache = &cache_, .last_token_only = !all_logits};
  if (padding_.defined()) {
    const DTensor positions = arange(cache_.length + length, model_.mesh()) - padding_;
    inputs.key_mask = positions >= 0;
    // A long text may have used up the learnt positions, and is then carried along with the others.
    inputs.positions =
        clamp(narrow(positions, 1, -length, length), 0, learns_positions ? context - 1 : INT64_MAX);
  }
  DTensor logits = model_(tokens, inputs);
  // The last stage of a pipeline has them, and all ranks choose the token.
  if (detail::stage_of(logits.mesh()))
    logits = logits.redistribute(model_.mesh(), Placements(model_.mesh().ndim()));
  logits_ = select(logits, 1, -1);
  if (sampling_.repetition_penalty != 1) {
    if (!is_seen_.defined()) is_seen_ = zeros_like(logits_, {.dtype = DType::boolean});
    is_seen_ = scatter(is_seen_, 1, tokens, true);
  }
  return logits;
}

Tokens Generator::next() {
  if (!unread_.empty()) feed(std::exchange(unread_, {}));
  if (!logits_.defined()) fail("Generator: there is no text to continue; feed it first");
  if (any(isnan(logits_)).item<bool>())
    fail("Generator: the model gives NaN; its weights are damaged");
  DTensor logits = logits_;
  if (is_seen_.defined()) {
    const double penalty = sampling_.repetition_penalty;
    logits = to(logits, compute_type(logits.dtype()));
    logits = where(is_seen_, where(logits < 0, logits * penalty, logits / penalty), logits);
  }
  const Tokens chosen = choose_tokens(logits, sampling_);
  for (const int64_t token : chosen) unread_.push_back({token});
  return chosen;
}

}  // namespace tessera::models
