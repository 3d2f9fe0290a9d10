#include "tessera/models/text/detail/jsonl_example.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/hash.h"
#include "tessera/base/detail/utf8.h"
#include "tessera/checkpoint/detail/checksum.h"
#include "tessera/models/training.h"

namespace tessera::detail {
namespace {

using Json = nlohmann::json;
using models::kNoLabel;

constexpr std::string_view kChatRemedy =
    R"(it holds chat messages, and only transformers applies a chat template. This writes ids, with a loss on the last message:

  import json, sys, transformers
  tokenizer = transformers.AutoTokenizer.from_pretrained("MODEL_DIR")
  for line in sys.stdin:
      messages = json.loads(line)["messages"]
      start = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False)
      ids = tokenizer.apply_chat_template(messages, return_dict=False)
      print(json.dumps({"input_ids": ids, "labels": [-100] * len(start) + ids[len(start):]})))";

Json parse_object(const std::string& line) {
  if (line.starts_with("\x1f\x8b")) fail("the file is compressed; unpack it with gunzip");
  if (const std::string fault = utf8_fault(line); !fault.empty())
    fail("{}; convert the file, with iconv say", fault);
  if (line[line.find_first_not_of(" \t\r")] == '[') {
    fail(
        "it starts a JSON array; a JSONL file has one object on each line, as jq -c '.[]' writes "
        "them");
  }
  // Nothing deeper than a list's items is read, so deep nesting builds nothing.
  const auto is_shallow = [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    return depth <= 2;
  };
  Json row;
  try {
    row = Json::parse(line, is_shallow);
  } catch (const Json::exception& error) {
    const std::string_view cause = error.what();
    fail("it is not JSON ({}); a JSONL file has one whole object on each line",
         replace_control_characters(cause.substr(cause.find(' ') + 1, 160)));
  }
  if (!row.is_object())
    fail("it is a JSON {}; a JSONL file has one object on each line", row.type_name());
  return row;
}

/// Writers of tables fill a column that a row lacks with null.
bool has(const Json& row, const char* key) { return row.contains(key) && !row[key].is_null(); }

std::string read_text(const Json& row, const char* key) {
  const Json value = row.value(key, Json());
  if (value.is_array() && !value.empty() && value[0].is_object()) fail("{}", kChatRemedy);
  if (!value.is_string())
    fail("\"{}\" is {}; it must be a text", key,
         has(row, key) ? text("a JSON {}", value.type_name()) : "missing");
  return value;
}

std::vector<int64_t> read_ids(const Json& row, const char* key, int64_t vocabulary,
                              bool are_labels) {
  if (!row[key].is_array())
    fail("\"{}\" is a JSON {}; it must be a list of token ids", key, row[key].type_name());
  std::vector<int64_t> ids;
  for (const Json& id : row[key]) {
    const bool is_token =
        id.is_number_unsigned() && id.get<uint64_t>() < static_cast<uint64_t>(vocabulary);
    if (!is_token &&
        !(are_labels && id.is_number_integer() && !id.is_number_unsigned() && id == kNoLabel)) {
      fail("\"{}\" has {}; it must hold token ids from 0 to {}{}", key,
           id.dump(-1, ' ', true).substr(0, 40), vocabulary - 1, are_labels ? ", or -100" : "");
    }
    ids.push_back(id);
  }
  return ids;
}

/// Leaves out the padding, which a tokenizer marks by zeros in `mask`.
void keep_attended(const Json& mask, std::vector<int64_t>& values) {
  const auto is_bit = [](const Json& item) { return item == 0 || item == 1; };
  if (!mask.is_array() || mask.size() != values.size() || !std::ranges::all_of(mask, is_bit)) {
    fail("its \"attention_mask\" must have a 0 or a 1 for each of the {} input_ids", values.size());
  }
  size_t kept = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    if (mask[i] == 1) values[kept++] = values[i];
  }
  values.resize(kept);
}

std::vector<int64_t> encode(const std::string& text, const models::JsonlOptions& options) {
  if (options.tokenizer) return options.tokenizer->encode(text, {.repeats_start_token = false});
  const auto* bytes = reinterpret_cast<const unsigned char*>(text.data());
  return {bytes, bytes + text.size()};
}

}  // namespace

JsonlExample::JsonlExample(const std::string& line, const models::JsonlOptions& options) {
  const Json row = parse_object(line);
  if (has(row, "input_ids")) {
    ids = read_ids(row, "input_ids", options.vocabulary, false);
    labels = has(row, "labels") ? read_ids(row, "labels", options.vocabulary, true) : ids;
    if (labels.size() != ids.size()) {
      fail(
          "it has {} labels for {} input_ids; give one for each, unshifted, with -100 where there "
          "is no loss",
          labels.size(), ids.size());
    }
    if (has(row, "attention_mask")) {
      keep_attended(row["attention_mask"], ids);
      keep_attended(row["attention_mask"], labels);
    }
  } else if (has(row, "text") && !(has(row, "prompt") && has(row, "completion"))) {
    completion = read_text(row, "text");
  } else if (!has(row, "completion") && (has(row, "messages") || has(row, "conversations"))) {
    fail("{}", kChatRemedy);
  } else if (has(row, "prompt") || has(row, "completion")) {
    prompt = read_text(row, "prompt");
    completion = read_text(row, "completion");
  } else {
    std::vector<std::string> keys;
    for (const auto& item : row.items()) keys.push_back(Json(item.key()).dump());
    fail("its keys are [{}]; it needs \"text\", or \"prompt\" and \"completion\", or \"input_ids\"",
         replace_invalid_utf8(join(keys).substr(0, 160)));
  }
}

uint64_t JsonlExample::checksum() const {
  return mix_all(
      mix_all(mix(detail::checksum(prompt), detail::checksum(completion.value_or(""))), ids),
      labels);
}

// The two texts are encoded together, as the model will meet them. A token that spans both has a
// loss.
void JsonlExample::tokenize(const models::JsonlOptions& options) {
  if (!completion) return;
  ids = encode(prompt + *completion, options);
  const auto unlabelled =
      prompt.empty() ? 0 : std::ranges::mismatch(ids, encode(prompt, options)).in1 - ids.begin();
  if (options.end_token && (std::ssize(ids) == unlabelled || ids.back() != *options.end_token))
    ids.push_back(*options.end_token);
  for (const int64_t id : ids) {
    if (id >= 0 && id < options.vocabulary) continue;
    fail(
        "it has the token {}, but the model's vocabulary has only {}; use the model's own "
        "tokenizer",
        id, options.vocabulary);
  }
  labels = ids;
  std::fill_n(labels.begin(), unlabelled, kNoLabel);
}

}  // namespace tessera::detail
