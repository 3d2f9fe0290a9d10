#pragma once

#include <istream>
#include <memory>
#include <random>
#include <string>

#include "tessera/tensor/tensor.h"

namespace tessera::examples {

/// A text whose bytes are the tokens. Only the rows that are drawn are read, so it may be of any
/// size.
class Corpus {
 public:
  /// An empty path means the project's own manual. `length` is that of a row, less its last target.
  Corpus(const std::string& path, int64_t length, uint64_t seed);

  int64_t size() const { return size_; }
  /// [rows, length + 1], from places that depend only on the seed.
  Tensor draw(int64_t rows);
  /// The first bytes, up to `count`.
  std::vector<int64_t> opening(int64_t count);

 private:
  void read(int64_t first, int64_t count, std::vector<int64_t>& tokens);

  std::string name_;
  std::unique_ptr<std::istream> bytes_;
  int64_t size_ = 0;
  int64_t row_;
  std::mt19937_64 random_;
};

/// The README and the pages under docs/, as they were at build time.
std::string_view manual_text();

}  // namespace tessera::examples
