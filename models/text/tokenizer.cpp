#include "tessera/models/text/tokenizer.h"

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/utf8.h"
#include "tessera/models/detail/json_file.h"
#include "tessera/models/text/detail/added_tokens.h"
#include "tessera/models/text/detail/bpe.h"
#include "tessera/models/text/detail/fields.h"
#include "tessera/models/text/detail/text_steps.h"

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

}  // namespace

/// In the order in which a text passes them.
struct Tokenizer::Parts {
  explicit Parts(const Json& file)
      : normalize(read_normalizer(field(file, "normalizer"))),
        cut_into_words(read_pre_tokenizer(field(file, "pre_tokenizer"))),
        model(file.at("model")),
        frame(read_post_processor(field(file, "post_processor"))),
        unspell(read_decoder(field(file, "decoder"))) {
    for (const auto& [token, id] : model.vocabulary()) spellings[id] = token;
    for (const Json& token : field(file, "added_tokens")) add_token(token);
  }

  void add_token(const Json& entry) {
    const std::string content = entry.at("content");
    if (field_or(entry, "single_word", false)) {
      fail("the option single_word of the added token '{}' is not implemented", content);
    }
    const uint32_t id = model.find(content).value_or(read_token_id(entry.at("id")));
    const bool normalized = field_or(entry, "normalized", !field_or(entry, "special", false));
    (normalized ? normalized_tokens : raw_tokens)
        .add({normalized ? normalize(content) : content, id, field_or(entry, "lstrip", false),
              field_or(entry, "rstrip", false)});
    added_contents[id] = content;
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
  std::unordered_map<int64_t, std::string> added_contents;
  /// Views of the model's vocabulary.
  std::unordered_map<int64_t, std::string_view> spellings;
  Rewrite unspell;
};

Tokenizer Tokenizer::load(const std::string& path) {
  constexpr std::string_view kRemedy = "pass token ids with --ids, which needs no tokenizer";
  const Json file = read_json_file(path);
  try {
    return Tokenizer(std::make_shared<const Parts>(file));
  } catch (const Error& error) {
    fail("{}: {}; {}", path, error.what(), kRemedy);
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();  // "[json.exception.kind.number] reason"
    fail("{}: this is no valid tokenizer: {}; {}", path, message.substr(message.find(' ') + 1),
         kRemedy);
  }
}

std::vector<int64_t> Tokenizer::encode(std::string_view text) const {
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
