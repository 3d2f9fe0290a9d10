#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tessera/context_parallel/batch.h"
#include "tessera/models/text/tokenizer.h"

namespace tessera::models {

struct JsonlOptions {
  /// Rows in a batch, over all ranks, and tokens in a row.
  int64_t batch = 8;
  int64_t length = 512;
  /// Without one, the bytes of a text are its tokens.
  std::optional<Tokenizer> tokenizer = {};
  /// It follows each text and completion, so that the model learns to stop.
  std::optional<int64_t> end_token = {};
  /// Ids from this on are refused.
  int64_t vocabulary = INT64_MAX;
  /// Each pass over the files takes its own order, from the seed.
  bool shuffles = true;
  uint64_t seed = 0;
  /// Otherwise there is one pass, whose last batch may have fewer rows.
  bool repeats = true;
};

/// Where a reader stands, for a checkpoint. It holds for any batch size and row length.
struct JsonlPosition {
  int64_t pass = 0;
  /// How many examples of that pass are done, and how many tokens of the next.
  int64_t examples = 0;
  int64_t tokens = 0;
};

/// Batches for training from JSONL files of any size, the same on every rank. A line is an example:
///
///   {"text": "..."}                           the loss is on all of it
///   {"prompt": "...", "completion": "..."}    the loss is on the completion
///   {"input_ids": [...], "labels": [...]}     as for transformers: unshifted, and -100 for none
///
/// Examples are packed into rows as documents of their own. One that does not fit starts the next
/// row, and one that is longer than a row is cut into documents of that length.
class JsonlBatches {
 public:
  /// Reads the files once, to refuse a bad line by its number before any work is done.
  JsonlBatches(const std::vector<std::string>& files, JsonlOptions options);
  ~JsonlBatches();

  /// Empty only at the end of a single pass.
  std::optional<Batch> next();

  JsonlPosition position() const;
  void seek(const JsonlPosition& position);

  int64_t examples() const;
  /// The least `length` that would have cut none of the examples that were read so far.
  int64_t longest() const;
  /// Of the examples, however their lines are written.
  uint64_t checksum() const;

 private:
  class Packer;

  std::unique_ptr<Packer> packer_;
};

}  // namespace tessera::models
