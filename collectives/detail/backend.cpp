#include "tessera/collectives/detail/backend.h"

#include "tessera/base/detail/settings.h"

namespace tessera::detail {

double timeout_seconds() { return seconds_setting("TESSERA_TIMEOUT").value_or(600); }

}  // namespace tessera::detail
