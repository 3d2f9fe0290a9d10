#include "tessera/collectives/detail/ending.h"

#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <thread>

#include <unistd.h>

namespace tessera::detail {

std::string about_rank(int rank, std::string_view message) {
  return "rank " + std::to_string(rank) + ": " + std::string(message);
}

void flush_output() {
  // A stuck thread may hold the lock of stdout, or of any file that fflush(nullptr) would visit.
  if (ftrylockfile(stdout) != 0) return;
  std::cout.flush();
  std::fflush(stdout);
  funlockfile(stdout);
}

void print_failure(const std::string& program_name, const std::string& message) {
  flush_output();
  const std::string line = program_name + ": " + message + "\n";
  for (size_t done = 0; done < line.size();) {
    const ssize_t count = write(STDERR_FILENO, &line[done], line.size() - done);
    if (count < 0 && errno != EINTR) return;
    done += std::max<ssize_t>(count, 0);
  }
}

void exit_now() {
  flush_output();
  // The program's other files get a moment, on a thread that may be left stuck.
  std::thread([] {
    std::fflush(nullptr);
    std::_Exit(1);
  }).detach();
  std::this_thread::sleep_for(std::chrono::milliseconds(500));
  std::_Exit(1);
}

}  // namespace tessera::detail
