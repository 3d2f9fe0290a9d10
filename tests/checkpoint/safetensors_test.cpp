#include "tessera/checkpoint/safetensors.h"

#include <random>

#include "tests/support/files.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using namespace std::string_literals;
namespace fs = std::filesystem;

std::string file_bytes(const std::string& header, const std::string& data) {
  std::string length;
  for (int byte = 0; byte < 8; ++byte) length += static_cast<char>(header.size() >> (8 * byte));
  return length + header + data;
}

SafetensorsReader open_bytes(const std::string& bytes) {
  const TemporaryFolder folder;
  write_file(folder / "m.safetensors", bytes);
  return SafetensorsReader::open(folder / "m.safetensors");
}

SafetensorsReader open_header(const std::string& header, size_t data_bytes) {
  return open_bytes(file_bytes(header, std::string(data_bytes, '\0')));
}

std::string entry(const std::string& name, const std::string& shape, const std::string& offsets,
                  const std::string& type = "U8") {
  return '"' + name + R"(":{"dtype":")" + type + R"(","shape":)" + shape + R"(,"data_offsets":)" +
         offsets + "}";
}

SafetensorsReader open_index(const TemporaryFolder& folder, const std::string& places) {
  write_file(folder / "model.safetensors.index.json", R"({"weight_map":{)" + places + "}}");
  return SafetensorsReader::open(folder.path());
}

TEST_CASE("safetensors data is little-endian, row-major and in any order") {
  const SafetensorsReader reader =
      open_bytes(file_bytes(R"({"__metadata__":{"k":"v"},)" + entry("a", "[]", "[8,10]", "BF16") +
                                "," + entry("b", "[2,1]", "[0,8]", "I32") + "}  ",
                            "\x01\x02\0\0\xff\xff\xff\xff\xc0\x3f"s));
  CHECK(reader.names() == std::vector<std::string>{"a", "b"});
  CHECK(reader.info("a").dtype == DType::bfloat16);
  CHECK(reader.read("a").item<float>() == 1.5F);
  CHECK(identical(reader.read("b"), Tensor::from<int32_t>({513, -1}, {2, 1})));
}

TEST_CASE("a saved file has a padded header and its widest types first") {
  const TemporaryFolder folder;
  save_safetensors(folder / "f", {{"a", Tensor::from<uint8_t>({7})},
                                  {"b", Tensor::from<float>({1.0F}).reshape({})}});
  CHECK(read_file(folder / "f") ==
        file_bytes(R"({"__metadata__":{"format":"pt"},)"
                   R"("a":{"data_offsets":[4,5],"dtype":"U8","shape":[1]},)"
                   R"("b":{"data_offsets":[0,4],"dtype":"F32","shape":[]}})",
                   "\0\0\x80\x3f\x07"s));
}

TEST_CASE("every dtype, views and empty tensors come back as they were saved") {
  std::map<std::string, Tensor> tensors{{"empty", iota({0, 3})}, {"quote\"é", iota({})}};
  for (const char* name :
       {"bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"}) {
    tensors[name] = iota({3, 5}, parse_dtype(name)).transpose(0, 1);
  }
  const TemporaryFolder folder;
  save_safetensors(folder / "model.safetensors", tensors);
  const SafetensorsReader reader = SafetensorsReader::open(folder.path());
  for (const auto& [name, tensor] : tensors) CHECK(identical(reader.read(name), tensor));
}

TEST_CASE("a selection reads its own bytes and no others") {
  const TemporaryFolder folder;
  const Tensor whole = iota({4, 3, 5});
  save_safetensors(folder / "f", {{"a", iota({3})}, {"w", whole}});
  const SafetensorsReader reader = SafetensorsReader::open(folder / "f");
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    Selection selection(3);
    for (int dim = 0; dim < 3; ++dim) {
      for (int64_t i = 0; i < whole.size(dim); ++i) {
        if (random() % 4 != 0) selection[dim].append({i, i + 1});
      }
    }
    const int64_t before = reader.bytes_read();
    REQUIRE(identical(reader.read("w", selection), whole.select(selection)));
    REQUIRE(reader.bytes_read() - before == 4 * numel(shape_of(selection)));
  }
}

TEST_CASE("reading what a file lacks is an error") {
  const SafetensorsReader reader = open_header(
      "{" + entry("a", "[2]", "[0,2]") + "," + entry("q", "[2]", "[2,4]", "F8_E4M3") + "}", 4);
  CHECK(reader.contains("q"));
  CHECK_ERROR(reader.read("q"), "m.safetensors", "'q'", "F8_E4M3");
  CHECK_ERROR(reader.read("b"), "m.safetensors", "no tensor 'b'");
  CHECK_ERROR(reader.read("a", {Runs::range(1, 3)}), "'a'", "1:3", "[2]");
}

TEST_CASE("any byte but zero is a true bool") {
  const auto reader =
      open_bytes(file_bytes("{" + entry("a", "[2]", "[0,2]", "BOOL") + "}", "\0\7"s));
  CHECK(reader.read("a").to_vector<int64_t>() == std::vector<int64_t>{0, 1});
}

TEST_CASE("a safetensors file is refused wherever it is cut off") {
  const std::string bytes = file_bytes("{" + entry("a", "[4]", "[0,4]") + "}", "data");
  for (size_t size = 0; size < bytes.size(); ++size) {
    CHECK_ERROR(open_bytes(bytes.substr(0, size)), "m.safetensors", "cut off");
  }
}

TEST_CASE("a file that shrinks while it is open is an error") {
  const TemporaryFolder folder;
  save_safetensors(folder / "f", {{"w", iota({64})}});
  const SafetensorsReader reader = SafetensorsReader::open(folder / "f");
  fs::resize_file(folder / "f", fs::file_size(folder / "f") - 1);
  CHECK_ERROR(reader.read("w"), "cut off", "'w'");
}

TEST_CASE("other files are not taken for safetensors") {
  CHECK_ERROR(open_bytes("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull");
  CHECK_ERROR(open_bytes("<!doctype html>"), "no safetensors file", "limit");
  CHECK_ERROR(open_header("[]", 0), "header", "object");
  CHECK_ERROR(open_header("{oops}", 0), "header", "not valid JSON");
  CHECK_ERROR(open_header(R"({"a":)" + std::string(100000, '['), 0), "nested");
  CHECK_ERROR(open_header(R"({"__metadata__":{"a":1}})", 0), "__metadata__");
}

TEST_CASE("a bad entry is refused with its name") {
  const auto open = [](const std::string& shape, const std::string& offsets) {
    return open_header("{" + entry("w", shape, offsets) + "}", 4);
  };
  CHECK_ERROR(open_header(R"({"w":3})", 0), "'w'", "dtype");
  CHECK_ERROR(open("[-4]", "[0,4]"), "'w'", "[-4]");
  CHECK_ERROR(open("[4.0]", "[0,4]"), "'w'", "whole numbers");
  CHECK_ERROR(open("[4294967296,4294967296]", "[0,0]"), "'w'", "2^59");
  CHECK_ERROR(open("[4]", "[0,18446744073709551615]"), "'w'", "data_offsets");
  CHECK_ERROR(open("[4]", "[4,0]"), "'w'", "[4, 0]");
  CHECK_ERROR(open("[4]", "[4]"), "'w'", "data_offsets");
  CHECK_ERROR(open("[5]", "[0,4]"), "'w'", "needs 5 bytes");
}

TEST_CASE("the tensors must cover the data exactly once") {
  const std::string first = "{" + entry("a", "[2]", "[0,2]") + ",";
  CHECK_ERROR(open_header(first + entry("b", "[2]", "[1,3]") + "}", 3), "'a' and 'b' overlap");
  CHECK_ERROR(open_header(first + entry("b", "[2]", "[3,5]") + "}", 5), "before the tensor 'b'");
  CHECK_ERROR(open_header(first + entry("b", "[2]", "[2,4]") + "}", 7), "last 3 bytes");
  CHECK_ERROR(open_header(first + entry("a", "[2]", "[0,2]") + "}", 2), "\"a\" twice");
}

TEST_CASE("an index joins files, also through the links of a Hugging Face cache") {
  const TemporaryFolder folder;
  const TemporaryFolder blobs;
  save_safetensors(folder / "1.safetensors", {{"a", iota({2})}, {"b", iota({9})}});
  save_safetensors(blobs / "blob", {{"b", iota({3})}});
  fs::create_symlink(blobs / "blob", folder / "2.safetensors");
  const auto reader = open_index(folder, R"("a":"1.safetensors","b":"2.safetensors")");
  CHECK(identical(reader.read("a"), iota({2})));
  CHECK(identical(reader.read("b"), iota({3})));
  CHECK(reader.file_of("b") == (folder / "2.safetensors").string());
}

TEST_CASE("an index must name files in its folder that hold its tensors") {
  const TemporaryFolder folder;
  save_safetensors(folder / "1", {{"a", iota({2})}});
  for (const std::string& place : {"../1"s, "x/../../1"s, (folder / "1").string(), "1\\u0000"s}) {
    CHECK_ERROR(open_index(folder, R"("a":")" + place + '"'), "index.json", "'a'", "within");
  }
  CHECK_ERROR(open_index(folder, R"("a":"2")"), "/2: the file is missing", "'a'");
  CHECK_ERROR(open_index(folder, R"("b":"1")"), "/1: there is no tensor 'b'");
}

TEST_CASE("a folder without safetensors is explained") {
  const TemporaryFolder folder;
  CHECK_ERROR(SafetensorsReader::open(folder / "none"), "none", "No such file");
  CHECK_ERROR(SafetensorsReader::open(folder.path()), "model.safetensors.index.json");
  write_file(folder / "pytorch_model.bin", "");
  CHECK_ERROR(SafetensorsReader::open(folder.path()), ".bin", "save_pretrained");
}

TEST_CASE("a save that fails leaves the folder as it was") {
  const TemporaryFolder folder;
  write_file(folder / "f", "old");
  CHECK_ERROR(save_safetensors(folder / "no/f", {}), "no/f", "cannot write");
  CHECK_ERROR(save_safetensors(folder.path(), {}), "regular file");
  CHECK_ERROR(save_safetensors(folder / "f", {{"w", Tensor()}}), "'w'", "no data");
  CHECK_ERROR(save_safetensors(folder / "f", {{"\xff", iota({1})}}), "UTF-8");
  CHECK_ERROR(save_safetensors(folder / "f", {{"__metadata__", iota({1})}}), "reserves");
  CHECK(read_file(folder / "f") == "old");
  CHECK(std::distance(fs::directory_iterator(folder.path()), {}) == 1);
}

TEST_CASE("complex64 is saved as C64, and complex128, which the format lacks, is refused") {
  const TemporaryFolder folder;
  const Tensor z = iota({3, 2}).view_as_complex();
  save_safetensors(folder / "f", {{"z", z}});
  CHECK(read_file(folder / "f").find("\"C64\"") != std::string::npos);
  CHECK(identical(SafetensorsReader::open(folder / "f").read("z"), z));
  CHECK_ERROR(save_safetensors(folder / "f", {{"z", z.to(DType::complex128)}}), "'z'",
              "view_as_real");
}

}  // namespace
}  // namespace tessera::testing
