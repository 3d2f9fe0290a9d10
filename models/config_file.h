#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tessera::models {

/// A JSON object such as a model's config.json, for reading a model of your own. A key that is null
/// counts as absent, and errors name the file and the key.
class ConfigFile {
 public:
  explicit ConfigFile(const std::string& path);

  bool empty() const;
  bool has(const std::string& key) const;
  /// For the few keys where null means something other than the default.
  bool is_null(const std::string& key) const;
  /// A whole number from 1 to `most`. Without a fallback the key must be there.
  int64_t size(const std::string& key, std::optional<int64_t> fallback = {},
               int64_t most = int64_t{1} << 30) const;
  /// The same from 0 up.
  int64_t count(const std::string& key, std::optional<int64_t> fallback = {}) const;
  /// A finite number above 0.
  double positive(const std::string& key, std::optional<double> fallback = {}) const;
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
  /// With the keys of another object, or of this JSON text, that it lacks. Here null is not absent.
  ConfigFile with_defaults(const ConfigFile& other) const;
  ConfigFile with_defaults(std::string_view json) const;

  /// Whether a feature is absent, or has the value, as JSON text, at which it does nothing.
  bool is_off(const std::string& key, std::string_view neutral = "null") const;
  /// Refuses it otherwise.
  void require_off(const std::string& key, std::string_view neutral = "null") const;
  [[noreturn]] void refuse(const std::string& key, const std::string& reason) const;

 private:
  struct Object;

  explicit ConfigFile(Object object);
  int64_t whole_number(const std::string& key, std::optional<int64_t> fallback, int64_t least,
                       int64_t most) const;

  std::shared_ptr<const Object> object_;
};

}  // namespace tessera::models
