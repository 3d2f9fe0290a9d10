#include "tessera/search/detail/model_outline.h"

#include <unordered_map>

#include "tessera/base/detail/format.h"
#include "tessera/inspect/detail/table.h"
#include "tessera/search/detail/name_ranges.h"

namespace tessera::detail {
namespace {

/// The paths of the modules around a parameter that end in a number, the innermost first.
std::vector<std::string> numbered_modules(const std::string& name) {
  std::vector<std::string> modules;
  std::vector<std::string> parts = parts_of_name(name);
  for (parts.pop_back(); !parts.empty(); parts.pop_back()) {
    if (is_number_part(parts.back())) modules.push_back(join(parts, "."));
  }
  return modules;
}

}  // namespace

ModelOutline::ModelOutline(const nn::Module& model) {
  const std::vector<nn::NamedParameter> all = model.distinct_parameters();
  std::unordered_map<std::string, int> matrices;
  for (const nn::NamedParameter& named : all) {
    for (const std::string& module : numbered_modules(named.name))
      matrices[module] += named.parameter.shape().size() > 1 ? 1 : 0;
  }
  std::unordered_map<std::string, int> block_by_name;
  std::vector<std::string> patterns;
  int single_layers = 0;
  for (const nn::NamedParameter& named : all) {
    const std::vector<std::string> around = numbered_modules(named.name);
    const auto large =
        std::ranges::find_if(around, [&](const std::string& path) { return matrices[path] > 1; });
    const std::string name = large != around.end() ? *large
                             : !around.empty()     ? around.front()
                                                   : named.name.substr(0, named.name.rfind('.'));
    const auto [known, is_new] = block_by_name.try_emplace(name, blocks.size());
    if (is_new) {
      blocks.push_back({name});
      // Single layers in a row are best cut by columns and by rows in turn, so they repeat in twos.
      if (matrices[name] == 1) ++single_layers;
      patterns.push_back(
          text("{} {}", module_row(name), matrices[name] == 1 ? single_layers % 2 : 0));
    }
    const int block = known->second;
    blocks[block].elements += numel(named.parameter.shape());
    parameters.push_back({named, block, patterns[block] + named.name.substr(name.size())});
  }
}

}  // namespace tessera::detail
