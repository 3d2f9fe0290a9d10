#pragma once

#include <functional>
#include <string>

#include "tessera/launch/launch.h"

#include "examples/common/flag_parser.h"

namespace tessera::examples {

/// Reads the flags and launches `program`, on `simulated_ranks()` ranks where there is no launcher.
/// Help and mistakes are printed once, however many processes there are. Returns the exit status.
/// `takes_stop_requests` is asked once the flags are read.
int run_with_flags(FlagParser& flags, int argc, char** argv,
                   const std::function<int()>& simulated_ranks,
                   const std::function<void(World&)>& program,
                   const std::function<bool()>& takes_stop_requests = {});

/// Writes to the standard output at once. A failure, such as a full disk, is an error.
void print_now(const std::string& text);

}  // namespace tessera::examples
