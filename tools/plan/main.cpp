// tessera-plan: dry-runs a training step of a model on the sensible meshes, and ranks those that
// fit.

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <mutex>
#include <thread>

#include <fmt/core.h>
#include <unistd.h>

#include "tessera/base/rank_context.h"

#include "tools/common/command_line.h"
#include "tools/plan/planning.h"

namespace {

using namespace tessera;
using namespace tessera::tools;

struct Flags {
  void add_to(FlagParser& parser) {
    parser.add_text("CONFIG", config,
                    "A Hugging Face config.json of a language model, or its folder");
    parser.add_number("--ranks", ranks, "The size of the world", 1, kMaxDryRunRanks);
    parser.add_number("--batch", batch,
                      "Rows in a step, over all ranks; by default one for each rank", 1, 1 << 24);
    parser.add_number("--length", length,
                      "Tokens in a row; by default the model's context, up to 4096", 1, 1 << 22);
    parser.add_text("--hardware", hardware, "A JSON file, or h100, h200, a100 or cpu");
    parser.add_switch("--print-hardware", prints_hardware,
                      "Print that hardware as such a file, and end");
    parser.add_text("--mesh", mesh, "Report in full on this one mesh, such as fsdp=64,tp=8");
    parser.add_switch("--recompute", recompute,
                      "Keep only each block's input; else tried where memory is short");
    parser.add_switch("--float32", float32, "Compute in float32, not in bfloat16");
    // So that a line of the ranking can be pasted.
    parser.add_switch("--bfloat16", ignored, "Compute in bfloat16, which is the default",
                      "--float32");
    parser.add_switch("--sequence-parallel", ignored,
                      "Cut the sequence in norms along tp, as is always done");
    parser.add_number("--top", top, "How many meshes to list", 1, 1000);
  }

  bool ignored = false;
  std::string config;
  int64_t ranks = 0;
  int64_t batch = 0;
  int64_t length = 0;
  std::string hardware = "h100";
  bool prints_hardware = false;
  std::string mesh;
  bool recompute = false;
  bool float32 = false;
  int64_t top = 10;
};

struct Outcome {
  Candidate candidate;
  DryRunReport report;
};

std::vector<Outcome> try_all(const PlannedJob& job, const std::vector<Candidate>& candidates) {
  std::vector<Outcome> outcomes(candidates.size());
  std::atomic<size_t> next = 0;
  std::mutex mutex;
  size_t done = 0;
  std::exception_ptr failure;
  const bool on_terminal = isatty(STDERR_FILENO) != 0;
  const auto work = [&] {
    for (size_t i = next++; i < candidates.size(); i = next++) {
      try {
        Outcome outcome{candidates[i], job.dry_run(candidates[i])};
        if (!outcome.report.fits() && !outcome.candidate.recompute) {
          outcome.candidate.recompute = true;
          outcome.report = job.dry_run(outcome.candidate);
        }
        const std::lock_guard lock(mutex);
        fmt::print(stderr, "{}[{}/{}] {}{}", on_terminal ? "\r\033[K" : "", ++done,
                   candidates.size(), candidates[i].mesh_text(), on_terminal ? "" : "\n");
        outcomes[i] = std::move(outcome);
      } catch (const std::exception&) {
        const std::lock_guard lock(mutex);
        failure = std::current_exception();
        next = candidates.size();
      }
    }
  };
  std::vector<std::thread> threads(std::min(available_cores(), 8));
  for (std::thread& thread : threads) thread = std::thread(work);
  for (std::thread& thread : threads) thread.join();
  if (on_terminal) fmt::print(stderr, "\r\033[K");
  if (failure) std::rethrow_exception(failure);
  return outcomes;
}

double gigabytes(int64_t bytes) { return static_cast<double>(bytes) / 1e9; }

void rank_meshes(const PlannedJob& job, const Flags& flags) {
  std::vector<Outcome> outcomes = try_all(job, job.sensible_candidates(flags.recompute));
  const size_t tried = outcomes.size();
  const Outcome smallest =
      *std::ranges::min_element(outcomes, [](const Outcome& a, const Outcome& b) {
        return a.report.peak.total() < b.report.peak.total();
      });
  std::erase_if(outcomes, [](const Outcome& outcome) { return !outcome.report.fits(); });
  if (outcomes.empty()) {
    throw Error(
        fmt::format("no mesh fits in {:.3g} GB: the smallest, {}, needs {:.3g} GB; use more "
                    "--ranks, or a smaller --batch or --length",
                    gigabytes(job.hardware.memory_bytes), smallest.candidate.mesh_text(),
                    gigabytes(smallest.report.peak.total())));
  }
  std::ranges::stable_sort(outcomes, [](const Outcome& a, const Outcome& b) {
    return a.report.step.seconds() < b.report.step.seconds();
  });
  print_now(
      fmt::format("{} of {} meshes fit in {:.3g} GB. Times are estimates.\n\n{:>10} {:>10} {:>9} "
                  "{:>10}  flags\n",
                  outcomes.size(), tried, gigabytes(job.hardware.memory_bytes), "step (s)",
                  "tokens/s", "waiting", "peak (GB)"));
  outcomes.resize(std::min<size_t>(outcomes.size(), flags.top));
  for (const auto& [candidate, report] : outcomes) {
    const double seconds = report.step.seconds();
    print_now(fmt::format("{:>10.4g} {:>10.3g} {:>8.0f}% {:>10.3g}  {}\n", seconds,
                          static_cast<double>(job.batch * job.length) / seconds,
                          100 * report.step.waiting_seconds / seconds,
                          gigabytes(report.peak.total()), job.flags_for(candidate)));
  }
}

void plan(const Flags& flags) {
  const Hardware hardware = load_hardware(flags.hardware);
  if (flags.prints_hardware) return print_now(to_json(hardware));
  if (flags.config.empty() || flags.ranks == 0) {
    throw Error(
        "give a config and the size of the world, as in: tessera-plan config.json --ranks 64");
  }
  const PlannedJob job(flags.config, hardware, flags.ranks, flags.batch, flags.length,
                       !flags.float32);
  const std::optional<Candidate> chosen =
      flags.mesh.empty() ? std::nullopt
                         : std::optional(job.parse_candidate(flags.mesh, flags.recompute));
  print_now(fmt::format("{} weights on {} ranks, in batches of {}x{}\n", job.weights, job.ranks,
                        job.batch, job.length));
  if (!chosen) return rank_meshes(job, flags);
  print_now(job.flags_for(*chosen) + "\n" + to_string(job.dry_run(*chosen)));
}

}  // namespace

int main(int argc, char** argv) {
  Flags flags;
  FlagParser parser(
      "Dry-runs an AdamW step of a model on meshes of dp, fsdp, cp and tp, and ranks those that "
      "fit.");
  flags.add_to(parser);
  try {
    if (const std::optional<std::string> help = parser.parse(argc, argv)) {
      print_now(*help);
    } else {
      plan(flags);
    }
    return 0;
  } catch (const std::exception& error) {
    fmt::print(stderr, "tessera-plan: {}\n", error.what());
    return 1;
  }
}
