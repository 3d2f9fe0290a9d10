#include "tessera/models/detail/expert_files.h"

#include "tessera/base/detail/format.h"

namespace tessera::detail {

std::vector<PretrainedOptions::Part> in_other_form(const Family& family,
                                                   const nn::NamedParameter& named) {
  const OtherExpertNames& other = family.other_experts;
  const Shape& shape = named.parameter.shape();
  for (const auto weight : {&ExpertNames::router, &ExpertNames::gate_up, &ExpertNames::down}) {
    const std::string ending = text(".{}.{}", family.block.mixture, family.experts.*weight);
    if (!named.name.ends_with(ending)) continue;
    const auto stored = [&](std::string_view pattern, int64_t expert) {
      return text("{}.{}.{}", named.name.substr(0, named.name.size() - ending.size()),
                  other.mixture, fmt::format(fmt::runtime(pattern), expert));
    };
    if (weight == &ExpertNames::router || other.up.empty())
      return {{stored(other.weights.*weight, 0), select_all(shape)}};

    std::vector<PretrainedOptions::Part> parts;
    const int64_t rows = shape[1] / named.role.hidden_segments;
    for (int64_t expert = 0; expert < shape[0]; ++expert) {
      for (int64_t segment = 0; segment < named.role.hidden_segments; ++segment) {
        parts.push_back(
            {stored(segment == 0 ? other.weights.*weight : other.up, expert),
             {Runs::range(expert, expert + 1), Runs::range(segment * rows, (segment + 1) * rows),
              Runs::range(0, shape[2])}});
      }
    }
    return parts;
  }
  return {};
}

}  // namespace tessera::detail
