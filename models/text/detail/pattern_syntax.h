#pragma once

#include <span>
#include <string>

#include "tessera/models/text/detail/unicode.h"

namespace tessera::detail {

/// The stand-ins with which PCRE2 reads `expression` as Oniguruma does. It refuses an expression
/// for which they do not suffice.
std::span<const StandIn> stand_ins_for(const std::string& expression);

}  // namespace tessera::detail
