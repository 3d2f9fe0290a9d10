#include "tessera/models/text/tokenizer.h"

#include <filesystem>
#include <map>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/utf8.h"
#include "tessera/models/detail/json_file.h"
#include "tessera/models/text/detail/added_tokens.h"
#include "tessera/models/text/detail/bpe.h"
#include "tessera/models/text/detail/fields.h"
#include "tessera/models/text/detail/text_steps.h"
#include "tessera/models/text/detail/tokenizer_file.h"

namespace tessera::models {

using namespace detail;
namespace {

using detail::fail;
using Json = nlohmann::json;

/// The ids that stand before and after those of every text.
struct Frame {
  std::vector<int64_t> before;
  std::vector<int64_t> after;
};

Frame read_template(const Json& step) {
  Frame frame;
  int texts = 0;
  for (const Json& item : step.at("single")) {
    if (item.contains("Sequence")) {
      ++texts;
      continue;
    }
    const std::string name = item.at("SpecialToken").at("id");
    for (const Json& id : step.at("special_tokens").at(name).at("ids")) {
      (texts == 0 ? frame.before : frame.after).push_back(read_token_id(id));
    }
  }
  if (texts != 1) refuse("post-processor", step);
  return frame;
}

Frame read_post_processor(const Json& part) {
  std::optional<Frame> frame;
  for (const Json* step : steps_of(part, "processors")) {
    // This one changes only the offsets of tokens.
    if (step->at("type") == "ByteLevel") continue;
    if (step->at("type") != "TemplateProcessing" || frame) refuse("post-processor", *step);
    frame = read_template(*step);
  }
  return frame.value_or(Frame());
}

/// Runs `use`, and names the file in any error.
void naming_file(const std::string& path, const std::function<void()>& use) {
  constexpr std::string_view kRemedy = "pass token ids with --ids, which needs no tokenizer";
  try {
    use();
  } catch (const Error& error) {
    fail("{}: {}; {}", path, error.what(), kRemedy);
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();  // "[json.exception.kind.number] reason"
    fail("{}: this is no valid tokenizer: {}; {}", path, message.substr(message.find(' ') + 1),
         kRemedy);
  }
}

}  // namespace

/// In the order in which a text passes them.
struct Tokenizer::Parts {
  explicit Parts(const TokenizerFile& file)
      : normalize(read_normalizer(field(file.rest, "normalizer"))),
        cut_into_words(read_pre_tokenizer(field(file.rest, "pre_tokenizer"))),
        model(file),
        frame(read_post_processor(field(file.rest, "post_processor"))),
        unspell(read_decoder(field(file.rest, "decoder"))) {
    spellings.reserve(model.vocabulary().size());
    for (const auto& [token, id] : model.vocabulary()) spellings[id] = token;
    next_id = model.vocabulary().size();
    for (const Json& token : field(file.rest, "added_tokens")) add_token(token);
  }

  /// As in Hugging Face's library, tokens that the model lacks are numbered on from the size of
  /// its vocabulary, whatever ids the file gives them.
  void add_token(const Json& entry) {
    const std::string content = entry.at("content");
    if (content.empty()) return;
    if (field_or(entry, "single_word", false)) {
      fail("the option single_word of the added token '{}' is not implemented", content);
    }
    const std::optional<uint32_t> in_model = model.find(content);
    const auto [place, is_new] = added_ids.try_emplace(content, in_model.value_or(next_id));
    if (is_new && !in_model) ++next_id;
    const uint32_t id = place->second;
    const bool normalized = field_or(entry, "normalized", !field_or(entry, "special", false));
    const std::string sought = normalized ? normalize(content) : content;
    (normalized ? normalized_tokens : raw_tokens)
        .add({sought, id, field_or(entry, "lstrip", false), field_or(entry, "rstrip", false)});
    // Gemma adds runs of ▁, which are spaces. A byte-level decoder would garble a token like <é>.
    const std::string bytes = unspell(sought);
    added_contents[id] = is_utf8(bytes) ? bytes : content;
  }

  /// Transformers also adds the tokens that only tokenizer_config.json lists, in the order of ids.
  void add_missing_tokens(const Json& config) {
    std::map<std::pair<size_t, std::string>, const Json*> by_id;
    for (const auto& [id, entry] : field(config, "added_tokens_decoder").items()) {
      by_id[{id.size(), id}] = &entry;
    }
    for (const auto& [id, entry] : by_id) {
      if (!added_ids.contains(entry->at("content"))) add_token(*entry);
    }
  }

  void encode_piece(std::string_view raw, bool first, std::vector<int64_t>& ids) const {
    const std::string text = normalize(std::string(raw));
    for (const auto& [piece, id] : normalized_tokens.split(text)) {
      if (id) {
        ids.push_back(*id);
        continue;
      }
      const bool starts = first && piece.data() == text.data();
      for (const auto& word : cut_into_words(std::string(piece), starts)) model.encode(word, ids);
    }
  }

  AddedTokens raw_tokens;
  Rewrite normalize;
  AddedTokens normalized_tokens;
  PreTokenizer cut_into_words;
  Bpe model;
  Frame frame;
  std::unordered_map<std::string, uint32_t> added_ids;
  uint32_t next_id = 0;
  std::unordered_map<int64_t, std::string> added_contents;
  /// Views of the model's vocabulary.
  std::unordered_map<int64_t, std::string_view> spellings;
  Rewrite unspell;
};

Tokenizer Tokenizer::load(const std::string& path) {
  std::shared_ptr<Parts> parts;
  const TokenizerFile file = read_tokenizer_file(path);
  naming_file(path, [&] { parts = std::make_shared<Parts>(file); });
  const auto config = std::filesystem::path(path).replace_filename("tokenizer_config.json");
  if (std::filesystem::exists(config)) {
    const Json options = read_json_file(config);
    naming_file(config, [&] { parts->add_missing_tokens(options); });
  }
  return Tokenizer(std::move(parts));
}

std::vector<int64_t> Tokenizer::encode(std::string_view text, const EncodeOptions& options) const {
  if (const std::string fault = detail::utf8_fault(text); !fault.empty()) {
    fail("encode: {}; convert it, with iconv say", fault);
  }
  std::vector<int64_t> ids = parts_->frame.before;
  for (const auto& [piece, id] : parts_->raw_tokens.split(text)) {
    if (id) {
      ids.push_back(*id);
    } else {
      parts_->encode_piece(piece, piece.data() == text.data(), ids);
    }
  }
  const std::vector<int64_t>& start = parts_->frame.before;
  if (!options.repeats_start_token && ids.size() >= 2 * start.size() &&
      std::equal(start.begin(), start.end(), ids.begin() + std::ssize(start))) {
    ids.erase(ids.begin(), ids.begin() + std::ssize(start));
  }
  ids.insert(ids.end(), parts_->frame.after.begin(), parts_->frame.after.end());
  return ids;
}

std::string Tokenizer::decode(int64_t id) const {
  const auto added = parts_->added_contents.find(id);
  if (added != parts_->added_contents.end()) return added->second;
  const auto found = parts_->spellings.find(id);
  return found == parts_->spellings.end() ? "" : parts_->unspell(std::string(found->second));
}

}  // namespace tessera::models
