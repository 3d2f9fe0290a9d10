#include "examples/common/config_file.h"

#include <cmath>

#include <fmt/format.h>

#include "tessera/base/error.h"

#include "examples/text/json_file.h"

namespace tessera::examples {

ConfigFile::ConfigFile(const std::string& path) : ConfigFile(path, "", read_json_file(path)) {}

ConfigFile::ConfigFile(std::string path, std::string prefix, nlohmann::json values)
    : path_(std::move(path)), prefix_(std::move(prefix)), values_(std::move(values)) {}

ConfigFile ConfigFile::without(const std::vector<std::string>& keys) const {
  ConfigFile rest = *this;
  for (const std::string& key : keys) {
    rest.values_.erase(key);
  }
  return rest;
}

bool ConfigFile::has(const std::string& key) const {
  return values_.contains(key) && !values_[key].is_null();
}

int64_t ConfigFile::size(const std::string& key, std::optional<int64_t> fallback,
                         int64_t most) const {
  if (!has(key) && fallback) return *fallback;
  const double value = has(key) && values_[key].is_number() ? values_[key].get<double>() : 0;
  if (value < 1 || value > static_cast<double>(most) || value != std::floor(value)) {
    refuse(key, fmt::format("it must be a whole number from 1 to {}", most));
  }
  return static_cast<int64_t>(value);
}

double ConfigFile::positive(const std::string& key, double fallback) const {
  if (!has(key)) return fallback;
  if (!values_[key].is_number() || values_[key].get<double>() <= 0) {
    refuse(key, "it must be a number above 0");
  }
  return values_[key].get<double>();
}

bool ConfigFile::flag(const std::string& key, bool fallback) const {
  if (!has(key)) return fallback;
  if (!values_[key].is_boolean()) refuse(key, "it must be true or false");
  return values_[key].get<bool>();
}

std::string ConfigFile::choice(const std::string& key,
                               const std::vector<std::string>& implemented) const {
  if (!has(key)) return implemented[0];
  for (const std::string& name : implemented) {
    if (values_[key] == name) return name;
  }
  refuse(key, fmt::format("that is not implemented; use a model where it is \"{}\"",
                          fmt::join(implemented, "\" or \"")));
}

std::vector<int64_t> ConfigFile::token_ids(const std::string& key) const {
  std::vector<int64_t> ids;
  if (!has(key)) return ids;
  // A single number iterates as itself.
  for (const nlohmann::json& id : values_[key]) {
    if (!id.is_number_integer()) refuse(key, "it must be a token id or a list of them");
    ids.push_back(id.get<int64_t>());
  }
  return ids;
}

std::vector<std::string> ConfigFile::names(const std::string& key) const {
  std::vector<std::string> all;
  if (!has(key)) return all;
  for (const nlohmann::json& name : values_[key]) {
    if (!name.is_string()) refuse(key, "it must be a list of names");
    all.push_back(name.get<std::string>());
  }
  return all;
}

ConfigFile ConfigFile::section(const std::string& key) const {
  if (has(key) && !values_[key].is_object()) refuse(key, "it must be an object");
  return {path_, prefix_ + key + ".", has(key) ? values_[key] : nlohmann::json::object()};
}

void ConfigFile::require_off(const std::string& key, const nlohmann::json& neutral) const {
  if (has(key) && values_[key] != neutral) {
    refuse(key, "that is not implemented; use a model without it");
  }
}

void ConfigFile::refuse(const std::string& key, const std::string& reason) const {
  constexpr size_t kLongest = 200;
  std::string value = values_.contains(key) ? values_[key].dump(-1, ' ', true) : "missing";
  if (value.size() > kLongest) value = value.substr(0, kLongest) + "...";
  throw Error(fmt::format("{}: \"{}{}\" is {}; {}", path_, prefix_, key, value, reason));
}

}  // namespace tessera::examples
