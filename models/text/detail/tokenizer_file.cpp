#include "tessera/models/text/detail/tokenizer_file.h"

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/files.h"
#include "tessera/checkpoint/detail/json.h"
#include "tessera/models/detail/json_file.h"

namespace tessera::detail {
namespace {

using Json = nlohmann::json;

class Builder : public Json::json_sax_t {
 public:
  explicit Builder(TokenizerFile& file) : file_(file) {}

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_unsigned(number_unsigned_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t&) override { return add(value); }
  bool string(string_t& value) override { return add(value); }
  bool binary(binary_t&) override { return false; }
  bool start_object(size_t) override { return enter(Json::object()); }
  bool end_object() override { return leave(); }
  bool start_array(size_t) override { return enter(Json::array()); }
  bool end_array() override { return leave(); }
  bool parse_error(size_t, const std::string&, const Json::exception&) override { return false; }

  bool key(string_t& name) override {
    open_.back().key = name;
    return true;
  }

 private:
  /// An unfinished object or array, and the key whose value is being read.
  struct Open {
    Json value;
    std::string key;
  };

  bool enter(Json empty) {
    open_.push_back({std::move(empty), {}});
    // The last of repeated keys counts.
    if (within("vocab")) file_.vocabulary.clear();
    if (within("merges")) file_.merges.clear();
    return std::ssize(open_) <= kMostJsonDepth;
  }

  bool leave() {
    Json value = std::move(open_.back().value);
    open_.pop_back();
    return add(std::move(value));
  }

  bool within(std::string_view list) const {
    return open_.size() == 3 && open_[1].key == list && open_[0].key == "model";
  }

  bool add(Json value) {
    if (open_.empty()) {
      file_.rest = std::move(value);
    } else if (Open& parent = open_.back(); parent.value.is_array()) {
      if (!within("merges") || !take_merge(value)) parent.value.push_back(std::move(value));
    } else if (within("vocab") && value.is_number_unsigned() &&
               value.get<uint64_t>() <= UINT32_MAX) {
      file_.vocabulary.emplace_back(parent.key, value.get<uint32_t>());
    } else {
      parent.value[parent.key] = std::move(value);
    }
    return true;
  }

  /// A merge is written "left right" or ["left", "right"].
  bool take_merge(const Json& merge) {
    if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string()) {
      file_.merges.emplace_back(merge[0].get<std::string>(), merge[1].get<std::string>());
      return true;
    }
    if (!merge.is_string()) return false;
    const auto& both = merge.get_ref<const std::string&>();
    if (both.starts_with("#version")) return true;
    const size_t space = both.find(' ');
    if (space == std::string::npos || space != both.rfind(' ')) return false;
    file_.merges.emplace_back(both.substr(0, space), both.substr(space + 1));
    return true;
  }

  TokenizerFile& file_;
  std::vector<Open> open_;
};

}  // namespace

TokenizerFile read_tokenizer_file(const std::string& path) {
  const InputFile input(path);
  TokenizerFile file;
  Builder builder(file);
  if (input.size() <= kMostJsonBytes &&
      Json::sax_parse(input.read(0, input.size(), "the text"), &builder) && file.rest.is_object()) {
    return file;
  }
  read_json_file(path);  // It names the fault.
  fail("{}: the file changed while it was read", path);
}

}  // namespace tessera::detail
