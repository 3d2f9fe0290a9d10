#pragma once

#include <string>
#include <vector>

#include "tessera/models/text/tokenizer.h"
#include "tessera/tensor/tensor.h"

namespace tessera::tools {

/// A text to train on, without a byte-order mark and with CRLF read as a line feed.
class Corpus {
 public:
  /// An empty path means `demo_text()`. Without a tokenizer, its bytes are the tokens.
  /// `length` is that of a row, less its last target.
  Corpus(const std::string& path, const models::Tokenizer* tokenizer, int64_t length);

  /// In tokens.
  int64_t size() const { return ids_.empty() ? std::ssize(bytes_) : std::ssize(ids_); }
  /// Of the tokens.
  uint64_t checksum() const;
  /// What the user should know of the text, if anything.
  const std::string& warning() const { return warning_; }
  /// [count, length + 1], from places that depend only on the seed and the step.
  Tensor drawn_rows(int64_t count, uint64_t seed, int64_t step) const;
  /// The same from the start of the text on, each row after the last.
  Tensor consecutive_rows(int64_t count, int64_t step) const;
  /// The first tokens, up to `count`.
  std::vector<int64_t> opening(int64_t count) const;

 private:
  void append(int64_t first, int64_t count, std::vector<int64_t>& tokens) const;

  std::string bytes_;
  std::vector<int64_t> ids_;
  int64_t row_;
  std::string warning_;
};

/// Whether a file is named *.jsonl, or starts with a line that is a JSON object.
bool looks_like_jsonl(const std::string& path);

}  // namespace tessera::tools
