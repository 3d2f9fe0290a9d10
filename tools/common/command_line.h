#pragma once

#include <functional>
#include <string>

#include "tessera/base/error.h"
#include "tessera/launch/launch.h"

#include "tools/common/flag_parser.h"

namespace tessera::tools {

/// Bad input that all ranks have found at the same point. The job then ends in order, and so leaves
/// no flight records.
struct AgreedRefusal : Error {
  using Error::Error;
};

/// Runs `step`, which does not communicate. If it fails on any rank, all throw an `AgreedRefusal`.
void check_on_every_rank(const World& world, const std::function<void()>& step);

/// Reads the flags and launches `program`, on `simulated_ranks()` ranks where there is no launcher.
/// Help and mistakes are printed once, however many processes there are. Returns the exit status.
/// `takes_stop_requests` is asked once the flags are read.
int run_with_flags(FlagParser& flags, int argc, char** argv,
                   const std::function<int()>& simulated_ranks,
                   const std::function<void(World&)>& program,
                   const std::function<bool()>& takes_stop_requests = {});

/// Writes to the standard output at once. A failure, such as a full disk, is an error.
void print_now(const std::string& text);

}  // namespace tessera::tools
