#pragma once

#include "tessera/checkpoint/pretrained.h"
#include "tessera/models/detail/family.h"

namespace tessera::detail {

/// Where files in the family's `other_experts` form have a parameter; nothing if it is no part of a
/// mixture.
std::vector<PretrainedOptions::Part> in_other_form(const Family& family,
                                                   const nn::NamedParameter& named);

}  // namespace tessera::detail
