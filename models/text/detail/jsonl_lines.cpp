#include "tessera/models/text/detail/jsonl_lines.h"

#include <array>
#include <cstring>
#include <filesystem>
#include <numeric>
#include <random>

#include "tessera/base/detail/format.h"

namespace tessera::detail {
namespace {

constexpr size_t kLongestLine = size_t{64} << 20;

}  // namespace

JsonlLines::JsonlLines(std::vector<std::string> files, const Visitor& visit)
    : files_(std::move(files)) {
  blocks_.reserve(kMostBlocks);
  int64_t lines_in_block = 1;
  for (Cursor at, before; read(at); before = at, ++count_) {
    visit_line(at, visit);
    if (blocks_.size() == kMostBlocks && blocks_.back().lines_left == lines_in_block) {
      lines_in_block *= 2;
      for (size_t i = 0; i < kMostBlocks / 2; ++i)
        (blocks_[i] = blocks_[2 * i]).lines_left = lines_in_block;
      blocks_.resize(kMostBlocks / 2);
    }
    if (count_ % lines_in_block == 0) blocks_.emplace_back(before).lines_left = 0;
    ++blocks_.back().lines_left;
  }
}

bool JsonlLines::read_line(Cursor& at) {
  const std::string& path = files_[at.file];
  if (!stream_.is_open() || stream_at_.file != at.file) {
    if (std::error_code ignored; std::filesystem::exists(path, ignored) &&
                                 !std::filesystem::is_regular_file(path, ignored)) {
      fail("{}: it is not a regular file, which every rank could read; save the lines in one",
           path);
    }
    stream_ = std::ifstream(path, std::ios::binary);
    if (!stream_) fail("{}: {}; give a readable file", path, std::strerror(errno));
    stream_at_ = {.file = at.file};
  }
  stream_.clear();
  if (stream_at_.offset != at.offset) stream_.seekg(at.offset);
  const int64_t start = at.offset;
  line_.clear();
  // In pieces, so that a file without line feeds is refused before it fills the memory.
  std::array<char, 1 << 14> piece;
  do {
    stream_.clear();
    stream_.getline(piece.data(), piece.size());
    at.offset += stream_.gcount();
    line_.append(piece.data(), stream_.gcount() - (stream_.good() ? 1 : 0));
    if (line_.size() > kLongestLine) {
      fail("{}, line {}: it has more than {} MiB; write each example on a line of its own", path,
           at.lines_before + 1, kLongestLine >> 20);
    }
  } while (stream_.rdstate() == std::ios::failbit);
  if (stream_.bad()) fail("{}: it could not be read to its end", path);
  ++at.lines_before;
  stream_at_ = at;
  // Files that were joined with cat have a byte-order mark in the middle too.
  if (line_.starts_with("\xef\xbb\xbf")) line_.erase(0, 3);
  return at.offset > start;
}

bool JsonlLines::read(Cursor& at) {
  while (at.file < files_.size()) {
    if (!read_line(at)) {
      at = {.file = at.file + 1, .lines_left = at.lines_left};
    } else if (line_.find_first_not_of(" \t\r") != std::string::npos) {
      return true;
    }
  }
  return false;
}

void JsonlLines::visit_line(const Cursor& after, const Visitor& visit) const {
  try {
    visit(line_);
  } catch (const Error& error) {
    fail("{}, line {}: {}", files_[after.file], after.lines_before, error.what());
  }
}

void JsonlLines::start(std::optional<uint64_t> seed, int64_t pass) {
  order_.resize(blocks_.size());
  std::iota(order_.rbegin(), order_.rend(), 0);
  blocks_in_group_ = seed ? kBlocksInGroup : 1;
  group_.clear();
  if (!seed) return;
  // The standard fixes these numbers, and not those of std::shuffle.
  std::seed_seq words{*seed, *seed >> 32U, static_cast<uint64_t>(pass)};
  std::mt19937_64 random(words);
  for (size_t left = order_.size(); left > 1; --left)
    std::swap(order_[left - 1], order_[random() % left]);
}

void JsonlLines::open_next_group() {
  group_.clear();
  turn_ = 0;
  for (; group_.size() < blocks_in_group_ && !order_.empty(); order_.pop_back())
    group_.push_back(blocks_[order_.back()]);
}

void JsonlLines::next(const Visitor& visit) {
  if (group_.empty()) open_next_group();
  turn_ %= group_.size();
  Cursor& at = group_[turn_];
  if (!read(at))
    fail("{}: it has become shorter since it was opened; leave it as it is", files_.back());
  const Cursor after = at;
  if (--at.lines_left == 0) {
    group_.erase(group_.begin() + static_cast<int64_t>(turn_));
  } else {
    ++turn_;
  }
  visit_line(after, visit);
}

void JsonlLines::skip(int64_t lines) {
  while (lines > 0) {
    open_next_group();
    int64_t in_group = 0;
    for (const Cursor& block : group_) in_group += block.lines_left;
    if (in_group > lines) break;
    lines -= in_group;
    group_.clear();
  }
  for (; lines > 0; --lines) next([](const std::string&) {});
}

}  // namespace tessera::detail
