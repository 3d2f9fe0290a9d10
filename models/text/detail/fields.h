#pragma once

#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json.hpp>

// Access to the parts of a tokenizer.json, where null and absent mean the same.
namespace tessera::detail {

/// `object[key]`, or null.
const nlohmann::json& field(const nlohmann::json& object, const char* key);

template <class T>
T field_or(const nlohmann::json& object, const char* key, T otherwise) {
  const nlohmann::json& value = field(object, key);
  return value.is_null() ? otherwise : value.get<T>();
}

/// The steps of `part`, which is null, one step, or a Sequence with its steps under `key`.
std::vector<const nlohmann::json*> steps_of(const nlohmann::json& part, const char* key);

/// Refuses a step that is not implemented.
[[noreturn]] void refuse(std::string_view kind, const nlohmann::json& step);

}  // namespace tessera::detail
