#include "examples/common/command_line.h"

#include <cerrno>
#include <cstdio>
#include <cstring>

#include <CLI/CLI.hpp>

namespace tessera::examples {

int run_with_flags(CLI::App& flags, int argc, char** argv,
                   const std::function<int()>& simulated_ranks,
                   const std::function<void(World&)>& program) {
  std::string mistake;
  int ranks = 1;
  try {
    flags.parse(argc, argv);
    ranks = simulated_ranks();
  } catch (const CLI::Success& help) {
    const std::optional<Launcher> launcher = find_launcher();
    return launcher && launcher->rank != 0 ? 0 : flags.exit(help);
  } catch (const CLI::ParseError& error) {
    mistake = std::string(error.what()) + "; see --help";
  } catch (const Error& error) {
    mistake = error.what();
  }
  // Thrown inside the job, a mistake ends all ranks as any other error does.
  const auto checked = [&](World& world) {
    if (!mistake.empty()) throw Error(mistake);
    program(world);
  };
  return launch(argc, argv, checked,
                {.simulated_ranks = ranks, .simulation = {.schedule = Schedule::parallel}});
}

void print_now(const std::string& text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw Error(std::string("the standard output: ") + std::strerror(errno));
  }
}

}  // namespace tessera::examples
