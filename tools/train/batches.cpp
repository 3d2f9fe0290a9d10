#include "tools/train/batches.h"

#include <algorithm>

#include <fmt/format.h>

#include "tessera/base/error.h"

namespace tessera::tools {
namespace {

const models::Tokenizer* tokenizer_in(const models::JsonlOptions& options) {
  return options.tokenizer ? &*options.tokenizer : nullptr;
}

/// Reads a batch ahead, so that data without any label is refused before the weights are read.
bool has_batch(models::JsonlBatches& data) {
  const models::JsonlPosition start = data.position();
  const bool found = data.next().has_value();
  data.seek(start);
  return found;
}

}  // namespace

TrainingBatches::TrainingBatches(const TrainFlags& flags, models::JsonlOptions options)
    : flags_(flags) {
  if (flags.data.empty()) {
    if (looks_like_jsonl(flags.text)) {
      warnings.push_back(flags.text +
                         " looks like JSONL, and --text learns it as it is, braces and all; --data "
                         "is probably meant");
    }
    text_.emplace(flags.text, tokenizer_in(options), flags.length);
    if (!text_->warning().empty()) warnings.push_back(text_->warning());
    checksum_ = fmt::format("{:016x}", text_->checksum());
    return;
  }
  options.shuffles = !flags.in_order;
  options.seed = flags.seed;
  data_.emplace(flags.data, options);
  checksum_ = fmt::format("{:016x}", data_->checksum());
  if (checksum_ == flags.saved.text_checksum) data_->seek(flags.saved.data_position);
  has_batch(*data_);
}

Batch TrainingBatches::batch_of(int64_t step) {
  if (data_) return *data_->next();
  return models::next_token_batch(flags_.in_order
                                      ? text_->consecutive_rows(flags_.batch, step)
                                      : text_->drawn_rows(flags_.batch, flags_.seed, step));
}

void TrainingBatches::describe(RunSettings& settings) const {
  settings.text_checksum = checksum_;
  if (data_) settings.data_position = data_->position();
}

std::string TrainingBatches::size_in_words() const {
  return data_ ? fmt::format("{} examples", data_->examples())
               : fmt::format("{} tokens", text_->size());
}

// Of data, it is the first example's prompt if that has one.
std::vector<int64_t> TrainingBatches::opening(int64_t count) {
  if (text_) return text_->opening(count);
  data_->seek({});
  const Batch batch = *data_->next();
  const auto first_row = [](const Tensor& x) { return x.narrow(0, 0, 1).to_vector<int64_t>(); };
  const std::vector<int64_t> labels = first_row(batch.labels);
  const int64_t prompt =
      std::ranges::find_if(labels, [](int64_t id) { return id != models::kNoLabel; }) -
      labels.begin();
  std::vector<int64_t> tokens = first_row(batch.tokens);
  tokens.resize(prompt > 0 ? prompt + 1
                           : std::min(count, std::ranges::count(first_row(batch.documents), 0)));
  return tokens;
}

EvaluationSet::EvaluationSet(const TrainFlags& flags, models::JsonlOptions options)
    : flags_(flags) {
  if (flags.eval.size() == 1 && !looks_like_jsonl(flags.eval[0])) {
    const Corpus corpus(flags.eval[0], tokenizer_in(options), 1);
    text_ = corpus.opening(corpus.size());
    return;
  }
  options.shuffles = options.repeats = false;
  if (!has_batch(data_.emplace(flags.eval, options))) {
    throw Error(fmt::format("{}: no example has a token to predict; give longer texts, or labels",
                            fmt::join(flags.eval, ", ")));
  }
}

models::Evaluation EvaluationSet::evaluate(const models::Decoder& model) {
  models::Evaluation total;
  if (data_) {
    data_->seek({});
    while (const std::optional<Batch> batch = data_->next())
      total.add(model, *batch, flags_.micro_batches);
  }
  const int64_t length = flags_.length;
  for (int64_t first = 0; first + 1 < std::ssize(text_); first += flags_.batch * length) {
    const int64_t count = std::min(flags_.batch * length, std::ssize(text_) - 1 - first);
    const auto rows = [&](int64_t start, int64_t padding) {
      std::vector<int64_t> ids(text_.begin() + start, text_.begin() + start + count);
      ids.resize(detail::round_up(count, length), padding);
      return Tensor::from(ids, {-1, length});
    };
    total.add(model, {rows(first, 0), rows(first + 1, models::kNoLabel)}, flags_.micro_batches);
  }
  return total;
}

}  // namespace tessera::tools
