#pragma once

#include <csignal>
#include <optional>
#include <string>
#include <vector>

#include <sys/types.h>

#include "tessera/base/error.h"

namespace tessera::run {

/// Blocks the signals that are passed on, and SIGCHLD, so that they can be taken one at a time.
/// Those that this process was started ignoring, as by nohup, stay ignored.
class SignalQueue {
 public:
  SignalQueue();

  /// The next one, or 0 after `seconds`.
  int take(double seconds) const;
  const sigset_t& mask_before() const { return before_; }

 private:
  sigset_t taken_{};
  sigset_t before_{};
};

/// The command's first word names nothing that can be run.
class CannotExecute : public Error {
 public:
  CannotExecute(const std::string& program, int error);

  /// As a shell would give.
  int status;
};

/// The launcher, in a process group of its own, so that a signal to this one's group reaches it
/// only once and as it is passed on. It gets SIGTERM if this process dies.
class JobProcess {
 public:
  JobProcess(std::vector<std::string> command, const SignalQueue& signals);
  JobProcess(const JobProcess&) = delete;
  JobProcess& operator=(const JobProcess&) = delete;

  void send(int signal) const;
  /// Its status once it has ended, with 128 + N for the signal N. After a failure, whatever is
  /// left in its group is killed, or two jobs might save into one folder.
  std::optional<int> reap() const;

 private:
  pid_t id_;
};

}  // namespace tessera::run
