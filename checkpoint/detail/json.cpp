#include "tessera/checkpoint/detail/json.h"

#include <set>
#include <vector>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/utf8.h"
#include "tessera/checkpoint/detail/files.h"

namespace tessera::detail {
namespace {

using Json = nlohmann::json;

/// Finds the first fault of a text before any value is built. The parser's own callback could do
/// that in one pass, but takes quadratic time on an object of objects.
class Inspector : public Json::json_sax_t {
 public:
  Inspector(size_t size, RepeatedKeys repeated) : size_(size), repeated_(repeated) {}

  const std::string& fault() const { return fault_; }

  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool number_integer(number_integer_t) override { return true; }
  bool number_unsigned(number_unsigned_t) override { return true; }
  bool number_float(number_float_t, const string_t&) override { return true; }
  bool string(string_t&) override { return true; }
  bool binary(binary_t&) override { return true; }
  bool start_object(size_t) override { return enter(); }
  bool end_object() override { return leave(); }
  bool start_array(size_t) override { return enter(); }
  bool end_array() override { return leave(); }

  bool key(string_t& name) override {
    if (repeated_ == RepeatedKeys::keep_last || open_.back().insert(name).second) return true;
    fault_ = text("has the key {} twice", excerpt(name));
    return false;
  }

  bool parse_error(size_t position, const std::string&, const Json::exception&) override {
    fault_ = position > size_ ? text("is cut off: its JSON is unfinished after {} bytes", size_)
                              : text("is not valid JSON at byte {}", position);
    return false;
  }

 private:
  bool enter() {
    open_.emplace_back();
    if (std::ssize(open_) <= kMostJsonDepth) return true;
    fault_ = text("is nested more than {} levels deep", kMostJsonDepth);
    return false;
  }

  bool leave() {
    open_.pop_back();
    return true;
  }

  size_t size_;
  RepeatedKeys repeated_;
  /// The keys so far of each open object or array.
  std::vector<std::set<std::string>> open_;
  std::string fault_;
};

}  // namespace

Json parse_json_object(std::string_view json, const std::string& path, std::string_view what,
                       RepeatedKeys repeated) {
  Inspector inspector(json.size(), repeated);
  if (!Json::sax_parse(json, &inspector)) {
    fail("{}: {} {}{}", path, what, inspector.fault(),
         is_utf8(json) ? "" : "; it is not UTF-8, as JSON must be");
  }
  Json value = Json::parse(json);
  if (!value.is_object()) {
    fail("{}: {} must hold a JSON object, not {}", path, what, excerpt(value));
  }
  return value;
}

Json read_json_object(const std::string& path, RepeatedKeys repeated) {
  const InputFile file(path);
  refuse_lfs_pointer(file);
  if (file.size() > kMostJsonBytes) {
    fail("{}: the file has {} bytes, and the limit for JSON is {}", path, file.size(),
         kMostJsonBytes);
  }
  return parse_json_object(file.read(0, file.size(), "the text"), path, "the file", repeated);
}

std::string excerpt(const Json& value) {
  constexpr size_t kLongest = 120;
  std::string shown = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  if (shown.size() > kLongest) shown.erase(kLongest).append("...");
  return shown;
}

}  // namespace tessera::detail
