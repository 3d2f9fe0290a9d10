#include "tools/common/parallel_flags.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "tessera/base/detail/format.h"
#include "tessera/mesh/detail/mesh_dims.h"
#include "tessera/pipeline/schedule.h"

#include "tools/common/command_line.h"

namespace tessera::tools {

using detail::fail;

std::vector<MeshDim> parse_mesh_flag(const std::string& text,
                                     const std::vector<std::string>& names) {
  std::vector<MeshDim> dims = parse_mesh_dims(text);
  for (const MeshDim& dim : dims) {
    if (std::ranges::count(names, dim.name) > 0) continue;
    fail("--mesh: there is no dim \"{}\"; use {} and {}", dim.name,
         detail::join(std::vector(names.begin(), names.end() - 1)), names.back());
  }
  return dims;
}

int simulated_ranks_for(const std::string& text, const std::vector<MeshDim>& dims) {
  if (find_launcher() || std::getenv("TESSERA_DRY_RUN") != nullptr) return 0;
  double ranks = 1;
  for (const MeshDim& dim : dims) ranks *= static_cast<double>(std::abs(dim.size));
  if (ranks > kMaxSimulatedRanks) {
    fail("--mesh {} has {:.0f} ranks, but the simulator holds {}; use mpirun", text, ranks,
         kMaxSimulatedRanks);
  }
  return static_cast<int>(ranks);
}

int64_t size_along(const DeviceMesh& mesh, const std::string& name) {
  return detail::has_dim(mesh, name) ? mesh.size(name) : 1;
}

int64_t default_micro_batches(int64_t pp, int64_t batch, int64_t replicas) {
  return pp == 1 ? 1 : std::clamp<int64_t>(batch / replicas, 1, 4 * pp);
}

void check_memory_flag(const FlagParser& parser, double bytes) {
  if (parser.was_given("--memory") && !(bytes >= 1 && bytes <= 1e18))
    throw Error(fmt::format("--memory {} must be a number of bytes, such as 70e9", bytes));
}

void ParallelFlags::add_to(FlagParser& parser) {
  parser.add_switch("--recompute", recompute, "Keep only each block's input for backward");
  parser.add_number("--recompute-every", recompute_every,
                    "Do so only for the first of every so many blocks", 1, 1 << 16);
  parser.add_switch("--recompute-cheap-ops", recompute_cheap_ops,
                    "Do so, but keep the results of products and attention too");
  parser.add_switch(
      "--shard-optimizer", shard_optimizer,
      "Spread the optimizer over dp, ep and cp, while the weights to compute with stay whole");
  parser.add_text("--schedule", schedule, "Along pp: gpipe, 1f1b, interleaved or zero-bubble");
  parser.add_number("--stages-per-rank", stages_per_rank,
                    "Along pp; with --schedule interleaved the default is 2", 1, 1024);
  parser.add_switch(
      "--regather", is_regather_given_,
      "With pp and fsdp: gather the weights for each micro-batch, which saves memory");
}

void ParallelFlags::complete(const FlagParser& parser) {
  try {
    nn::PipelineSchedule::named(schedule, 1, 1);
  } catch (const Error& error) {
    fail("--schedule: {}", error.what());
  }
  if (schedule == "interleaved" && !parser.was_given("--stages-per-rank")) stages_per_rank = 2;
  if (is_regather_given_) regather = true;
  recompute = recompute || recompute_cheap_ops || parser.was_given("--recompute-every");
}

void ParallelFlags::apply_to(models::DecoderConfig& config) const {
  config.recompute = recompute;
  config.recompute_every = recompute_every;
  config.recompute_cheap_ops_only = recompute_cheap_ops;
}

std::string ParallelFlags::text() const {
  std::string words;
  if (schedule != "1f1b") words += " --schedule " + schedule;
  if (stages_per_rank > 1 || schedule == "interleaved")
    words += detail::text(" --stages-per-rank {}", stages_per_rank);
  if (regather == true) words += " --regather";
  if (shard_optimizer) words += " --shard-optimizer";
  if (recompute_cheap_ops) words += " --recompute-cheap-ops";
  if (recompute_every > 1) words += detail::text(" --recompute-every {}", recompute_every);
  if (recompute && !recompute_cheap_ops && recompute_every == 1) words += " --recompute";
  return words;
}

}  // namespace tessera::tools
