// tessera-checkpoint-kills KILLS [LAUNCHER...]: starts a job that saves in a loop, simulated or
// under the launcher, and kills it at a random moment. The folder must then hold one whole step,
// no earlier than the last that the job reported as saved, and whole older ones.

#include <csignal>
#include <cstdio>
#include <iostream>
#include <random>
#include <thread>

#include <sys/wait.h>
#include <unistd.h>

#include "tessera/checkpoint/checkpoint.h"
#include "tessera/collectives/simulate.h"
#include "tessera/launch/launch.h"
#include "tessera/ops/ops.h"

#include "tests/support/files.h"

namespace {

using namespace tessera;
namespace fs = std::filesystem;

constexpr int kKept = 2;

/// Every element, and the text, is the number of the step.
struct Counter {
  Counter(const World& world, int cut)
      : mesh(world, {-1}),
        sharded(zeros({301, 200}, mesh, {Shard(cut)})),
        replicated(zeros({99}, mesh)) {
    state.add("sharded", sharded);
    state.add("replicated", replicated);
    state.add("step", step);
    state.add("text", text);
  }

  DeviceMesh mesh;
  DTensor sharded;
  DTensor replicated;
  int64_t step = 0;
  std::string text;
  CheckpointState state;
};

void require(bool holds, const std::string& otherwise) {
  if (!holds) throw Error(otherwise);
}

/// Rank 0 prints each saved step, with the process id of a rank to kill.
void save_forever(World& world, const std::string& dir) {
  const Tensor own = Tensor::from<int64_t>({getpid()});
  const auto processes = world.communicator().all_gather(own).wait().to_vector<int64_t>();
  Counter counter(world, 0);
  if (fs::exists(dir + "/index.json")) load_checkpoint(world, dir, counter.state);
  const auto advance = [&] {
    counter.text = std::to_string(++counter.step);
    counter.sharded += 1;
    counter.replicated += 1;
  };
  advance();
  while (true) {
    const int64_t step = counter.step;
    PendingSave pending = save_checkpoint_async(world, dir, counter.state, {.keep = kKept});
    advance();
    pending.wait();
    // One write, which a kill cannot cut in two. It fails once nobody listens.
    const std::string line =
        std::to_string(step) + " " + std::to_string(processes[step % world.size()]) + "\n";
    if (world.rank() == 0) require(write(STDOUT_FILENO, line.data(), line.size()) > 0, "no reader");
  }
}

/// Returns the last step that the job reported.
int64_t run_and_kill(std::vector<std::string> command, std::mt19937& dice) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  int ends[2];
  require(pipe(ends) == 0, "cannot make a pipe");
  const pid_t child = fork();
  require(child >= 0, "cannot start the job");
  if (child == 0) {
    dup2(ends[1], STDOUT_FILENO);
    close(ends[0]);
    execvp(arguments[0], arguments.data());
    _exit(127);
  }
  close(ends[1]);
  FILE* reports = fdopen(ends[0], "r");
  long step = 0;
  int victim = 0;
  require(std::fscanf(reports, "%ld %d", &step, &victim) == 2 && victim > 1, "nothing was saved");
  std::this_thread::sleep_for(std::chrono::microseconds(dice() % 50'000));
  require(kill(victim, SIGKILL) == 0, "the job ended by itself");
  // A launcher's closing messages are skipped.
  for (char line[256]; std::fgets(line, sizeof line, reports) != nullptr;) {
    if (long next = 0; std::sscanf(line, "%ld %d", &next, &victim) == 2) step = next;
  }
  std::fclose(reports);
  waitpid(child, nullptr, 0);
  return step;
}

void check_whole(World& world, const std::string& dir, int64_t reported) {
  Counter counter(world, 1);
  load_checkpoint(world, dir, counter.state);
  require(counter.step >= reported, "step " + std::to_string(reported) + " was lost");
  require(counter.text == std::to_string(counter.step), "the text is of another step");
  for (const DTensor& x : {counter.sharded, counter.replicated}) {
    require(x.to_vector<int64_t>() == std::vector<int64_t>(x.numel(), counter.step),
            "a tensor is of another step");
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv, argv + argc);
  require(argc > 1, "usage: tessera-checkpoint-kills KILLS [LAUNCHER...]");
  if (words[1] == "--job" || words[1] == "--simulated-job") {
    const auto job = [&](World& world) { save_forever(world, words.at(2)); };
    if (words[1] == "--job") return launch(argc, argv, job);
    simulate(3, job);
  }
  const testing::TemporaryFolder folder;
  // For what the killed jobs leave behind, such as their flight records.
  const testing::TemporaryFolder litter;
  setenv("TMPDIR", litter.path().c_str(), 1);
  std::vector<std::string> command(words.begin() + 2, words.end());
  command.insert(command.end(), {words[0], argc > 2 ? "--job" : "--simulated-job", folder.path()});
  std::mt19937 dice(1);
  int unfinished = 0;
  for (int left = std::stoi(words[1]); left > 0; --left) {
    const int64_t reported = run_and_kill(command, dice);
    unfinished += std::distance(fs::directory_iterator(folder.path()), {}) > 1 + kKept;
    const std::vector<std::string> kept = kept_checkpoints(folder.path());
    require(std::ssize(kept) >= std::min<int64_t>(reported, kKept), "an older checkpoint was lost");
    simulate(2, [&](World& world) {
      for (const std::string& dir : kept) check_whole(world, dir, dir == kept[0] ? reported : 0);
    });
  }
  std::cout << words[1] << " kills lost nothing; " << unfinished << " left a spare data folder\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
