#include "tessera/nn/detail/module_kind.h"

#include <typeinfo>

#include <boost/core/demangle.hpp>

namespace tessera::detail {

std::string kind_of(const nn::Module& module) {
  const std::string full = boost::core::demangle(typeid(module).name());
  std::string kind;
  // Where the name starts that is being read, for each bracket that is open. A scope, such as
  // "(anonymous namespace)::" or "run(int, bool)::", is dropped back to there.
  std::vector<size_t> starts = {0};
  for (const char letter : full) {
    kind += letter;
    if (letter == ':') kind.resize(starts.back());
    if (letter == ' ' && kind.ends_with(", ")) starts.back() = kind.size();
    if (std::string_view("<({").find(letter) != std::string_view::npos)
      starts.push_back(kind.size());
    if (std::string_view(">)}").find(letter) != std::string_view::npos && starts.size() > 1)
      starts.pop_back();
  }
  return kind;
}

}  // namespace tessera::detail
