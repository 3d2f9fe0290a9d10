#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include <nlohmann/json_fwd.hpp>

namespace tessera::detail {

struct TokenizerFile;

/// An id of a tokenizer.json, which has 32 bits.
uint32_t read_token_id(const nlohmann::json& value);

/// Byte-pair encoding: the `model` of a tokenizer.json.
class Bpe {
 public:
  explicit Bpe(const TokenizerFile& file);

  const std::unordered_map<std::string, uint32_t>& vocabulary() const { return ids_; }
  std::optional<uint32_t> find(const std::string& token) const;
  /// Appends the ids of one word, in time n log n.
  void encode(const std::string& word, std::vector<int64_t>& ids) const;

 private:
  struct Merge {
    uint32_t rank;
    uint32_t id;
  };

  uint32_t id_of(const std::string& token) const;
  const Merge* merge_of(uint32_t left, uint32_t right) const;
  bool append_bytes(std::string_view character, std::vector<uint32_t>& ids) const;
  std::vector<uint32_t> characters(std::string_view word) const;

  std::unordered_map<std::string, uint32_t> ids_;
  /// By the two ids, the left one in the high half.
  std::unordered_map<uint64_t, Merge> merges_;
  uint32_t ranks_ = 0;
  std::optional<uint32_t> unknown_;
  bool fuse_unknown_;
  bool byte_fallback_;
  bool ignore_merges_;
};

}  // namespace tessera::detail
