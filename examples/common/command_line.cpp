#include "examples/common/command_line.h"

#include <cerrno>
#include <cstdio>
#include <cstring>

namespace tessera::examples {

int run_with_flags(FlagParser& flags, int argc, char** argv,
                   const std::function<int()>& simulated_ranks,
                   const std::function<void(World&)>& program,
                   const std::function<bool()>& takes_stop_requests) {
  std::string mistake;
  int ranks = 1;
  try {
    if (const std::optional<std::string> help = flags.parse(argc, argv)) {
      const std::optional<Launcher> launcher = find_launcher();
      if (!launcher || launcher->rank == 0) std::fputs(help->c_str(), stdout);
      return 0;
    }
    ranks = simulated_ranks();
  } catch (const Error& error) {
    mistake = error.what();
  }
  // Thrown inside the job, a mistake ends all ranks as any other error does.
  const auto checked = [&](World& world) {
    if (!mistake.empty()) throw Error(mistake);
    program(world);
  };
  return launch(argc, argv, checked,
                {.simulated_ranks = ranks,
                 .simulation = {.schedule = Schedule::parallel},
                 .takes_stop_requests = takes_stop_requests && takes_stop_requests()});
}

void print_now(const std::string& text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw Error(std::string("the standard output: ") + std::strerror(errno));
  }
}

}  // namespace tessera::examples
