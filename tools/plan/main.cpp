// tessera-plan: dry-runs a training step of a model on the sensible meshes, and ranks those that
// fit.

#include <algorithm>
#include <cctype>
#include <cstdio>
#include <cstring>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "tools/common/command_line.h"
#include "tools/plan/automatic.h"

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
    parser.add_real("--memory", memory,
                    "The bytes that a rank may hold, such as 70e9; by default the hardware's");
    parser.add_switch("--auto", searches,
                      "Search for a plan too, and show it beside the hand plans or for --mesh");
    parser.add_path("--plan", plan,
                    "With --auto: keep the plan in this file, for tessera-train --plan");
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
    check_memory_flag(parser, memory);
    if (!plan.empty() && !searches) throw Error("--plan keeps a searched plan; add --auto");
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
  double memory = 0;
  bool searches = false;
  std::string plan;
  Constraints given;
  bool json = false;
  bool float32 = false;
  int64_t top = 10;
};

/// Up to so many blocks times micro-batches, a step without stages is dry-run whole.
constexpr int64_t kMostBlocksRun = 4096;

double gigabytes(int64_t bytes) { return static_cast<double>(bytes) / 1e9; }

std::string as_shell_word(const std::string& text) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::strchr("_./-", c) != nullptr;
  };
  if (std::ranges::all_of(text, is_plain)) return text;
  std::string word = "'";
  for (const char c : text) word += c == '\'' ? "'\\''" : std::string(1, c);
  return word + "'";
}

std::string flags_for(const PlannedJob& job, const Candidate& candidate, const Flags& flags) {
  return job.flags_for(candidate) +
         (candidate.searched ? " --plan " + as_shell_word(flags.plan.empty() ? "FILE" : flags.plan)
                             : "");
}

nlohmann::ordered_json as_json(const PlannedJob& job, const Candidate& candidate,
                               const Flags& flags, double seconds, int64_t peak_bytes) {
  nlohmann::ordered_json object = {{"step_seconds", seconds},
                                   {"peak_bytes", peak_bytes},
                                   {"fits", peak_bytes <= job.hardware.memory_bytes},
                                   {"flags", flags_for(job, candidate, flags)}};
  if (candidate.searched)
    object["plan"] = nlohmann::ordered_json::parse(to_json(*candidate.searched));
  return object;
}

/// The quickest few that fit, and with them the searched one.
void print_ranking(const PlannedJob& job, const Flags& flags, std::vector<Outcome> outcomes) {
  const size_t tried = outcomes.size();
  std::ranges::stable_sort(outcomes, [&](const Outcome& a, const Outcome& b) {
    return is_better(job, a.estimate, b.estimate);
  });
  const Outcome first = outcomes[0];
  std::erase_if(outcomes, [&](const Outcome& outcome) {
    return outcome.estimate.peak_bytes() > job.hardware.memory_bytes;
  });
  if (outcomes.empty()) {
    throw Error(
        fmt::format("no mesh fits in {:.3g} GB: the smallest, {}, needs {:.3g} GB; use more "
                    "--ranks, or a smaller --batch or --length",
                    gigabytes(job.hardware.memory_bytes), first.candidate.mesh_text(),
                    gigabytes(first.estimate.peak_bytes())));
  }
  const size_t fitting = outcomes.size();
  int64_t place = 0;
  std::erase_if(outcomes, [&](const Outcome& outcome) {
    return ++place > flags.top && !outcome.candidate.searched;
  });
  if (flags.json) {
    nlohmann::ordered_json list;
    for (const auto& [candidate, estimate] : outcomes)
      list.push_back(as_json(job, candidate, flags, estimate.seconds, estimate.peak_bytes()));
    return print_now(list.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n");
  }
  print_now(
      fmt::format("{} of {} meshes fit in {:.3g} GB. Times are estimates.\n\n{:>10} {:>10} {:>9} "
                  "{:>10}  flags\n",
                  fitting, tried, gigabytes(job.hardware.memory_bytes), "step (s)", "tokens/s",
                  "waiting", "peak (GB)"));
  std::string searched;
  for (const auto& [candidate, estimate] : outcomes) {
    print_now(fmt::format("{:>10.4g} {:>10.3g} {:>8.0f}% {:>10.3g}  {}\n", estimate.seconds,
                          static_cast<double>(job.batch * job.length) / estimate.seconds,
                          100 * estimate.waiting_share(), gigabytes(estimate.peak_bytes()),
                          flags_for(job, candidate, flags)));
    if (candidate.searched) searched = "\n" + to_string(*candidate.searched);
  }
  print_now(searched);
}

Outcome kept(Outcome searched, const Flags& flags) {
  if (!flags.plan.empty()) save_plan(*searched.candidate.searched, flags.plan);
  return searched;
}

void rank_meshes(const PlannedJob& job, const Flags& flags) {
  std::vector<Outcome> outcomes = search_meshes(job, flags.given);
  std::optional<Outcome> searched;
  try {
    if (flags.searches) searched = search_automatically(job, flags.given, outcomes);
  } catch (const Error& error) {
    if (outcomes.empty()) throw;
    fmt::print(stderr, "tessera-plan: only hand plans follow, since {}\n", error.what());
  }
  if (searched) outcomes.push_back(kept(*searched, flags));
  if (outcomes.empty()) {
    throw Error(
        fmt::format("{} rows of {} tokens cannot keep {} ranks busy; raise --batch or --length, "
                    "give fewer --micro-batches, or name a --mesh",
                    job.batch, job.length, job.ranks));
  }
  print_ranking(job, flags, outcomes);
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

void report_on(const PlannedJob& job, const Candidate& candidate, const Flags& flags) {
  const auto print = [&](double seconds, int64_t peak_bytes, const std::string& text) {
    print_now(flags.json ? as_json(job, candidate, flags, seconds, peak_bytes)
                                   .dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) +
                               "\n"
                         : flags_for(job, candidate, flags) + "\n" + text +
                               (candidate.searched ? "\n" + to_string(*candidate.searched) : ""));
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
  Hardware hardware = load_hardware(flags.hardware);
  if (flags.memory > 0) hardware.memory_bytes = static_cast<int64_t>(flags.memory);
  if (flags.prints_hardware) return print_now(to_json(hardware));
  if (flags.config.empty() || flags.ranks == 0) {
    throw Error(
        "give a config and the size of the world, as in: tessera-plan config.json --ranks 64");
  }
  const PlannedJob job(flags.config, hardware, flags.ranks, flags.batch, flags.length,
                       !flags.float32);
  std::optional<Candidate> chosen;
  if (!flags.mesh.empty()) {
    chosen = flags.searches
                 ? kept(search_automatically(job, flags.given, flags.mesh), flags).candidate
                 : job.parse_candidate(flags.mesh, flags.given.micro_batches, flags.given.flags);
  }
  if (!flags.json) {
    print_now(fmt::format("{} weights on {} ranks, in batches of {}x{}\n", job.weights, job.ranks,
                          job.batch, job.length));
    if (job.config.experts.count > 0)
      print_now("Every expert is taken to get equally many tokens.\n");
  }
  chosen ? report_on(job, *chosen, flags) : rank_meshes(job, flags);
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
