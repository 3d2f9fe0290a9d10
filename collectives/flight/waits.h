#pragma once

// Who waits for whom, by the flight records.

#include <optional>

#include "tessera/collectives/flight/diagnosis.h"

namespace tessera::detail {

/// Follows the waits until a rank that does not wait, or round a circle.
std::optional<std::string> find_absence(const FlightRecords& records, Evidence evidence);

/// A message that one rank finished alone, as it does a small send.
std::optional<std::string> find_unmet_message(const FlightRecords& records);

}  // namespace tessera::detail
