#pragma once

#include <string>

#include "tessera/nn/module.h"

namespace tessera::detail {

/// The name of its class without namespaces, such as "ModuleList<Block>".
std::string kind_of(const nn::Module& module);

}  // namespace tessera::detail
