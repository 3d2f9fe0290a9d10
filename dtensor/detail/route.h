#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "tessera/dtensor/dtensor.h"
#include "tessera/placements/planner.h"

namespace tessera::detail {

struct Copy;

/// A redistribution as one rank runs it: the plan with the peers and index sets worked out.
struct Route {
  /// Positions in a shard that go to, or come from, a member of the step's group.
  struct Transfer {
    int peer;
    Selection positions;
  };

  struct Step {
    RedistributionStep::Kind kind;
    /// Of the shard after the step.
    Shape shape;
    /// The global shape and a digest of both layouts, for the agreement check.
    Shape global_shape;
    uint64_t digest = 0;
    ReduceOp op = ReduceOp::sum;
    std::optional<Communicator> group = {};
    std::vector<Transfer> sends = {};
    std::vector<Transfer> receives = {};
    /// What a slice keeps.
    Selection kept = {};
    /// For `make_partial`: the shard is scaled, or replaced by the reduction's identity.
    double scale = 1;
    bool holds_identity = false;
    /// Where it lies in a larger term, whose other elements are that identity.
    std::optional<Selection> padded = {};
  };

  /// The first steps, where they carry out all that is pending, and only the ranks that hold the
  /// terms communicate. Those ranks remember a reduction together, so they can skip these steps
  /// without any other rank knowing.
  struct Reduction {
    size_t steps;
    /// What they leave, and whether it still has the cuts of the source.
    DeviceMesh mesh;
    Layout layout;
    bool is_total;
    /// Where that lies in the source's shard.
    Selection positions;
  };

  DeviceMesh source_mesh;
  DeviceMesh target_mesh;
  Layout source;
  Layout target;
  DType dtype;
  std::vector<Step> steps = {};
  std::optional<Reduction> reduction = {};
  bool communicates = false;
  double bytes = 0;
};

/// The cached route between any two layouts on any two meshes of the world.
std::shared_ptr<const Route> find_route(const DeviceMesh& source_mesh, const Layout& source,
                                        const DeviceMesh& target_mesh, const Layout& target,
                                        DType dtype);

/// The step that takes a tensor with nothing pending to a mesh that is not related to its own.
/// Where a mesh is a slice, the other slices of its root take part too, as replicas.
Route::Step step_between_meshes(const DeviceMesh& source_mesh, const Layout& source,
                                const DeviceMesh& target_mesh, const Layout& target);

/// A shard on its way. The first collective starts at once, and any others in `start_rest` or
/// inside `finish`, which holds fewer buffers at a time.
class Redistribution {
 public:
  /// `op` names what it serves, and must outlive it. If it `remembers` a reduction in `x`, that
  /// must not change until `finish`.
  Redistribution(std::string_view op, std::shared_ptr<const Route> route, const DTensor& x,
                 bool remembers = false);

  const Route& route() const { return *route_; }
  /// Queues the other collectives behind the first, if the back end can, so that all go on unaided.
  void start_rest();
  bool done();
  /// Is called once. The result may be a view of the source.
  Tensor finish();

 private:
  void run_from(Tensor shard);
  /// Starts the next step, which communicates, and moves past it.
  void start_collective(const Tensor& shard, const Work* after = nullptr,
                        std::vector<Copy>* copies = nullptr);

  std::string_view op_;
  std::shared_ptr<const Route> route_;
  /// The tensor that is to remember the reduction, if any.
  DTensor remembering_;
  /// Of the source's provenance, which so many of the first steps compare.
  uint64_t digest_ = 0;
  size_t digested_steps_ = 0;
  size_t next_ = 0;
  bool arrived_ = false;
  uint64_t event_number_ = 0;
  /// The last collective that was started, and those that it is behind. `arriving_` is its result
  /// if steps follow, and the finished shard once it has `arrived_`.
  Work work_;
  Tensor arriving_;
  std::vector<Work> earlier_;
};

/// The shard of `x` in another layout on its mesh, for `op`. A reduction is remembered in `x`.
Tensor shard_in(std::string_view op, const DTensor& x, const Layout& layout);
Tensor shard_in(std::string_view op, const DTensor& x, const std::shared_ptr<const Route>& route);

/// `x` in another layout, perhaps on another mesh, without a history.
DTensor moved(std::string_view op, const DTensor& x, const DeviceMesh& mesh, const Layout& layout);

}  // namespace tessera::detail
