#include "tessera/models/training.h"

#include <cmath>

#include "tessera/autograd/backward.h"
#include "tessera/base/detail/format.h"
#include "tessera/models/detail/evaluating.h"
#include "tessera/models/detail/mesh_dims.h"
#include "tessera/nn/clipping.h"
#include "tessera/ops/ops.h"

namespace tessera::models {
namespace {

using detail::fail;
using detail::has_dim;

/// A dry run has no values, and counts them all.
int64_t count_labels(const Tensor& labels) {
  if (labels.device() == Device::meta) return labels.numel();
  return labels.numel() - std::ranges::count(labels.to_vector<int64_t>(), kNoLabel);
}

/// Up to `count` parts, whose numbers of rows differ by at most one.
std::vector<Batch> divide(std::string_view op, const Decoder& model, const Batch& batch,
                          int64_t count) {
  if (count < 1) fail("{}: {} micro-batches; give 1 or more", op, count);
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
  const int64_t rows = batch.tokens.size(0);
  count = std::max<int64_t>(std::min(count, rows), 1);
  std::vector<Batch> parts;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t first = rows * i / count;
    const auto part = [&](const Tensor& x) {
      return x.defined() ? x.narrow(0, first, rows * (i + 1) / count - first) : x;
    };
    parts.push_back(
        {part(batch.tokens), part(batch.labels), part(batch.positions), part(batch.documents)});
  }
  return parts;
}

DTensor summed_loss(const Decoder& model, const Batch& batch) {
  const DeviceMesh& mesh = model.mesh();
  PlaceBatchOptions cuts{.sequence_dim = has_dim(mesh, "cp") ? "cp" : ""};
  for (const char* name : {"dp", "fsdp"}) {
    if (has_dim(mesh, name)) cuts.batch_dims.emplace_back(name);
  }
  const PlacedBatch placed = place_batch(batch, mesh, cuts);
  DecoderInputs inputs;
  if (batch.positions.defined() || batch.documents.defined()) inputs.positions = placed.positions;
  if (batch.documents.defined()) {
    // Else every layer's attention would gather them along the sequence.
    Placements whole_rows = placed.documents.placements();
    if (has_dim(mesh, "cp")) whole_rows[mesh.dim("cp")] = Replicate();
    inputs.documents = placed.documents.redistribute(whole_rows);
  }
  return cross_entropy(flatten(to(model(placed.tokens, inputs), DType::float32), 0, 1),
                       flatten(placed.labels),
                       {.ignore_index = kNoLabel, .reduction = Reduction::sum});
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

DTensor accumulate_gradients(const Decoder& model, const Batch& batch, int64_t micro_batches) {
  const std::vector<Batch> parts = divide("accumulate_gradients", model, batch, micro_batches);
  const int64_t labels = std::max<int64_t>(count_labels(batch.labels), 1);
  std::optional<SynchronizedDraws> draws;
  if (model.config().dropout > 0) draws.emplace(model.mesh());
  // Under full sharding, a reduction that is put off would keep whole gradients on every rank.
  const bool reduces_each = has_dim(model.mesh(), "fsdp");
  DTensor total;
  for (const Batch& part : parts) {
    const DTensor loss = summed_loss(model, part) / labels;
    backward(loss, {.reduce_gradients = reduces_each || &part == &parts.back()});
    total = total.defined() ? total + loss.detach() : loss.detach();
  }
  return total;
}

void Evaluation::add(const Decoder& model, const Batch& batch, int64_t micro_batches) {
  const detail::Evaluating scope(model);
  const NoGrad inference;
  for (const Batch& part : divide("Evaluation", model, batch, micro_batches)) {
    total_loss += summed_loss(model, part).item<double>();
  }
  labels += count_labels(batch.labels);
}

double Evaluation::perplexity() const { return std::exp(loss()); }

Trainer::Trainer(const Decoder& model, const TrainerOptions& options)
    : model_(model),
      options_(options),
      parameters_(model.parameters()),
      optimizer_(parameters_, {.lr = options.lr}) {}

DTensor Trainer::step(const Batch& batch, double lr_factor) {
  const DTensor loss = accumulate_gradients(model_, batch, options_.micro_batches);
  if (options_.clip > 0) nn::clip_grad_norm_async_(parameters_, options_.clip);
  optimizer_.step(lr_factor);
  optimizer_.zero_grad();
  return loss;
}

}  // namespace tessera::models
