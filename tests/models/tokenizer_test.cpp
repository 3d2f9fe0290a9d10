#include "tessera/models/text/tokenizer.h"

#include <nlohmann/json.hpp>

#include "tests/support/files.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using namespace models;
using Json = nlohmann::json;
using Ids = std::vector<int64_t>;

// The expected ids follow from the rules of Hugging Face's `tokenizers`.

/// A small byte-level tokenizer. Ġ spells a space, Ã© is é, and á ł İ are the bytes of U+180E.
constexpr const char* kBase = R"({
  "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
  "decoder": {"type": "ByteLevel"},
  "model": {
    "type": "BPE",
    "vocab": {"a": 0, "b": 1, "c": 2, "Ġ": 3, "1": 4, "Ã": 5, "©": 6, "bc": 7, "ab": 8, "aa": 9,
              "Ġa": 10, "ĠĠ": 11, "11": 12, "Ã©": 13, "abc": 14, "1111": 15, "á": 16, "Ġá": 17,
              "²": 18, "a²": 19},
    "merges": ["b c", "a b", "a a", "Ġ a", "Ġ Ġ", "1 1", "Ã ©", "11 11", "Ġ á", "a ²"]}})";

/// The tokenizer above with a JSON merge patch applied.
Tokenizer load(const std::string& patch = "{}", const std::string& config = "") {
  Json file = Json::parse(kBase);
  file.merge_patch(Json::parse(patch));
  const TemporaryFolder folder;
  write_file(folder / "tokenizer.json", file.dump());
  if (!config.empty()) write_file(folder / "tokenizer_config.json", config);
  return Tokenizer::load(folder / "tokenizer.json");
}

Tokenizer load_split(const std::string& expression) {
  return load(R"({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [
    {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": )" +
              Json(expression).dump() + R"(}},
    {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}]}})");
}

constexpr const char* kCharacterModel = R"(
  "decoder": {"type": "Sequence", "decoders": [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"},
    {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
  "added_tokens": [{"id": 25, "content": "<s>", "special": true, "normalized": false}],
  "model": {"byte_fallback": true, "fuse_unk": true, "unk_token": "<unk>", "merges": [["▁", "a"]],
            "vocab": {"▁": 20, "▁a": 21, "<0xC3>": 22, "<0xA9>": 23, "<unk>": 24}}})";

TEST_CASE("merges go by rank, and from the left among equals") {
  CHECK(load().encode("abc") == Ids{0, 7});
  CHECK(load().encode("aaa") == Ids{9, 0});
  CHECK(load().encode("11111") == Ids{15, 4});
  CHECK(load().encode("").empty());
}

TEST_CASE("the last of a run of spaces goes with the next word") {
  CHECK(load().encode("a   a  ") == Ids{0, 11, 10, 11});
}

TEST_CASE("tokens decode to bytes, which may be part of a character") {
  const Tokenizer tokenizer = load();
  CHECK(tokenizer.encode("é") == Ids{13});
  CHECK(tokenizer.decode(13) == "é");
  CHECK(tokenizer.decode(5) == "\xC3");
  CHECK(tokenizer.decode(10) == " a");
  CHECK(tokenizer.decode(99).empty());
}

TEST_CASE("a byte that the vocabulary lacks is left out") { CHECK(load().encode("azb") == Ids{8}); }

TEST_CASE("characters have the classes of Unicode 16") {
  CHECK(load().encode(" \u180Ea") == Ids{17, 0});
  // U+1C89, a letter since that version, joins the word; its first byte is taken out of the way.
  CHECK(load(R"({"model": {"vocab": {"á": null, "Ġá": null}, "merges": ["a ²"]}})")
            .encode("a\u1C89") == Ids{19});
}

TEST_CASE("a word of a million letters is encoded") {
  CHECK(load().encode(std::string(1'000'000, 'a')) == Ids(500'000, 9));
}

TEST_CASE("digits can stand alone") {
  const Tokenizer tokenizer = load(R"({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [
    {"type": "Digits", "individual_digits": true},
    {"type": "ByteLevel", "add_prefix_space": false}]}})");
  CHECK(tokenizer.encode("a  11") == Ids{0, 11, 4, 4});
}

TEST_CASE("a file's own pattern cuts the words") {
  CHECK(load_split(R"(\p{N}{1,3})").encode("1111 a") == Ids{12, 4, 4, 10});
  CHECK(load_split("b*").encode("aabc") == Ids{0, 0, 1, 2});
}

TEST_CASE("ignore_merges takes a word that is a token as it is") {
  CHECK(load(R"({"model": {"ignore_merges": true}})").encode("abc abc") == Ids{14, 10, 7});
}

TEST_CASE("a template puts its tokens around the text") {
  const Tokenizer tokenizer = load(R"({"added_tokens": [{"id": 20, "content": "<s>"}],
    "post_processor": {"type": "Sequence", "processors": [
    {"type": "ByteLevel"},
    {"type": "TemplateProcessing",
     "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}},
                {"SpecialToken": {"id": "</s>"}}],
     "special_tokens": {"<s>": {"ids": [20]}, "</s>": {"ids": [21]}}}]}})");
  CHECK(tokenizer.encode("<s>a") == Ids{20, 20, 0, 21});
  for (const char* text : {"a", "<s>a"})
    CHECK(tokenizer.encode(text, {.repeats_start_token = false}) == Ids{20, 0, 21});
}

TEST_CASE("the longest added token is found, and may swallow spaces") {
  const Tokenizer tokenizer = load(R"({"added_tokens": [
    {"id": 20, "content": "<é"}, {"id": 21, "content": "<é>"},
    {"id": 22, "content": "[m]", "lstrip": true, "rstrip": true}]})");
  CHECK(tokenizer.encode("a<é> <éb") == Ids{0, 21, 3, 20, 1});
  CHECK(tokenizer.encode("a \u3000[m]  b") == Ids{0, 22, 1});
  CHECK(tokenizer.decode(21) == "<é>");
}

TEST_CASE("a model of characters falls back on bytes, and then on its unknown token") {
  const Tokenizer tokenizer = load(R"({"pre_tokenizer": null,
    "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"},
      {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]},)" +
                                   std::string(kCharacterModel));
  CHECK(tokenizer.encode("a ézz<s>a") == Ids{21, 20, 22, 23, 24, 25, 21});
  CHECK(tokenizer.decode(21) + tokenizer.decode(22) + tokenizer.decode(23) == " aé");
}

TEST_CASE("Metaspace can mark the start of the text alone") {
  const Tokenizer tokenizer = load(R"({"pre_tokenizer": {"type": "Metaspace", "replacement": "▁",
    "prepend_scheme": "first", "split": false, "add_prefix_space": null},)" +
                                   std::string(kCharacterModel));
  CHECK(tokenizer.encode("a a<s>a") == Ids{21, 21, 25, 0});
}

TEST_CASE("an unknown token waits for the bytes that follow it") {
  CHECK(load(R"({"pre_tokenizer": null,)" + std::string(kCharacterModel)).encode("zéza") ==
        Ids{22, 23, 24, 0});
}

TEST_CASE("a split can keep each space with the word before it") {
  const Tokenizer tokenizer = load(R"({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [
    {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": false},
    {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}]}})");
  CHECK(tokenizer.encode(" a  aa") == Ids{3, 0, 3, 3, 9});
}

TEST_CASE("added runs of Gemma's space mark decode to spaces") {
  const Tokenizer tokenizer =
      load(R"({"pre_tokenizer": null,
    "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},)" +
               std::string(kCharacterModel),
           R"({"added_tokens_decoder": {"26": {"content": "▁▁", "normalized": false}}})");
  CHECK(tokenizer.encode("a▁▁ a") == Ids{0, 26, 21});
  CHECK(tokenizer.decode(26) == "  ");
}

TEST_CASE("added tokens are numbered on from the vocabulary, and a repeated one keeps its id") {
  const Tokenizer tokenizer = load(R"({"added_tokens": [
    {"id": 30, "content": "<x>"}, {"id": 31, "content": "c"}, {"id": 32, "content": "<y>"},
    {"id": 33, "content": "<x>", "rstrip": true}]})");
  CHECK(tokenizer.encode("<x> c<y>") == Ids{20, 2, 21});
}

TEST_CASE("tokenizer_config.json adds the tokens that tokenizer.json lacks, but no start token") {
  const Tokenizer tokenizer =
      load(R"({"added_tokens": [{"id": 20, "content": "<s>"}]})",
           R"({"add_bos_token": true, "bos_token": "<s>", "added_tokens_decoder": {
      "100": {"content": "<y>"}, "20": {"content": "<s>"}, "21": {"content": "<x>"}}})");
  CHECK(tokenizer.encode("a<s><x><y>") == Ids{0, 20, 21, 22});
  CHECK_ERROR(load("{}", R"({"added_tokens_decoder": {"20": {}}})"), "tokenizer_config.json",
              "content");
}

TEST_CASE("NFC comes before the model and before normalized added tokens") {
  const Tokenizer tokenizer = load(R"({"normalizer": {"type": "NFC"},
    "added_tokens": [{"id": 20, "content": "a\u0301", "normalized": true}]})");
  CHECK(tokenizer.encode("e\u0301\u00E1a\u0301") == Ids{13, 20, 20});
}

TEST_CASE("Digits knows the numbers of Unicode 17, which patterns do not") {
  const std::string file = R"({"model": {"vocab": {"ð": 20, "að": 21}, "merges": ["a ð"]},
    "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": false},
    {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}]}})";
  CHECK(load(file).encode("a\U00011DE0") == Ids{0, 20});
  CHECK(load(file).encode("a\U00011DEA11") == Ids{21, 4, 4});
}

TEST_CASE("text that is not UTF-8 is refused") {
  CHECK_ERROR(load().encode("ab\xE9z"), "UTF-8", "byte 2", "0xE9");
  CHECK_ERROR(load().encode("a\xC3"), "UTF-8", "byte 1");
}

TEST_CASE("what a tokenizer needs and is not implemented is named") {
  CHECK_ERROR(load(R"({"normalizer": {"type": "NFKC"}})"), "tokenizer.json", "NFKC", "--ids");
  CHECK_ERROR(load(R"({"pre_tokenizer": {"type": "Whitespace"}})"), "Whitespace", "--ids");
  CHECK_ERROR(load(R"({"model": {"type": "Unigram"}})"), "Unigram", "--ids");
  CHECK_ERROR(load(R"({"model": {"dropout": 0.1}})"), "dropout", "--ids");
  CHECK_ERROR(load(R"({"post_processor": {"type": "BertProcessing"}})"), "BertProcessing");
  CHECK_ERROR(load(R"({"decoder": {"type": "WordPiece"}})"), "WordPiece");
  CHECK_ERROR(load(R"({"added_tokens": [{"id": 20, "content": "x", "single_word": true}]})"),
              "single_word");
  CHECK_ERROR(load_split(R"(\p{N}{1,3}+)"), "{1,3}+", "--ids");
  CHECK_ERROR(load_split("[a-z&&b]"), "&&", "--ids");
  CHECK_ERROR(load(R"({"pre_tokenizer": {"type": "Split", "pattern": {"String": " "},
                                         "behavior": "Contiguous"}})"),
              "Split", "Contiguous");
}

TEST_CASE("a tokenizer file is read as any JSON file is") {
  const TemporaryFolder folder;
  const auto load_text = [&](const std::string& text) {
    write_file(folder / "tokenizer.json", text);
    return Tokenizer::load(folder / "tokenizer.json");
  };
  const std::string earlier = "\uFEFF{\"model\": {\"merges\": [\"c c\"]},\r\n";
  CHECK(load_text(earlier + (kBase + 1)).encode("abc") == Ids{0, 7});
  CHECK_ERROR(load_text(earlier), "tokenizer.json", "cut off");
  CHECK_ERROR(load_text("[1]"), "tokenizer.json", "object");
  CHECK_ERROR(load_text(std::string(65, '[')), "tokenizer.json", "64 levels");
}

TEST_CASE("a broken tokenizer file is refused") {
  CHECK_ERROR(load(R"({"model": null})"), "tokenizer.json", "'model' not found");
  CHECK_ERROR(load(R"({"model": {"vocab": {"a": -1}}})"), "tokenizer.json", "-1");
  CHECK_ERROR(load(R"({"model": {"merges": ["c c"]}})"), "\"cc\"", "lacks");
  CHECK_ERROR(load(R"({"model": {"merges": ["abc"]}})"), "\"abc\"", "pair");
  CHECK_ERROR(load_split("(a"), "tokenizer.json", "parenthesis");
}

}  // namespace
}  // namespace tessera::testing
