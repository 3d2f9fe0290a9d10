#include "tools/train/searched_plan.h"

#include <filesystem>

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/agreement.h"
#include "tessera/inspect/dry_run.h"
#include "tessera/models/detail/blank_batch.h"
#include "tessera/models/plan_search.h"
#include "tessera/nn/mixed_precision.h"
#include "tessera/search/detail/plan_data.h"
#include "tessera/search/detail/trial.h"

#include "tools/common/command_line.h"
#include "tools/train/learner.h"

namespace tessera::tools {
namespace {

using detail::fail;

/// Only the first rank reads it, so that no host can have another.
std::optional<search::Plan> kept_plan(const World& world, const std::string& path) {
  std::string json;
  check_on_every_rank(world, [&] {
    if ((world.rank() == 0 || world.is_dry_run()) && std::filesystem::exists(path))
      json = to_json(search::load_plan(path));
  });
  if (!world.is_dry_run()) json = detail::broadcast_text(world, json, 0);
  if (json.empty()) return std::nullopt;
  return detail::PlanData::wrap(detail::parse_plan(json, path));
}

Batch batch_without_values(const TrainFlags& flags) {
  Batch batch = detail::blank_batch(flags.batch, flags.length);
  if (!flags.data.empty())
    batch.positions = batch.documents = Tensor::zeros(batch.tokens.shape(), DType::int64);
  return batch;
}

/// The estimate in its file may be for another batch.
int64_t peak_under(const search::Plan& plan, const World& real, const TrainFlags& flags,
                   const std::optional<models::ModelFolder>& folder) {
  const Batch batch = batch_without_values(flags);
  const auto step = [&](World& world) {
    const DeviceMesh mesh(world, flags.chooses_mesh() ? plan.mesh_dims() : flags.mesh_dims());
    Learner(flags, folder, mesh, plan).trainer->step(batch);
  };
  const Hardware hardware = detail::hardware_of(real, flags.device);
  const auto peak_of = [&](int rank) {
    return dry_run(real.size(), step, {.rank = rank, .hardware = hardware}).peak.total();
  };
  return std::max(peak_of(0), peak_of(real.size() - 1));
}

search::Plan search_for_plan(const World& world, const TrainFlags& flags,
                             const std::optional<models::ModelFolder>& folder) {
  if (std::ranges::count(flags.mesh_dims(), "pp", &MeshDim::name) > 0)
    fail("--mesh has pp, and there is no plan yet; make one with tessera-plan --auto --plan FILE");
  const models::Decoder model(config_for(flags, folder));
  adapt(model, flags);
  if (flags.bfloat16) nn::mixed_precision(model);
  const Batch batch = batch_without_values(flags);
  const models::TrainerOptions training{.clip = flags.clip, .micro_batches = flags.micro_batches};
  const search::Options options{
      .memory_bytes = flags.memory > 0 ? std::optional(flags.memory) : std::nullopt,
      .device = flags.device};
  if (flags.chooses_mesh()) return models::find_plan(model, batch, world, training, options);
  return models::find_plan(model, batch,
                           DeviceMesh(world, flags.mesh_dims(), {.device = flags.device}), training,
                           options);
}

}  // namespace

search::Plan searched_plan(const World& world, const TrainFlags& flags,
                           const std::optional<models::ModelFolder>& folder) {
  const int64_t named_ranks = flags.chooses_mesh() ? flags.mesh_dims()[0].size : -1;
  if (named_ranks > 0 && named_ranks != world.size())
    fail("--mesh {} is not for the {} ranks that were launched; give --mesh auto", flags.mesh,
         world.size());
  if (const auto kept = flags.plan.empty() ? std::nullopt : kept_plan(world, flags.plan)) {
    const detail::PlanData& data = detail::PlanData::of(*kept);
    if (flags.chooses_mesh() && numel(data.mesh_shape()) != world.size()) {
      fail(
          "{}: it is for the mesh {}, but there are {} ranks; launch as many, or name a new file "
          "to search again",
          flags.plan, data.mesh_text(), world.size());
    }
    const int64_t peak = flags.memory > 0 ? peak_under(*kept, world, flags, folder) : 0;
    if (static_cast<double>(peak) > flags.memory)
      fail(
          "{}: a step needs {} bytes under it, more than --memory; name a new file to search again",
          flags.plan, peak);
    return *kept;
  }
  const search::Plan plan = search_for_plan(world, flags, folder);
  check_on_every_rank(world, [&] {
    if (world.rank() == 0 && !flags.plan.empty() && !world.is_dry_run())
      save_plan(plan, flags.plan);
  });
  return plan;
}

}  // namespace tessera::tools
