#include "tools/common/command_line.h"

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include <fmt/core.h>

#include "tessera/checkpoint/detail/agreement.h"

namespace tessera::tools {

void check_on_every_rank(const World& world, const std::function<void()>& step) {
  const std::string own = detail::failure_of(step);
  const std::string failure = world.is_dry_run() ? own : detail::first_text(world, own);
  if (!failure.empty()) throw AgreedRefusal(failure);
}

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
  std::atomic<bool> is_refused = false;
  // Thrown inside the job, a mistake ends all ranks as any other error does.
  const auto checked = [&](World& world) {
    if (!mistake.empty()) throw Error(mistake);
    try {
      program(world);
    } catch (const AgreedRefusal& refusal) {
      if (world.rank() == 0)
        fmt::print(stderr, "{}: {}\n", program_invocation_short_name, refusal.what());
      is_refused = true;
    }
  };
  const int status = launch(argc, argv, checked,
                            {.simulated_ranks = ranks,
                             .simulation = {.schedule = Schedule::parallel},
                             .takes_stop_requests = takes_stop_requests && takes_stop_requests()});
  return is_refused ? 1 : status;
}

void print_now(const std::string& text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw Error(std::string("the standard output: ") + std::strerror(errno));
  }
}

}  // namespace tessera::tools
