#include "tools/train/corpus.h"

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <random>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "tessera/base/detail/utf8.h"
#include "tessera/base/error.h"
#include "tessera/checkpoint/detail/checksum.h"

#include "tools/train/demo_text.h"

namespace tessera::tools {
namespace {

/// Every rank holds all of it.
constexpr int64_t kMostBytes = int64_t{1} << 30;

std::string read_text(const std::string& path) {
  std::error_code ignored;
  if (std::filesystem::exists(path, ignored) && !std::filesystem::is_regular_file(path, ignored)) {
    throw Error(path +
                ": it is not a regular file, which every rank could read; save the text in one");
  }
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  if (!file) {
    throw Error(fmt::format("{}: {}; give a readable file", path, std::strerror(errno)));
  }
  const int64_t size = file.tellg();
  if (size > kMostBytes) {
    throw Error(
        fmt::format("{}: it has {} bytes; give a part of at most {}", path, size, kMostBytes));
  }
  std::string text(size, '\0');
  if (!file.seekg(0).read(text.data(), size)) {
    throw Error(path + ": it could not be read to its end");
  }
  return text;
}

std::string normalized(std::string text) {
  size_t kept = 0;
  for (size_t i = text.starts_with("\xef\xbb\xbf") ? 3 : 0; i < text.size(); ++i) {
    if (text[i] != '\r' || text[i + 1] != '\n') text[kept++] = text[i];
  }
  text.resize(kept);
  return text;
}

}  // namespace

bool looks_like_jsonl(const std::string& path) {
  if (path.ends_with(".jsonl") || path.ends_with(".json")) return true;
  if (std::error_code ignored; !std::filesystem::is_regular_file(path, ignored)) return false;
  std::string start(size_t{1} << 20, '\0');
  start.resize(
      std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start)).gcount());
  const size_t first = start.find_first_not_of("\xef\xbb\xbf \t\r\n");
  return first != std::string::npos && start[first] == '{' &&
         nlohmann::json::accept(start.substr(first, start.find('\n', first) - first));
}

Corpus::Corpus(const std::string& path, const models::Tokenizer* tokenizer, int64_t length)
    : bytes_(path.empty() ? demo_text() : read_text(path)), row_(length + 1) {
  const std::string name = path.empty() ? "the built-in text" : path;
  if (const std::string fault = detail::utf8_fault(bytes_); !fault.empty()) {
    if (tokenizer) throw Error(fmt::format("{}: {}; convert it, with iconv say", name, fault));
    warning_ = fmt::format(
        "{}: {}; its bytes are learnt as they are, but prompts and samples are UTF-8, so convert "
        "it, with iconv say",
        name, fault);
  }
  bytes_ = normalized(std::move(bytes_));
  try {
    if (tokenizer) ids_ = tokenizer->encode(std::exchange(bytes_, {}));
  } catch (const Error& error) {
    throw Error(name + ": " + error.what());
  }
  if (size() < row_) {
    throw Error(fmt::format(
        "{}: it has {} {}, but --length {} needs at least {}; give more text or a shorter length",
        name, size(), tokenizer ? "tokens" : "bytes", length, row_));
  }
}

uint64_t Corpus::checksum() const {
  if (ids_.empty()) return detail::checksum(bytes_);
  return detail::checksum(
      {reinterpret_cast<const char*>(ids_.data()), ids_.size() * sizeof(int64_t)});
}

void Corpus::append(int64_t first, int64_t count, std::vector<int64_t>& tokens) const {
  for (int64_t i = first; i < first + count; ++i) {
    tokens.push_back(ids_.empty() ? static_cast<unsigned char>(bytes_[i]) : ids_[i]);
  }
}

Tensor Corpus::drawn_rows(int64_t count, uint64_t seed, int64_t step) const {
  std::seed_seq words{seed, seed >> 32U, static_cast<uint64_t>(step)};
  std::mt19937_64 random(words);
  std::vector<int64_t> tokens;
  for (int64_t i = 0; i < count; ++i) {
    append(static_cast<int64_t>(random() % (size() - row_ + 1)), row_, tokens);
  }
  return Tensor::from(tokens, {count, row_});
}

Tensor Corpus::consecutive_rows(int64_t count, int64_t step) const {
  const int64_t rows_in_text = (size() - 1) / (row_ - 1);
  std::vector<int64_t> tokens;
  for (int64_t i = 0; i < count; ++i) {
    append(((step - 1) * count + i) % rows_in_text * (row_ - 1), row_, tokens);
  }
  return Tensor::from(tokens, {count, row_});
}

std::vector<int64_t> Corpus::opening(int64_t count) const {
  std::vector<int64_t> tokens;
  append(0, std::min(count, size()), tokens);
  return tokens;
}

}  // namespace tessera::tools
