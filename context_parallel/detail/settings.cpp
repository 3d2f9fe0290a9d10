#include "tessera/context_parallel/detail/settings.h"

#include "tessera/base/detail/format.h"

namespace tessera::detail {

std::vector<Extra> Extras::list() const {
  std::vector<Extra> all;
  for (int i = 0; i < kKinds; ++i) {
    if (has(static_cast<Extra>(i))) all.push_back(static_cast<Extra>(i));
  }
  return all;
}

std::string to_string(Extras extras) {
  constexpr const char* kNames[Extras::kKinds] = {
      "bias", "mask", "slopes", "sinks", "documents", "key_mask", "draw", "out", "lse", "grad"};
  std::vector<std::string> names;
  for (const Extra extra : extras.list()) names.emplace_back(kNames[static_cast<int>(extra)]);
  return names.empty() ? "none" : join(names, "+");
}

AttentionSettings AttentionSettings::of(const Signature& call) {
  const Attributes& seen = call.attributes;
  return {.method = static_cast<AttentionMethod>(seen[0]),
          .causal = seen[1] != 0,
          .window = seen[2],
          .max_gathered_bytes = seen[3],
          .kept_dtype = static_cast<DType>(seen[4]),
          .extras = Extras(seen[5]),
          .gradients = Extras(seen[6])};
}

}  // namespace tessera::detail
