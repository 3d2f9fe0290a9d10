#pragma once

// The checkpoints that a folder keeps beside its newest.

#include <cstdint>
#include <string>
#include <vector>

#include "tessera/checkpoint/detail/folder.h"

namespace tessera::detail {

/// Whether `folder` is the data folder of one, wherever it lies now.
bool is_older_checkpoint(const std::string& folder);

/// The latest first. After a kill during a commit, the newest checkpoint may be among them.
std::vector<int64_t> older_saves(const std::string& dir);

/// What to add to an error about the damaged `save` in `dir`: where the one before it is, if any.
std::string advice_on_damage(const std::string& dir, int64_t save);

}  // namespace tessera::detail
