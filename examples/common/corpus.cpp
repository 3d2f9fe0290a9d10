#include "examples/common/corpus.h"

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <sstream>

#include <fmt/core.h>

#include "tessera/base/error.h"

namespace tessera::examples {

Corpus::Corpus(const std::string& path, int64_t length, uint64_t seed)
    : name_(path.empty() ? "the manual" : path), row_(length + 1), random_(seed) {
  std::error_code ignored;
  if (path.empty()) {
    bytes_ = std::make_unique<std::istringstream>(std::string(manual_text()));
  } else if (std::filesystem::exists(path, ignored) &&
             !std::filesystem::is_regular_file(path, ignored)) {
    throw Error(path +
                ": it is not a regular file; every rank must be able to read any part of the text");
  } else {
    bytes_ = std::make_unique<std::ifstream>(path, std::ios::binary);
  }
  if (!*bytes_)
    throw Error(fmt::format("{}: {}; give --text a readable file", path, std::strerror(errno)));
  size_ = bytes_->seekg(0, std::ios::end).tellg();
  if (size_ < row_) {
    throw Error(
        fmt::format("{}: it has {} bytes, but --length {} needs at least {}; give more text or a "
                    "shorter length",
                    name_, size_, length, row_));
  }
}

void Corpus::read(int64_t first, int64_t count, std::vector<int64_t>& tokens) {
  std::string part(count, '\0');
  if (!bytes_->seekg(first).read(part.data(), count))
    throw Error(name_ + ": it has shrunk or become unreadable during training");
  for (const char byte : part) tokens.push_back(static_cast<unsigned char>(byte));
}

Tensor Corpus::draw(int64_t rows) {
  std::vector<int64_t> tokens;
  for (int64_t i = 0; i < rows; ++i)
    read(static_cast<int64_t>(random_() % (size_ - row_ + 1)), row_, tokens);
  return Tensor::from(tokens, {rows, row_});
}

std::vector<int64_t> Corpus::opening(int64_t count) {
  std::vector<int64_t> tokens;
  read(0, std::min(count, size_), tokens);
  return tokens;
}

}  // namespace tessera::examples
