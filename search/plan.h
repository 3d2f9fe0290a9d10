#pragma once

#include <iosfwd>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "tessera/nn/module.h"

namespace tessera::detail {
struct PlanData;
}

namespace tessera::search {

/// How a model lies on a mesh: the placements of its inputs, parameters and activations, which
/// parameters are stored sharded, and which blocks are recomputed. It changes time and memory,
/// never results. It belongs to no rank and never changes, so any thread may use it.
class Plan {
 public:
  /// Places the parameters, which have no placements or values yet, and from then on steers the ops
  /// that use them. `mesh` has the plan's dims, and may have others, which hold replicas or stages.
  /// A model or a mesh that the plan does not fit is refused, and stays as it was.
  void apply(const nn::Module& model, const DeviceMesh& mesh) const;

  /// Of the mesh that it is for.
  std::vector<MeshDim> mesh_dims() const;
  /// By the dry run that the search made of it. Editing its file does not change them.
  double step_seconds() const;
  int64_t peak_bytes() const;

 private:
  friend struct detail::PlanData;

  explicit Plan(std::shared_ptr<const detail::PlanData> data) : data_(std::move(data)) {}

  static constexpr char kType[] = "Plan";
  detail::Handle<const detail::PlanData, kType> data_;
};

/// An input of the model's step, placed as its plan says for `name`. Every rank passes the same
/// tensor and keeps its own share, without communication.
DTensor input(const nn::Module& model, std::string_view name, const Tensor& whole);

/// Whether `input` can be called: a plan has been applied to `model`, or is being searched for.
bool has_plan(const nn::Module& model);

/// The placements, with a row for blocks that are alike, the estimate, and the reasons.
std::string to_string(const Plan& plan);
std::ostream& operator<<(std::ostream& out, const Plan& plan);

/// As the file that `save_plan` writes and `load_plan` reads. None of the three communicates.
std::string to_json(const Plan& plan);
void save_plan(const Plan& plan, const std::string& path);
Plan load_plan(const std::string& path);

}  // namespace tessera::search
