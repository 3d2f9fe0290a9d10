#pragma once

#include <map>
#include <optional>

#include "tessera/autograd/detail/pass.h"
#include "tessera/dtensor/detail/stages.h"
#include "tessera/pipeline/detail/stage_links.h"

namespace tessera::detail {

/// What the passes of one step share. The last two are absent for a model without stages.
struct PipelineStep {
  const nn::PipelineSchedule& schedule;
  std::optional<DeviceMesh> last_stage = {};
  std::optional<StageLinks> links = {};
};

/// One stage's work on one micro-batch. Its forward runs the whole model, in which only that stage
/// computes, and its graph ends where tensors enter or leave the stage.
class StagePass {
 public:
  using Function = std::function<DTensor()>;

  /// Runs the model while no stage computes.
  static Outline outline(PipelineStep& step, const Function& function);

  /// `outline` must outlive it, and is null for a model without stages.
  StagePass(PipelineStep& step, int stage, int micro_batch, const Outline* outline)
      : step_(step), stage_(stage), micro_batch_(micro_batch), outline_(outline) {}
  StagePass(const StagePass&) = delete;
  StagePass& operator=(const StagePass&) = delete;

  /// The loss without its history, which has values only on the last stage.
  DTensor forward(const Function& function);
  void backward(bool reduces, bool defers_weights);
  void weight_gradient(bool reduces);

 private:
  /// A crossing that the function has made, and the two tensors' histories.
  struct Made {
    Crossing crossing;
    Edge source;
    std::shared_ptr<Node> arrival;
    DTensor gradient = {};
  };
  /// The source is held so that no other tensor gets its address.
  struct Moved {
    DTensor source;
    int64_t version;
    DTensor copy;
  };

  DTensor run(const Function& function);
  DTensor move(const DTensor& x, const DeviceMesh& stage);
  DTensor cross(const DTensor& x, const DeviceMesh& stage);
  void check_hooks() const;
  void check_place(const StageTag& tag) const;
  void check_outlined(int number, const Crossing& crossing) const;

  PipelineStep& step_;
  int stage_;
  int micro_batch_;
  const Outline* outline_;
  /// By their positions in the outline. After the forward, those whose gradients this stage needs.
  std::map<int, Made> made_;
  std::map<std::pair<const TensorState*, int>, Moved> moved_;
  /// Of an outline, by stage: the histories of the tensors on several stages that it uses.
  std::map<int, std::vector<std::shared_ptr<Node>>> viewed_;
  /// Of the last stage.
  DTensor loss_;
  std::optional<Pass> pass_;
};

}  // namespace tessera::detail
