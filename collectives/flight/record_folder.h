#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tessera/collectives/flight/records.h"

namespace tessera::detail {

/// The records of the newest job in `folder`. What is left out is said in `notes`.
FlightRecords read_record_folder(const std::string& folder, std::vector<std::string>& notes);

/// The header of the newest record in `folder`, if it has any that can be read.
std::optional<flight::Header> newest_record(const std::string& folder);

}  // namespace tessera::detail
