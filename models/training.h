#pragma once

#include "tessera/context_parallel/batch.h"
#include "tessera/models/decoder.h"
#include "tessera/nn/adamw.h"
#include "tessera/pipeline/pipeline.h"

// Every rank passes the same batch, and keeps its own share: the mesh dims "dp", "fsdp" and "ep"
// cut the rows, and "cp" the sequence, unless a searched plan places the inputs "tokens" and
// "labels". A label is the token that follows, or `kNoLabel`.
namespace tessera::models {

constexpr int64_t kNoLabel = -100;

/// Rows of tokens, [batch, length + 1], as inputs and the labels that follow them.
Batch next_token_batch(const Tensor& rows);

/// Adds the gradients of the mean loss over the batch's labels to the parameters, and returns that
/// loss. The rows pass through the model in so many `micro_batches`, which saves memory, keeps a
/// pipeline's stages busy, and changes nothing else.
///
/// The routers' losses of `ExpertsConfig` are added too, and what follows a row's last label is
/// padding for them. They depend on the whole batch's loads, so with several micro-batches those
/// are counted first, in a forward pass of their own.
DTensor accumulate_gradients(const Decoder& model, const Batch& batch, int64_t micro_batches = 1);
/// The same by a schedule of one's own.
DTensor accumulate_gradients(const Decoder& model, const Batch& batch,
                             const nn::PipelineSchedule& schedule,
                             const nn::PipelineOptions& options = {});

/// The schedule of that name, as `PipelineSchedule::named` takes it, for the model's stages.
nn::PipelineSchedule schedule_for(const Decoder& model, int64_t micro_batches,
                                  std::string_view name = "1f1b");

/// The loss over any number of batches.
struct Evaluation {
  /// Runs the model without dropout or gradients.
  void add(const Decoder& model, const Batch& batch, int64_t micro_batches = 1);

  double loss() const { return total_loss / static_cast<double>(labels); }
  double perplexity() const;

  double total_loss = 0;
  int64_t labels = 0;
};

struct TrainerOptions {
  double lr = 1e-3;
  /// The most that the gradients' norm may be; zero for no limit.
  double clip = 0;
  int64_t micro_batches = 1;
  /// For a model with stages.
  std::string schedule = "1f1b";
  nn::PipelineOptions pipeline = {};
};

/// Steps of AdamW on the parameters that are not frozen.
class Trainer {
 public:
  /// `model` has its weights, and must outlive it.
  explicit Trainer(const Decoder& model, const TrainerOptions& options = {});

  /// Returns the loss before the step. The host does not wait for a GPU until that is read.
  DTensor step(const Batch& batch, double lr_factor = 1);
  /// The two halves of a step.
  DTensor take_gradients(const Batch& batch) const;
  void update(double lr_factor = 1);

  nn::AdamW& optimizer() { return optimizer_; }

 private:
  const Decoder& model_;
  TrainerOptions options_;
  std::vector<DTensor> parameters_;
  nn::AdamW optimizer_;
};

}  // namespace tessera::models
