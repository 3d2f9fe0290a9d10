#pragma once

#include <string>

#include "tessera/collectives/flight/records.h"

namespace tessera::detail {

/// Where the records come from, which says what it means if a rank's is missing or has no ending.
enum class Evidence : uint8_t { files, answers };

/// What a rank without a record did.
inline std::string_view describe_silence(Evidence evidence) {
  return evidence == Evidence::files ? "left no record" : "gave no answer";
}

/// One sentence, without a full stop, on which rank diverged where.
std::string find_cause(const FlightRecords& records, Evidence evidence);

}  // namespace tessera::detail
