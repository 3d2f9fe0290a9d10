#include "tessera/models/training.h"

#include <cmath>

#include "tessera/autograd/backward.h"
#include "tessera/base/detail/format.h"
#include "tessera/dtensor/distribute.h"
#include "tessera/mesh/detail/mesh_dims.h"
#include "tessera/mesh/detail/stage_mesh.h"
#include "tessera/models/detail/evaluating.h"
#include "tessera/models/detail/family.h"
#include "tessera/moe/load_balancing.h"
#include "tessera/nn/clipping.h"
#include "tessera/ops/ops.h"
#include "tessera/search/plan.h"

namespace tessera::models {
namespace {

using detail::fail;
using detail::has_dim;

/// A dry run has no values, and counts them all.
int64_t count_labels(const Tensor& labels) {
  if (labels.device() == Device::meta) return labels.numel();
  return labels.numel() - std::ranges::count(labels.to_vector<int64_t>(), kNoLabel);
}

void check_batch(std::string_view op, const Decoder& model, const Batch& batch) {
  if (!batch.labels.defined() || batch.tokens.ndim() != 2 ||
      batch.labels.shape() != batch.tokens.shape()) {
    fail(
        "{}: the tokens have the shape {}; they must be [batch, length], with labels of that shape",
        op, batch.tokens.shape());
  }
  if (!batch.documents.defined() && batch.tokens.size(1) > model.config().context) {
    fail("{}: the rows have {} tokens, but the model's context holds {}; shorten them", op,
         batch.tokens.size(1), model.config().context);
  }
}

/// A micro-batch without rows would only cost time.
int64_t at_most_rows(int64_t micro_batches, const Batch& batch) {
  return std::min(micro_batches,
                  std::max<int64_t>(batch.tokens.ndim() > 0 ? batch.tokens.size(0) : 1, 1));
}

Batch rows_of(const Batch& batch, const nn::MicroBatch& part) {
  const auto own = [&](const Tensor& x) { return x.defined() ? part.of(x) : x; };
  return {own(batch.tokens), own(batch.labels), own(batch.positions), own(batch.documents)};
}

/// False after each row's last label, where no token changes the loss. Undefined if it has no
/// false.
Tensor up_to_last_labels(const Tensor& labels) {
  if (labels.device() == Device::meta) return {};
  const std::vector<int64_t> values = labels.to_vector<int64_t>();
  std::vector<uint8_t> mask(values.size(), 1);
  for (int64_t end = 0; end < std::ssize(values);) {
    const int64_t begin = std::exchange(end, end + labels.size(1));
    for (int64_t i = end - 1; i >= begin && values[i] == kNoLabel; --i) mask[i] = 0;
  }
  if (std::ranges::count(mask, 0) == 0) return {};
  return Tensor::from(mask, labels.shape()).to(DType::boolean);
}

PlacedBatch placed_by_names(const DeviceMesh& mesh, const Batch& batch) {
  PlaceBatchOptions cuts{.sequence_dim = has_dim(mesh, "cp") ? "cp" : ""};
  for (const char* name : {"dp", "fsdp", "ep"}) {
    if (has_dim(mesh, name)) cuts.batch_dims.emplace_back(name);
  }
  return place_batch(batch, mesh, cuts);
}

/// Only some batches have positions and documents, so those are no inputs of the plan. Their rows
/// follow the tokens'.
PlacedBatch placed_by_plan(const Decoder& model, const Batch& batch) {
  const DTensor tokens = search::input(model, "tokens", batch.tokens);
  PlacedBatch placed;
  if (batch.positions.defined() || batch.documents.defined()) {
    PlaceBatchOptions cuts;
    for (const int dim : tokens.layout().cut_dims(0).list())
      cuts.batch_dims.push_back(tokens.mesh().names()[dim]);
    placed = place_batch(batch, tokens.mesh(), cuts);
  }
  placed.tokens = tokens;
  placed.labels = search::input(model, "labels", batch.labels);
  return placed;
}

/// A batch as the model takes it.
struct ModelBatch {
  ModelBatch(const Decoder& model, const Batch& batch) {
    const DeviceMesh& mesh = model.mesh();
    placed = search::has_plan(model) ? placed_by_plan(model, batch) : placed_by_names(mesh, batch);
    if (batch.positions.defined() || batch.documents.defined()) inputs.positions = placed.positions;
    if (batch.documents.defined()) {
      // Else every layer's attention would gather them along the sequence.
      Placements whole_rows = placed.documents.placements();
      if (has_dim(mesh, "cp")) whole_rows[mesh.dim("cp")] = Replicate();
      inputs.documents = placed.documents.redistribute(whole_rows);
    }
    if (model.config().experts.count == 0) return;
    if (const Tensor mask = up_to_last_labels(batch.labels); mask.defined()) {
      inputs.routing.mask =
          distribute_tensor(mask, mesh, placed.tokens.placements(), {.from_own_copy = true});
    }
  }

  PlacedBatch placed;
  DecoderInputs inputs;
};

DTensor summed_loss(const Decoder& model, const Batch& batch, moe::RouterLog* log = nullptr) {
  ModelBatch own(model, batch);
  own.inputs.routing.log = log;
  return cross_entropy(to(model(own.placed.tokens, own.inputs), DType::float32), own.placed.labels,
                       {.ignore_index = kNoLabel, .reduction = Reduction::sum, .dim = -1});
}

moe::Loads loads_of_whole_batch(const Decoder& model, const Batch& batch,
                                const nn::PipelineSchedule& schedule,
                                const nn::PipelineOptions& options) {
  const auto run = [&](const nn::MicroBatch& part) {
    const ModelBatch own(model, rows_of(batch, part));
    return sum(model.features(own.placed.tokens, own.inputs));
  };
  return moe::count_loads(
      model, [&] { nn::run_pipeline(model, schedule, batch.tokens.size(0), run, options); });
}

}  // namespace

Batch next_token_batch(const Tensor& rows) {
  if (rows.ndim() != 2 || rows.size(1) < 2) {
    fail("next_token_batch: the rows have the shape {}; they must be [batch, length + 1]",
         rows.shape());
  }
  const int64_t length = rows.size(1) - 1;
  return {.tokens = rows.narrow(1, 0, length), .labels = rows.narrow(1, 1, length)};
}

nn::PipelineSchedule schedule_for(const Decoder& model, int64_t micro_batches,
                                  std::string_view name) {
  if (micro_batches < 1 || micro_batches > nn::kMaxPipelineForwards) {
    fail("{} micro-batches; give 1 or more, and at most {}", micro_batches,
         nn::kMaxPipelineForwards);
  }
  const int count = static_cast<int>(micro_batches);
  int ranks = 0;
  int last_stage = 0;
  for (const nn::NamedParameter& named : model.distinct_parameters()) {
    const nn::Parameter& parameter = named.parameter;
    const detail::StageTag* tag =
        parameter.placements().empty() ? nullptr : detail::stage_of(parameter.mesh());
    if (tag == nullptr) continue;
    ranks = static_cast<int>(tag->whole.shape()[tag->dim]);
    last_stage = std::max(last_stage, tag->places.back().stage);
  }
  if (ranks > 0) return nn::PipelineSchedule::named(name, ranks, count, last_stage / ranks + 1);
  // Without stages, any other order only holds more activations. The name is still checked.
  nn::PipelineSchedule::named(name, 1, 1);
  return nn::PipelineSchedule::one_f_one_b(1, count);
}

DTensor accumulate_gradients(const Decoder& model, const Batch& batch, int64_t micro_batches) {
  return accumulate_gradients(model, batch,
                              schedule_for(model, at_most_rows(micro_batches, batch)));
}

DTensor accumulate_gradients(const Decoder& model, const Batch& batch,
                             const nn::PipelineSchedule& schedule,
                             const nn::PipelineOptions& options) {
  check_batch("accumulate_gradients", model, batch);
  const int64_t labels = std::max<int64_t>(count_labels(batch.labels), 1);
  std::optional<SynchronizedDraws> draws;
  if (model.config().dropout > 0) draws.emplace(model.mesh());
  const ExpertsConfig& experts = model.config().experts;
  const bool has_router_losses =
      experts.balance_loss + experts.z_loss > 0 && detail::layers_with_experts(model.config()) > 0;
  const moe::Loads loads = has_router_losses && schedule.micro_batches() > 1
                               ? loads_of_whole_batch(model, batch, schedule, options)
                               : moe::Loads();
  const auto loss = [&](const nn::MicroBatch& part) {
    if (!has_router_losses) return summed_loss(model, rows_of(batch, part)) / labels;
    moe::RouterLog log(loads);
    DTensor total = summed_loss(model, rows_of(batch, part), &log) / labels;
    if (experts.balance_loss > 0)
      total = total + log.balance_loss({experts.pools_layers}) * experts.balance_loss;
    return experts.z_loss > 0 ? total + log.z_loss() * experts.z_loss : total;
  };
  return nn::run_pipeline(model, schedule, batch.tokens.size(0), loss, options);
}

void Evaluation::add(const Decoder& model, const Batch& batch, int64_t micro_batches) {
  check_batch("Evaluation", model, batch);
  const detail::Evaluating scope(model);
  const NoGrad inference;
  const auto loss = [&](const nn::MicroBatch& part) {
    return to(summed_loss(model, rows_of(batch, part)), DType::float64);
  };
  total_loss += nn::run_pipeline(model, schedule_for(model, at_most_rows(micro_batches, batch)),
                                 batch.tokens.size(0), loss)
                    .item<double>();
  labels += count_labels(batch.labels);
}

double Evaluation::perplexity() const { return std::exp(loss()); }

Trainer::Trainer(const Decoder& model, const TrainerOptions& options)
    : model_(model),
      options_(options),
      parameters_(model.parameters()),
      optimizer_(parameters_, {.lr = options.lr}) {}

DTensor Trainer::step(const Batch& batch, double lr_factor) {
  DTensor loss = take_gradients(batch);
  update(lr_factor);
  return loss;
}

DTensor Trainer::take_gradients(const Batch& batch) const {
  return accumulate_gradients(
      model_, batch,
      schedule_for(model_, at_most_rows(options_.micro_batches, batch), options_.schedule),
      options_.pipeline);
}

void Trainer::update(double lr_factor) {
  if (options_.clip > 0) nn::clip_grad_norm_async_(parameters_, options_.clip);
  optimizer_.step(lr_factor);
  optimizer_.zero_grad();
}

}  // namespace tessera::models
