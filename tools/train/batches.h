#pragma once

#include <optional>

#include "tessera/models/training.h"

#include "tools/train/corpus.h"
#include "tools/train/train_flags.h"

namespace tessera::tools {

/// The batches of `--text` or `--data`.
class TrainingBatches {
 public:
  /// `options` has the model's tokens, and the flags give the rest. A resumed run goes on where it
  /// was.
  TrainingBatches(const TrainFlags& flags, models::JsonlOptions options);

  Batch batch_of(int64_t step);
  /// Notes what it reads, and how far it is, for a checkpoint.
  void describe(RunSettings& settings) const;
  /// "5000 tokens" or "12 examples"
  std::string size_in_words() const;
  /// Some tokens with which a sample can start.
  std::vector<int64_t> opening(int64_t count);
  /// Of the examples that were read so far; zero for a plain text.
  int64_t longest() const { return data_ ? data_->longest() : 0; }

  std::vector<std::string> warnings;

 private:
  const TrainFlags& flags_;
  std::optional<Corpus> text_;
  std::optional<models::JsonlBatches> data_;
  std::string checksum_;
};

/// The files of `--eval`.
class EvaluationSet {
 public:
  EvaluationSet(const TrainFlags& flags, models::JsonlOptions options);

  /// Over all of them. A plain text is cut into rows of `--length`.
  models::Evaluation evaluate(const models::Decoder& model);
  int64_t longest() const { return data_ ? data_->longest() : 0; }

 private:
  const TrainFlags& flags_;
  std::vector<int64_t> text_;
  std::optional<models::JsonlBatches> data_;
};

}  // namespace tessera::tools
