// tessera-plan: dry-runs a training step of a model on the sensible meshes, and ranks those that
// fit.

#include <algorithm>
#include <cstdio>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "tools/common/command_line.h"
#include "tools/plan/search.h"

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
    parser.add_number("--micro-batches", given.micro_batches,
                      "The parts in which a step's rows pass through the model", 1, 1 << 16);
    given.flags.add_to(parser);
    parser.add_switch("--json", json, "Print an object for --mesh, or else a list of them");
    parser.add_switch("--float32", float32, "Compute in float32, not in bfloat16");
    // So that a line of the ranking can be pasted.
    parser.add_switch("--bfloat16", ignored, "Compute in bfloat16, which is the default",
                      "--float32");
    parser.add_switch("--sequence-parallel", ignored,
                      "Cut the sequence in norms along tp, as is always done");
    parser.add_number("--top", top, "How many meshes to list", 1, 1000);
  }

  void complete(const FlagParser& parser) {
    given.flags.complete(parser);
    given.fixes_schedule = parser.was_given("--schedule");
    given.fixes_stages_per_rank = parser.was_given("--stages-per-rank");
  }

  bool ignored = false;
  std::string config;
  int64_t ranks = 0;
  int64_t batch = 0;
  int64_t length = 0;
  std::string hardware = "h100";
  bool prints_hardware = false;
  std::string mesh;
  Constraints given;
  bool json = false;
  bool float32 = false;
  int64_t top = 10;
};

/// Up to so many blocks times micro-batches, a step without stages is dry-run whole.
constexpr int64_t kMostBlocksRun = 4096;

double gigabytes(int64_t bytes) { return static_cast<double>(bytes) / 1e9; }

nlohmann::ordered_json as_json(const PlannedJob& job, const Candidate& candidate, double seconds,
                               int64_t peak_bytes) {
  return {{"step_seconds", seconds},
          {"peak_bytes", peak_bytes},
          {"fits", peak_bytes <= job.hardware.memory_bytes},
          {"flags", job.flags_for(candidate)}};
}

void rank_meshes(const PlannedJob& job, const Flags& flags) {
  std::vector<Outcome> outcomes = search_meshes(job, flags.given);
  const size_t tried = outcomes.size();
  const Outcome smallest =
      *std::ranges::min_element(outcomes, [](const Outcome& a, const Outcome& b) {
        return a.estimate.peak_bytes() < b.estimate.peak_bytes();
      });
  std::erase_if(outcomes, [&](const Outcome& outcome) {
    return outcome.estimate.peak_bytes() > job.hardware.memory_bytes;
  });
  if (outcomes.empty()) {
    throw Error(
        fmt::format("no mesh fits in {:.3g} GB: the smallest, {}, needs {:.3g} GB; use more "
                    "--ranks, or a smaller --batch or --length",
                    gigabytes(job.hardware.memory_bytes), smallest.candidate.mesh_text(),
                    gigabytes(smallest.estimate.peak_bytes())));
  }
  std::ranges::stable_sort(outcomes, [](const Outcome& a, const Outcome& b) {
    return a.estimate.seconds < b.estimate.seconds;
  });
  const size_t fitting = outcomes.size();
  outcomes.resize(std::min<size_t>(fitting, flags.top));
  if (flags.json) {
    nlohmann::ordered_json list;
    for (const auto& [candidate, estimate] : outcomes)
      list.push_back(as_json(job, candidate, estimate.seconds, estimate.peak_bytes()));
    return print_now(list.dump(2) + "\n");
  }
  print_now(
      fmt::format("{} of {} meshes fit in {:.3g} GB. Times are estimates.\n\n{:>10} {:>10} {:>9} "
                  "{:>10}  flags\n",
                  fitting, tried, gigabytes(job.hardware.memory_bytes), "step (s)", "tokens/s",
                  "waiting", "peak (GB)"));
  for (const auto& [candidate, estimate] : outcomes) {
    print_now(fmt::format("{:>10.4g} {:>10.3g} {:>8.0f}% {:>10.3g}  {}\n", estimate.seconds,
                          static_cast<double>(job.batch * job.length) / estimate.seconds,
                          100 * estimate.waiting_share(), gigabytes(estimate.peak_bytes()),
                          job.flags_for(candidate)));
  }
}

std::string by_stage(const PlannedJob& job, const Estimate& estimate) {
  std::string text = fmt::format(
      "One step: about {:.4g} s, of which {:.0f}% waiting\nPeak memory: {:.3g} GB of {:.3g} "
      "GB{}\n\n{:>8} {:>7} {:>14} {:>10}\n",
      estimate.seconds, 100 * estimate.waiting_share(), gigabytes(estimate.peak_bytes()),
      gigabytes(job.hardware.memory_bytes),
      estimate.peak_bytes() <= job.hardware.memory_bytes ? "" : ", which does not fit", "along pp",
      "blocks", "computing (s)", "peak (GB)");
  int position = 0;
  for (const Estimate::Rank& rank : estimate.ranks) {
    text += fmt::format("{:>8} {:>7} {:>14.4g} {:>10.3g}\n", position++, rank.blocks,
                        rank.computing_seconds, gigabytes(rank.peak_bytes));
  }
  return text;
}

void report_on(const PlannedJob& job, const Candidate& candidate, bool json) {
  const auto print = [&](double seconds, int64_t peak_bytes, const std::string& text) {
    print_now(json ? as_json(job, candidate, seconds, peak_bytes).dump() + "\n"
                   : job.flags_for(candidate) + "\n" + text);
  };
  if (candidate.pp > 1 || candidate.micro_batches * job.config.layers > kMostBlocksRun) {
    const Estimate estimate = Estimator(job).estimate(candidate, StepSample(job, candidate));
    return print(estimate.seconds, estimate.peak_bytes(), by_stage(job, estimate));
  }
  const DryRunReport report =
      dry_run(static_cast<int>(job.ranks), [&](World& world) { job.train(world, candidate); },
              {.hardware = job.hardware});
  print(report.step.seconds(), report.peak.total(), to_string(report));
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
                         : std::optional(job.parse_candidate(flags.mesh, flags.given.micro_batches,
                                                             flags.given.flags));
  if (!flags.json) {
    print_now(fmt::format("{} weights on {} ranks, in batches of {}x{}\n", job.weights, job.ranks,
                          job.batch, job.length));
    if (job.config.experts.count > 0)
      print_now("Every expert is taken to get equally many tokens.\n");
  }
  chosen ? report_on(job, *chosen, flags.json) : rank_meshes(job, flags);
}

}  // namespace

int main(int argc, char** argv) {
  Flags flags;
  FlagParser parser(
      "Dry-runs an AdamW step of a model on meshes of pp, dp, fsdp, ep, cp and tp, and ranks those "
      "that fit.");
  flags.add_to(parser);
  try {
    if (const std::optional<std::string> help = parser.parse(argc, argv)) {
      print_now(*help);
    } else {
      flags.complete(parser);
      plan(flags);
    }
    return 0;
  } catch (const std::exception& error) {
    fmt::print(stderr, "tessera-plan: {}\n", error.what());
    return 1;
  }
}
