#include "tools/run/job_process.h"

#include <cerrno>
#include <chrono>
#include <cmath>
#include <system_error>
#include <thread>

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tessera/base/detail/format.h"

namespace tessera::run {
namespace {

std::string reason(int error) { return std::generic_category().message(error); }

/// In the child. It returns only if the command cannot be run.
void become_job(std::vector<std::string>& command, pid_t parent, const sigset_t& mask) {
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  if (getppid() != parent) _exit(1);
  // Outside the terminal's group, reading from it would suspend the job.
  if (isatty(STDIN_FILENO) != 0) dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  sigprocmask(SIG_SETMASK, &mask, nullptr);
  std::vector<char*> words;
  words.reserve(command.size() + 1);
  for (std::string& word : command) words.push_back(word.data());
  words.push_back(nullptr);
  execvp(words[0], words.data());
}

/// A launcher may end before the ranks that it has killed. If it was killed itself, they even train
/// on for a moment, and may still save. They have become this process's children, so it waits for
/// them, but not for one that stays for good.
void await_orphans(std::chrono::seconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  for (pid_t ended = 0; (ended = waitpid(-1, nullptr, WNOHANG)) >= 0;) {
    if (ended > 0) continue;
    if (std::chrono::steady_clock::now() >= deadline) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

}  // namespace

SignalQueue::SignalQueue() {
  sigemptyset(&taken_);
  // If it were ignored, the job's status would be lost.
  std::signal(SIGCHLD, SIG_DFL);
  for (const int signal :
       {SIGCHLD, SIGTERM, SIGUSR1, SIGUSR2, SIGINT, SIGHUP, SIGQUIT, SIGTSTP, SIGCONT}) {
    struct sigaction now {};
    sigaction(signal, nullptr, &now);
    if (now.sa_handler != SIG_IGN) sigaddset(&taken_, signal);
  }
  sigprocmask(SIG_BLOCK, &taken_, &before_);
}

int SignalQueue::take(double seconds) const {
  double whole = 0;
  const double fraction = std::modf(std::max(seconds, 0.0), &whole);
  const timespec patience{static_cast<time_t>(whole), static_cast<long>(fraction * 1e9)};
  return std::max(sigtimedwait(&taken_, nullptr, &patience), 0);
}

CannotExecute::CannotExecute(const std::string& program, int error)
    : Error(detail::text("cannot run \"{}\": {}; give the program and each argument as a word of "
                         "its own, after --",
                         program, reason(error))),
      status(error == ENOENT ? 127 : 126) {}

JobProcess::JobProcess(std::vector<std::string> command, const SignalQueue& signals) {
  // The pipe closes unwritten when the command takes the child's place.
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) detail::fail("cannot make a pipe: {}", reason(errno));
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  const pid_t parent = getpid();
  id_ = fork();
  if (id_ < 0) detail::fail("cannot start a process: {}", reason(errno));
  int error = 0;
  if (id_ == 0) {
    become_job(command, parent, signals.mask_before());
    error = errno;
    _exit(write(ends[1], &error, sizeof error) > 0 ? 127 : 126);
  }
  close(ends[1]);
  const ssize_t count = read(ends[0], &error, sizeof error);
  close(ends[0]);
  if (count <= 0) return;
  waitpid(id_, nullptr, 0);
  throw CannotExecute(command[0], error);
}

void JobProcess::send(int signal) const { kill(id_, signal); }

std::optional<int> JobProcess::reap() const {
  siginfo_t info{};
  // Until it is reaped, no other group can have its id.
  if (waitid(P_PID, id_, &info, WEXITED | WNOHANG | WNOWAIT) != 0) {
    detail::fail("cannot wait for the job: {}", reason(errno));
  }
  if (info.si_pid == 0) return std::nullopt;
  const int status = info.si_code == CLD_EXITED ? info.si_status : 128 + info.si_status;
  if (status != 0) kill(-id_, SIGKILL);
  waitpid(id_, nullptr, 0);
  await_orphans(std::chrono::seconds(status == 0 ? 0 : info.si_code == CLD_EXITED ? 2 : 10));
  return status;
}

}  // namespace tessera::run
