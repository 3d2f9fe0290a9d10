#include "tessera/models/text/detail/fields.h"

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/json.h"

namespace tessera::detail {

using Json = nlohmann::json;

const Json& field(const Json& object, const char* key) {
  static const Json null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

std::vector<const Json*> steps_of(const Json& part, const char* key) {
  if (part.is_null()) return {};
  if (part.at("type") != "Sequence") return {&part};
  std::vector<const Json*> steps;
  for (const Json& inner : part.at(key)) {
    for (const Json* step : steps_of(inner, key)) steps.push_back(step);
  }
  return steps;
}

void refuse(std::string_view kind, const Json& step) {
  Json options = step;
  options.erase("type");
  detail::fail("the {} {}{} is not implemented", kind, step.at("type").get<std::string>(),
               options.empty() ? "" : " with " + detail::excerpt(options));
}

}  // namespace tessera::detail
