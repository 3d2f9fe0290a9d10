#include "tessera/models/text/detail/bpe.h"

#include <queue>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/utf8.h"
#include "tessera/checkpoint/detail/json.h"
#include "tessera/models/text/detail/fields.h"
#include "tessera/models/text/detail/tokenizer_file.h"

namespace tessera::detail {
namespace {

using detail::excerpt;
using detail::fail;
using Json = nlohmann::json;

uint64_t pair_key(uint32_t left, uint32_t right) { return uint64_t{left} << 32 | right; }

void check_model(const Json& model) {
  // Old files do not name their model.
  const auto type = field_or<std::string>(model, "type", model.contains("merges") ? "BPE" : "?");
  if (type != "BPE") fail("the model {} is not implemented, only BPE", type);
  for (const char* option : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    const Json& value = field(model, option);
    if (value.is_null() || value == 0 || value == Json("")) continue;
    fail("BPE with the {} {} is not implemented", option, excerpt(value));
  }
  if (!model.at("vocab").is_object()) fail("the vocab must map tokens to ids");
  // The reader has left only the faulty entries of these two.
  for (const Json& id : model["vocab"]) read_token_id(id);
  if (const Json& merges = model.at("merges"); !merges.empty()) {
    fail("the merge {} is not a pair of tokens", excerpt(merges.front()));
  }
}

template <class T>
using MinHeap = std::priority_queue<T, std::vector<T>, std::greater<>>;

/// Pairs of a rank and a place, lowest first. To a model without a pre-tokenizer a whole text is
/// one word, and one heap for it would outgrow the cache. So a long word gets a heap for each band
/// of ranks.
class Candidates {
 public:
  using Entry = std::pair<uint32_t, int64_t>;

  Candidates(size_t ranks, size_t symbols)
      : band_(ranks / (symbols / kSymbolsPerHeap + 1) + 1), heaps_(ranks / band_ + 1) {}

  bool empty() const { return filled_.empty(); }

  void push(uint32_t rank, int64_t at) {
    MinHeap<Entry>& heap = heaps_[rank / band_];
    if (heap.empty()) filled_.push(rank / band_);
    heap.emplace(rank, at);
  }

  Entry pop() {
    MinHeap<Entry>& heap = heaps_[filled_.top()];
    const Entry lowest = heap.top();
    heap.pop();
    if (heap.empty()) filled_.pop();
    return lowest;
  }

 private:
  static constexpr size_t kSymbolsPerHeap = 64;

  size_t band_;
  std::vector<MinHeap<Entry>> heaps_;
  /// The indices of the heaps that are not empty.
  MinHeap<size_t> filled_;
};

}  // namespace

uint32_t read_token_id(const Json& value) {
  if (!value.is_number_unsigned() || value.get<uint64_t>() > UINT32_MAX) {
    fail("the id {} is not a whole number from 0 to below 2^32", excerpt(value));
  }
  return value.get<uint32_t>();
}

Bpe::Bpe(const TokenizerFile& file) {
  const Json& model = file.rest.at("model");
  check_model(model);
  fuse_unknown_ = field_or(model, "fuse_unk", false);
  byte_fallback_ = field_or(model, "byte_fallback", false);
  ignore_merges_ = field_or(model, "ignore_merges", false);
  ids_.reserve(file.vocabulary.size());
  for (const auto& [token, id] : file.vocabulary) ids_[token] = id;
  merges_.reserve(file.merges.size());
  for (const auto& [left, right] : file.merges) {
    merges_[pair_key(id_of(left), id_of(right))] = {ranks_++, id_of(left + right)};
  }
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
  // There too, an unknown token is written only when a character of the vocabulary or the end
  // follows, and so comes after any bytes in between.
  bool held_unknown = false;
  while (!word.empty()) {
    const std::string character(word.substr(0, detail::first_character(word).size));
    word.remove_prefix(character.size());
    const std::optional<uint32_t> id = find(character);
    if (!id && byte_fallback_ && append_bytes(character, ids)) continue;
    if (held_unknown && (id || !fuse_unknown_)) ids.push_back(*unknown_);
    if (id) ids.push_back(*id);
    held_unknown = !id && unknown_;
  }
  if (held_unknown) ids.push_back(*unknown_);
  return ids;
}

// The symbols form a linked list, in which a merged pair keeps the place of its left half. A heap
// yields the pair of lowest rank, leftmost first; entries that a merge has outdated are skipped.
void Bpe::encode(const std::string& word, std::vector<int64_t>& ids) const {
  if (const auto whole = ignore_merges_ ? find(word) : std::nullopt) return ids.push_back(*whole);
  struct Symbol {
    uint32_t id;
    /// With the next symbol.
    const Merge* merge;
    int64_t previous;
    int64_t next;
  };
  const std::vector<uint32_t> first_ids = characters(word);
  const int64_t end = std::ssize(first_ids);
  std::vector<Symbol> symbols(end);
  for (int64_t at = 0; at < end; ++at) symbols[at] = {first_ids[at], nullptr, at - 1, at + 1};
  Candidates candidates(ranks_, end);
  const auto consider = [&](int64_t at) {
    Symbol& left = symbols[at];
    left.merge = left.next < end ? merge_of(left.id, symbols[left.next].id) : nullptr;
    if (left.merge != nullptr) candidates.push(left.merge->rank, at);
  };
  for (int64_t at = 0; at < end; ++at) consider(at);
  while (!candidates.empty()) {
    const auto [rank, at] = candidates.pop();
    Symbol& left = symbols[at];
    if (left.merge == nullptr || left.merge->rank != rank) continue;
    Symbol& right = symbols[left.next];
    right.merge = nullptr;
    left.id = left.merge->id;
    left.next = right.next;
    if (left.next < end) symbols[left.next].previous = at;
    if (left.previous >= 0) consider(left.previous);
    consider(at);
  }
  for (int64_t at = 0; at < end; at = symbols[at].next) ids.push_back(symbols[at].id);
}

}  // namespace tessera::detail
