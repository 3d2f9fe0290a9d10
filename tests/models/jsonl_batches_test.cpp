#include "tessera/models/text/jsonl_batches.h"

#include <algorithm>
#include <numeric>

#include "tests/support/files.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using models::JsonlBatches;
using models::JsonlOptions;
using Ids = std::vector<int64_t>;

struct JsonlFile {
  explicit JsonlFile(const std::string& content) { write_file(path, content); }

  TemporaryFolder folder;
  std::string path = folder / "rows.jsonl";
};

Ids ids_of(const Tensor& x) { return x.to_vector<int64_t>(); }

/// Line i is an example of the one token i.
std::string numbered_lines(int count, const std::string& end = "\n") {
  std::string lines;
  for (int i = 0; i < count; ++i) lines += "{\"input_ids\": [" + std::to_string(i) + ", 0]}" + end;
  return lines;
}

TEST_CASE("examples are packed as documents, with a loss only where they ask for one") {
  const JsonlFile file(R"({"text": "ab"}
{"prompt": "cd", "completion": "e", "id": {"deep": [[1]]}}
{"text": ""}
{"input_ids": [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13], "labels": [1, -100, -100, -100, -100, -100, 7, 8, 9, 10, 11, 12, 13]}
{"input_ids": [5, 6], "labels": null, "text": "not read"})");
  JsonlBatches data({file.path},
                    {.batch = 2, .length = 5, .end_token = 0, .shuffles = false, .repeats = false});
  CHECK_EQ(data.examples(), 5);
  const Batch first = *data.next();
  CHECK_EQ(ids_of(first.tokens), Ids{'a', 'b', 'c', 'd', 'e', 6, 7, 8, 9, 10});
  CHECK_EQ(ids_of(first.labels), Ids{'b', 0, -100, 'e', 0, 7, 8, 9, 10, 11});
  CHECK_EQ(ids_of(first.documents), Ids{0, 0, 1, 1, 1, 0, 0, 0, 0, 0});
  const Batch last = *data.next();
  CHECK_EQ(ids_of(last.tokens), Ids{11, 12, 5, 0, 0});
  CHECK_EQ(ids_of(last.labels), Ids{12, 13, 6, -100, -100});
  CHECK_EQ(ids_of(last.documents), Ids{0, 0, 1, 2, 2});
  CHECK_FALSE(data.next());
  CHECK_EQ(data.longest(), 12);
}

TEST_CASE("padding that an attention mask marks is left out") {
  const JsonlFile file(R"({"input_ids": [9, 9, 1, 2, 3], "attention_mask": [0, 0, 1, 1, 1]}
{"input_ids": [4, 5, 9], "labels": [4, 6, 9], "attention_mask": [1, 1, 0]})");
  const Batch batch =
      *JsonlBatches({file.path}, {.batch = 1, .length = 3, .shuffles = false}).next();
  CHECK_EQ(ids_of(batch.tokens), Ids{1, 2, 4});
  CHECK_EQ(ids_of(batch.labels), Ids{2, 3, 6});
}

TEST_CASE("each pass has every example once, in its own order, and goes on from any position") {
  // The second count is past that at which blocks hold several lines.
  for (const int count : {1, 300, 17'001}) {
    const JsonlFile file(numbered_lines(count));
    const JsonlOptions options{.batch = 1, .length = count, .seed = 5};
    JsonlBatches data({file.path}, options);
    const Ids first = ids_of(data.next()->tokens);
    const Ids second = ids_of(data.next()->tokens);
    Ids all(count);
    std::iota(all.begin(), all.end(), 0);
    for (Ids pass : {first, second}) {
      CHECK_EQ(pass == all, count == 1);
      std::ranges::sort(pass);
      CHECK(pass == all);
    }
    CHECK_EQ(first == second, count == 1);

    const int64_t done = count * 2 / 3;
    data.seek({.examples = done});
    Ids wanted(first.begin() + done, first.end());
    wanted.insert(wanted.end(), second.begin(), second.begin() + done);
    CHECK(ids_of(data.next()->tokens) == wanted);
    CHECK_EQ(data.position().pass * count + data.position().examples, count + done);
  }
}

TEST_CASE("a file as people save it, or in several parts, gives the batches of the clean one") {
  const std::string clean = numbered_lines(40);
  std::string extra_keys = clean;
  extra_keys.insert(1, R"("source": ")" + std::string(40'000, 'x') + "\", ");
  const JsonlOptions options{.batch = 3, .length = 20};
  const JsonlFile reference(clean);
  JsonlBatches wanted({reference.path}, options);
  const Ids tokens = ids_of(wanted.next()->tokens);
  const auto check = [&](const std::vector<std::string>& files) {
    JsonlBatches data(files, options);
    CHECK_EQ(ids_of(data.next()->tokens), tokens);
    CHECK_EQ(data.checksum(), wanted.checksum());
  };
  for (const std::string& variant :
       {"\xef\xbb\xbf" + clean, numbered_lines(40, "\r\n"),
        "\n" + numbered_lines(40, " \n\t\r\n\n"), clean.substr(0, clean.size() - 1), extra_keys}) {
    check({JsonlFile(variant).path});
  }
  const size_t cut = numbered_lines(7).size();
  check({JsonlFile(clean.substr(0, cut - 1)).path, JsonlFile("").path,
         JsonlFile(clean.substr(cut)).path});
}

TEST_CASE("a bad line is named by its file and number") {
  const auto read = [](const std::string& line) {
    JsonlBatches({JsonlFile("{\"text\": \"good\"}\n\n" + line).path}, {.vocabulary = 120}).next();
  };
  CHECK_ERROR(read(R"({"text": "cut off)"), "rows.jsonl, line 3", "not JSON");
  CHECK_ERROR(read(R"([{"text": "a"}])"), "line 3", "array", "one object on each line");
  CHECK_ERROR(read(R"({"content": "a"})"), "line 3", "\"content\"", "\"text\"");
  CHECK_ERROR(read(R"({"text": 3})"), "line 3", "\"text\" is a JSON number");
  CHECK_ERROR(read(R"({"prompt": "a"})"), "line 3", "\"completion\" is missing");
  CHECK_ERROR(read(R"({"input_ids": [1, 120]})"), "line 3", "120", "0 to 119");
  CHECK_ERROR(read(R"({"input_ids": [1, -100]})"), "line 3", "-100");
  CHECK_ERROR(read(R"({"input_ids": [1, 2], "labels": [2]})"), "line 3", "1 labels for 2");
  CHECK_ERROR(read(R"({"input_ids": [1, 2], "attention_mask": [1, 2]})"), "attention_mask");
  CHECK_ERROR(read("\x1f\x8b"), "gunzip");
  CHECK_ERROR(read(R"({"text": "z"})"), "line 3", "122", "tokenizer");
  CHECK_ERROR(read("{\"text\": \"\xe9\"}"), "line 3", "UTF-8");
  CHECK_ERROR(read(R"({"messages": [{"role": "user", "content": "a"}]})"), "line 3",
              "apply_chat_template");
  CHECK_ERROR(read(R"({"prompt": [{"role": "user"}], "completion": [{}]})"), "apply_chat_template");
  CHECK_ERROR(JsonlBatches({JsonlFile("\n").path}, {}), "rows.jsonl", "no example");
  CHECK_ERROR(JsonlBatches({JsonlFile(R"({"text": "a"})").path}, {}).next(),
              "no example has a token to predict");
  CHECK_ERROR(JsonlBatches({"absent.jsonl"}, {}), "absent.jsonl", "No such file");
}

}  // namespace
}  // namespace tessera::testing
