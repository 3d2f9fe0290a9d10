#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "tessera/launch/launch.h"

namespace CLI {
class App;
}

namespace tessera::examples {

/// Adds a flag for a decimal number from `least` to `most`. The help shows `value` as the default
/// if it is in that range.
void add_number(CLI::App& flags, const std::string& name, int64_t& value, const std::string& help,
                int64_t least, int64_t most);
/// Adds a flag for a real number. An empty one, as from an unset shell variable, is refused.
void add_real(CLI::App& flags, const std::string& name, double& value, const std::string& help);
/// Adds a flag for a file. An empty path, as from an unset shell variable, is refused.
void add_path(CLI::App& flags, const std::string& name, std::string& path, const std::string& help);

/// Adds `--device`, for cpu or cuda.
void add_device(CLI::App& flags, Device& device);

/// Reads the flags and launches `program`, on `simulated_ranks()` ranks where there is no launcher.
/// Help and mistakes are printed once, however many processes there are. Returns the exit status.
int run_with_flags(CLI::App& flags, int argc, char** argv,
                   const std::function<int()>& simulated_ranks,
                   const std::function<void(World&)>& program);

/// Writes to the standard output at once. A failure, such as a full disk, is an error.
void print_now(const std::string& text);

}  // namespace tessera::examples
