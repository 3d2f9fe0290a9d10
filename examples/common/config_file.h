#pragma once

#include <optional>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

namespace tessera::examples {

/// A model's config.json. A key that is null counts as absent, and errors name the file and the
/// key.
class ConfigFile {
 public:
  explicit ConfigFile(const std::string& path);

  bool empty() const { return values_.empty(); }
  bool has(const std::string& key) const;
  /// For the few keys where null means something other than the default.
  bool is_null(const std::string& key) const { return values_.contains(key) && !has(key); }
  /// A whole number from 1 to `most`. Without a fallback the key must be there.
  int64_t size(const std::string& key, std::optional<int64_t> fallback = {},
               int64_t most = int64_t{1} << 30) const;
  /// A finite number above 0.
  double positive(const std::string& key, double fallback) const;
  bool flag(const std::string& key, bool fallback) const;
  /// One of `implemented`, the first of which is the default.
  std::string choice(const std::string& key, const std::vector<std::string>& implemented) const;
  /// One token id, a list of them, or none.
  std::vector<int64_t> token_ids(const std::string& key) const;
  /// A list of strings, or none.
  std::vector<std::string> names(const std::string& key) const;
  /// The object under `key`; an empty one if it is absent.
  ConfigFile section(const std::string& key) const;

  ConfigFile without(const std::vector<std::string>& keys) const;

  /// Refuses a feature unless it is absent or has the value at which it does nothing.
  void require_off(const std::string& key, const nlohmann::json& neutral = nullptr) const;
  [[noreturn]] void refuse(const std::string& key, const std::string& reason) const;

 private:
  ConfigFile(std::string path, std::string prefix, nlohmann::json values);

  std::string path_;
  std::string prefix_;
  nlohmann::json values_;
};

}  // namespace tessera::examples
