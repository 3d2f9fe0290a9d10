// tessera-run: runs a job, passes signals on to it, and starts it again when it fails.

#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <system_error>

#include "tessera/base/detail/format.h"
#include "tessera/collectives/detail/ending.h"
#include "tessera/launch/stop_requests.h"

#include "tools/run/job_end.h"
#include "tools/run/job_process.h"
#include "tools/run/options.h"
#include "tools/run/restart_policy.h"

namespace tessera::run {
namespace {

namespace fs = std::filesystem;
using detail::text;
using Clock = std::chrono::steady_clock;

void say(const std::string& line) { detail::print_failure("tessera-run", line); }

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

bool is_stop_request(int signal) { return signal == SIGTERM || signal == SIGUSR1; }

bool asks_to_end(int signal) {
  return is_stop_request(signal) || signal == SIGINT || signal == SIGHUP || signal == SIGQUIT;
}

/// Where the job keeps its flight records: the user's folder, or else a temporary one.
class RecordFolder {
 public:
  RecordFolder() {
    constexpr const char* kSetting = "TESSERA_FLIGHT_DIR";
    const char* given = std::getenv(kSetting);
    is_temporary_ = given == nullptr || *given == '\0';
    std::error_code error;
    if (is_temporary_) {
      const char* parent = std::getenv("TMPDIR");
      path_ = fs::absolute(parent && *parent != '\0' ? parent : "/tmp") / "tessera-flight-XXXXXX";
      if (mkdtemp(path_.data()) == nullptr) error = {errno, std::generic_category()};
    } else {
      // The ranks may start in another folder.
      path_ = fs::absolute(given);
      fs::create_directories(path_, error);
    }
    if (error) {
      detail::fail(
          "cannot make {} for the flight records: {}; set {} to a folder that can be "
          "written",
          path_, error.message(), kSetting);
    }
    setenv(kSetting, path_.c_str(), 1);
  }
  RecordFolder(const RecordFolder&) = delete;
  RecordFolder& operator=(const RecordFolder&) = delete;
  ~RecordFolder() {
    if (std::error_code ignored; is_temporary_) fs::remove_all(path_, ignored);
  }

  const std::string& path() const { return path_; }

  void keep_if_used() {
    if (std::error_code ignored; fs::is_empty(path_, ignored)) return;
    is_temporary_ = false;
    say(text("the flight records are in {}, for tessera-diagnose", path_));
  }

 private:
  std::string path_;
  bool is_temporary_;
};

class Supervisor {
 public:
  explicit Supervisor(const Options& options) : options_(options), policy_(options) {}

  int run() {
    while (true) {
      const JobRecords records(folder_.path());
      const Clock::time_point start = Clock::now();
      const int status = run_once(records);
      if (status == 0) return 0;
      const JobEnd end = records.examine(status);
      if (end.kind == JobEnd::Kind::stopped) return stop();
      if (was_stopped_at_start(end)) {
        say("the job has ended on request without saving; no flight record here shows that it had "
            "begun");
        return preemption::kStoppedStatus;
      }
      say(describe(end));
      if (ending_signal_ != 0) return give_up("not starting it again, after a signal to end", end);
      const RestartPolicy::Decision decision = policy_.after(end, seconds_since(start));
      if (!decision.starts_again) return give_up(decision.reason, end);
      say(decision.reason);
      pause(decision.pause);
      if (is_stop_request(ending_signal_)) return stop();
      if (ending_signal_ != 0) return 128 + ending_signal_;
    }
  }

 private:
  int run_once(const JobRecords& records) {
    const JobProcess job(options_.command_for(policy_.ranks()), signals_);
    // A launcher drops a request that comes before it has ranks, so that one is sent again.
    bool owes_request = false;
    while (true) {
      if (const std::optional<int> status = job.reap()) return *status;
      const int signal = signals_.take(owes_request ? 0.2 : 3600);
      if (asks_to_end(signal)) ending_signal_ = signal;
      owes_request = owes_request || is_stop_request(signal);
      if (owes_request && records.takes_stop_requests()) {
        // After SIGTERM, mpirun would kill the ranks before they have saved.
        job.send(SIGUSR1);
        owes_request = false;
        if (is_stop_request(signal)) continue;
      }
      if (signal != 0 && signal != SIGCHLD) job.send(signal);
      if (signal == SIGTSTP) std::raise(SIGSTOP);
    }
  }

  /// A signal to end cuts it short.
  void pause(double seconds) {
    const Clock::time_point start = Clock::now();
    for (int signal = -1; ending_signal_ == 0 && (signal != 0 || seconds_since(start) < seconds);) {
      signal = signals_.take(seconds - seconds_since(start));
      if (asks_to_end(signal)) ending_signal_ = signal;
      if (signal == SIGTSTP) std::raise(SIGSTOP);
    }
  }

  std::string describe(const JobEnd& end) const {
    const int ranks = policy_.ranks();
    return text("the job{} {}{} with the status {}: {}",
                ranks == 0 ? "" : text(" of {} rank{}", ranks, ranks == 1 ? "" : "s"),
                end.kind == JobEnd::Kind::refused ? "was refused" : "failed",
                end.steps < 0 ? "" : text(" at step {}", end.steps + 1), end.status, end.cause);
  }

  /// Ranks that have no handler yet die of a request, but have nothing to lose. After SIGTERM, Open
  /// MPI's own status is 1.
  bool was_stopped_at_start(const JobEnd& end) const {
    return is_stop_request(ending_signal_) && !end.has_begun && end.kind != JobEnd::Kind::refused &&
           (end.status == 1 || end.status > 128);
  }

  static int stop() {
    say("the job has stopped on request; the same command goes on with it");
    return preemption::kStoppedStatus;
  }

  int give_up(const std::string& reason, const JobEnd& end) {
    say(reason);
    folder_.keep_if_used();
    return end.status;
  }

  const Options& options_;
  SignalQueue signals_;
  RecordFolder folder_;
  RestartPolicy policy_;
  int ending_signal_ = 0;
};

}  // namespace
}  // namespace tessera::run

int main(int argc, char** argv) {
  using namespace tessera::run;
  try {
    const std::optional<Options> options = parse_options({argv + 1, argv + argc});
    if (options) return Supervisor(*options).run();
    fmt::print("{}", kUsage);
    return 0;
  } catch (const CannotExecute& error) {
    say(error.what());
    return error.status;
  } catch (const std::exception& error) {
    say(error.what());
    return 1;
  }
}
