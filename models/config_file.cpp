#include "tessera/models/config_file.h"

#include <cmath>

#include <fmt/format.h>

#include "tessera/base/error.h"
#include "tessera/models/detail/json_file.h"

namespace tessera::models {

struct ConfigFile::Object {
  std::string path;
  /// The keys of the objects that it lies in, each with a dot.
  std::string prefix;
  nlohmann::json values;
};

ConfigFile::ConfigFile(const std::string& path)
    : ConfigFile(Object{path, "", detail::read_json_file(path)}) {}

ConfigFile::ConfigFile(Object object)
    : object_(std::make_shared<const Object>(std::move(object))) {}

ConfigFile ConfigFile::without(const std::vector<std::string>& keys) const {
  Object rest = *object_;
  for (const std::string& key : keys) rest.values.erase(key);
  return ConfigFile(std::move(rest));
}

ConfigFile ConfigFile::with_defaults(const ConfigFile& other) const {
  Object both = *object_;
  both.values.insert(other.object_->values.begin(), other.object_->values.end());
  return ConfigFile(std::move(both));
}

ConfigFile ConfigFile::with_defaults(std::string_view json) const {
  return with_defaults(ConfigFile(Object{"", "", nlohmann::json::parse(json)}));
}

bool ConfigFile::empty() const { return object_->values.empty(); }

bool ConfigFile::has(const std::string& key) const {
  return object_->values.contains(key) && !object_->values[key].is_null();
}

bool ConfigFile::is_null(const std::string& key) const {
  return object_->values.contains(key) && !has(key);
}

int64_t ConfigFile::whole_number(const std::string& key, std::optional<int64_t> fallback,
                                 int64_t least, int64_t most) const {
  if (!has(key) && fallback) return *fallback;
  const double value =
      has(key) && object_->values[key].is_number() ? object_->values[key].get<double>() : -1;
  if (value < static_cast<double>(least) || value > static_cast<double>(most) ||
      value != std::floor(value)) {
    refuse(key, fmt::format("it must be a whole number from {} to {}", least, most));
  }
  return static_cast<int64_t>(value);
}

int64_t ConfigFile::size(const std::string& key, std::optional<int64_t> fallback,
                         int64_t most) const {
  return whole_number(key, fallback, 1, most);
}

int64_t ConfigFile::count(const std::string& key, std::optional<int64_t> fallback) const {
  return whole_number(key, fallback, 0, int64_t{1} << 30);
}

double ConfigFile::positive(const std::string& key, std::optional<double> fallback) const {
  if (!has(key) && fallback) return *fallback;
  if (!has(key) || !object_->values[key].is_number() || object_->values[key].get<double>() <= 0) {
    refuse(key, "it must be a number above 0");
  }
  return object_->values[key].get<double>();
}

bool ConfigFile::flag(const std::string& key, bool fallback) const {
  if (!has(key)) return fallback;
  if (!object_->values[key].is_boolean()) refuse(key, "it must be true or false");
  return object_->values[key].get<bool>();
}

std::string ConfigFile::choice(const std::string& key,
                               const std::vector<std::string>& implemented) const {
  if (!has(key)) return implemented[0];
  for (const std::string& name : implemented) {
    if (object_->values[key] == name) return name;
  }
  refuse(key, fmt::format("that is not implemented; use a model where it is \"{}\"",
                          fmt::join(implemented, "\" or \"")));
}

std::vector<int64_t> ConfigFile::token_ids(const std::string& key) const {
  std::vector<int64_t> ids;
  if (!has(key)) return ids;
  // A single number iterates as itself.
  for (const nlohmann::json& id : object_->values[key]) {
    if (!id.is_number_integer()) refuse(key, "it must be a token id or a list of them");
    ids.push_back(id.get<int64_t>());
  }
  return ids;
}

std::vector<std::string> ConfigFile::names(const std::string& key) const {
  std::vector<std::string> all;
  if (!has(key)) return all;
  for (const nlohmann::json& name : object_->values[key]) {
    if (!name.is_string()) refuse(key, "it must be a list of names");
    all.push_back(name.get<std::string>());
  }
  return all;
}

ConfigFile ConfigFile::section(const std::string& key) const {
  if (has(key) && !object_->values[key].is_object()) refuse(key, "it must be an object");
  return ConfigFile(Object{object_->path, object_->prefix + key + ".",
                           has(key) ? object_->values[key] : nlohmann::json::object()});
}

bool ConfigFile::is_off(const std::string& key, std::string_view neutral) const {
  return !has(key) || object_->values[key] == nlohmann::json::parse(neutral);
}

void ConfigFile::require_off(const std::string& key, std::string_view neutral) const {
  if (!is_off(key, neutral)) {
    refuse(key, "that is not implemented; use a model without it");
  }
}

void ConfigFile::refuse(const std::string& key, const std::string& reason) const {
  constexpr size_t kLongest = 200;
  std::string value =
      object_->values.contains(key) ? object_->values[key].dump(-1, ' ', true) : "missing";
  if (value.size() > kLongest) value = value.substr(0, kLongest) + "...";
  throw Error(
      fmt::format("{}: \"{}{}\" is {}; {}", object_->path, object_->prefix, key, value, reason));
}

}  // namespace tessera::models
