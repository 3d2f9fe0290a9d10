#include "tessera/models/text/detail/bpe.h"

#include <queue>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/utf8.h"
#include "tessera/checkpoint/detail/json.h"
#include "tessera/models/text/detail/fields.h"

namespace tessera::detail {
namespace {

using detail::excerpt;
using detail::fail;
using Json = nlohmann::json;

uint64_t pair_key(uint32_t left, uint32_t right) { return uint64_t{left} << 32 | right; }

void check_implemented(const Json& model) {
  // Old files do not name their model.
  const auto type = field_or<std::string>(model, "type", model.contains("merges") ? "BPE" : "?");
  if (type != "BPE") fail("the model {} is not implemented, only BPE", type);
  for (const char* option : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    const Json& value = field(model, option);
    if (value.is_null() || value == 0 || value == Json("")) continue;
    fail("BPE with the {} {} is not implemented", option, excerpt(value));
  }
  if (!model.at("vocab").is_object()) fail("the vocab must map tokens to ids");
}

/// A merge is written "left right" or ["left", "right"].
std::pair<std::string, std::string> halves_of(const Json& merge) {
  if (merge.is_array() && merge.size() == 2) return merge;
  const std::string both = merge.is_string() ? merge.get<std::string>() : "";
  const size_t space = both.find(' ');
  if (space == std::string::npos || space != both.rfind(' ')) {
    fail("the merge {} is not a pair of tokens", excerpt(merge));
  }
  return {both.substr(0, space), both.substr(space + 1)};
}

}  // namespace

uint32_t read_token_id(const Json& value) {
  if (!value.is_number_unsigned() || value.get<uint64_t>() > UINT32_MAX) {
    fail("the id {} is not a whole number from 0 to below 2^32", excerpt(value));
  }
  return value.get<uint32_t>();
}

Bpe::Bpe(const Json& model)
    : fuse_unknown_(field_or(model, "fuse_unk", false)),
      byte_fallback_(field_or(model, "byte_fallback", false)),
      ignore_merges_(field_or(model, "ignore_merges", false)) {
  check_implemented(model);
  ids_.reserve(model["vocab"].size());
  for (const auto& [token, id] : model["vocab"].items()) ids_[token] = read_token_id(id);
  read_merges(model.at("merges"));
  if (const Json& token = field(model, "unk_token"); !token.is_null()) unknown_ = id_of(token);
}

std::optional<uint32_t> Bpe::find(const std::string& token) const {
  const auto found = ids_.find(token);
  return found == ids_.end() ? std::nullopt : std::optional(found->second);
}

uint32_t Bpe::id_of(const std::string& token) const {
  const std::optional<uint32_t> id = find(token);
  if (!id) fail("the model uses the token {}, which its vocab lacks", excerpt(token));
  return *id;
}

void Bpe::read_merges(const Json& merges) {
  merges_.reserve(merges.size());
  uint32_t rank = 0;
  for (const Json& merge : merges) {
    if (merge.is_string() && merge.get_ref<const std::string&>().starts_with("#version")) continue;
    const auto [left, right] = halves_of(merge);
    merges_[pair_key(id_of(left), id_of(right))] = {rank++, id_of(left + right)};
  }
}

const Bpe::Merge* Bpe::merge_of(uint32_t left, uint32_t right) const {
  const auto found = merges_.find(pair_key(left, right));
  return found == merges_.end() ? nullptr : &found->second;
}

bool Bpe::append_bytes(std::string_view character, std::vector<uint32_t>& ids) const {
  const size_t before = ids.size();
  for (const char byte : character) {
    const std::optional<uint32_t> id = find(fmt::format("<0x{:02X}>", static_cast<uint8_t>(byte)));
    if (!id) {
      ids.resize(before);
      return false;
    }
    ids.push_back(*id);
  }
  return true;
}

/// As in Hugging Face's library, a character that nothing can stand for is left out.
std::vector<uint32_t> Bpe::characters(std::string_view word) const {
  std::vector<uint32_t> ids;
  bool after_unknown = false;
  while (!word.empty()) {
    const std::string character(word.substr(0, detail::first_character(word).size));
    word.remove_prefix(character.size());
    const std::optional<uint32_t> id = find(character);
    if (id) ids.push_back(*id);
    const bool known = id || (byte_fallback_ && append_bytes(character, ids));
    if (!known && unknown_ && !(fuse_unknown_ && after_unknown)) ids.push_back(*unknown_);
    after_unknown = !known;
  }
  return ids;
}

// The symbols form a linked list, in which a merged pair keeps the place of its left half. A heap
// yields the pair of lowest rank, leftmost first; entries that a merge has outdated are skipped.
void Bpe::encode(const std::string& word, std::vector<int64_t>& ids) const {
  if (const auto whole = ignore_merges_ ? find(word) : std::nullopt) return ids.push_back(*whole);
  std::vector<uint32_t> symbols = characters(word);
  const int64_t end = std::ssize(symbols);
  std::vector<int64_t> previous(end);
  std::vector<int64_t> next(end);
  using Candidate = std::pair<uint32_t, int64_t>;
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto merge_at = [&](int64_t at) {
    return at >= 0 && next[at] < end ? merge_of(symbols[at], symbols[next[at]]) : nullptr;
  };
  const auto consider = [&](int64_t at) {
    if (const Merge* merge = merge_at(at)) candidates.emplace(merge->rank, at);
  };
  for (int64_t at = 0; at < end; ++at) {
    previous[at] = at - 1;
    next[at] = at + 1;
    consider(at);
  }
  while (!candidates.empty()) {
    const auto [rank, at] = candidates.top();
    candidates.pop();
    const Merge* merge = merge_at(at);
    if (merge == nullptr || merge->rank != rank) continue;
    symbols[at] = merge->id;
    next[at] = std::exchange(next[next[at]], end);
    if (next[at] < end) previous[next[at]] = at;
    consider(previous[at]);
    consider(at);
  }
  for (int64_t at = 0; at < end; at = next[at]) ids.push_back(symbols[at]);
}

}  // namespace tessera::detail
