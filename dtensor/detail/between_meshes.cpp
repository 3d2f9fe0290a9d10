// The exchange between two unrelated meshes, which may share some ranks, all or none.

#include <set>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/hash.h"
#include "tessera/dtensor/detail/route.h"
#include "tessera/dtensor/detail/tensor_state.h"
#include "tessera/mesh/detail/common_mesh.h"
#include "tessera/placements/detail/overlaps.h"

namespace tessera::detail {
namespace {

/// The ranks whose own slices of the two roots are equal. They see a redistribution within one
/// mesh, so they take no part in the exchange.
std::set<int> ranks_on_equal_slices(const DeviceMesh& source_mesh, const DeviceMesh& target_mesh) {
  std::set<int> ranks;
  if (source_mesh.shape() != target_mesh.shape()) return ranks;
  std::set<std::vector<int>> slices;
  for (const DeviceMesh& mesh : {source_mesh, target_mesh}) {
    const std::vector<int> all = with_other_slices(mesh).ranks();
    for (auto first = all.begin(); first != all.end(); first += mesh.size()) {
      const auto end = first + mesh.size();
      if (!slices.emplace(first, end).second) ranks.insert(first, end);
    }
  }
  return ranks;
}

/// Picks the replica of a source shard from which a receiver takes. Senders and receivers each
/// work it out, and get the same answer.
class Suppliers {
 public:
  Suppliers(const DeviceMesh& mesh, const Layout& layout, const DeviceMesh& target_mesh,
            const std::set<int>& absent)
      : mesh_(mesh),
        target_mesh_(target_mesh),
        absent_(absent),
        replicated_(MeshDimSet::all(mesh.ndim()) - layout.cut_dims()) {}

  /// The receiver itself, or else one on its host, or else any; receivers take turns among them.
  int choose(const Coordinate& shard, const Coordinate& receiver_at) const {
    const World& world = mesh_.world();
    const int receiver = target_mesh_.rank_at(receiver_at);
    std::vector<int> all;
    std::vector<int> near;
    for_each_along(mesh_.shape(), replicated_, shard, [&](const Coordinate& at) {
      if (absent_.contains(mesh_.rank_at(at))) return;
      all.push_back(mesh_.rank_at(at));
      if (world.host_of(all.back()) == world.host_of(receiver)) near.push_back(all.back());
    });
    if (std::ranges::find(near, receiver) != near.end()) return receiver;
    const std::vector<int>& choices = near.empty() ? all : near;
    return choices[ravel(receiver_at, target_mesh_.shape()) % choices.size()];
  }

 private:
  const DeviceMesh& mesh_;
  const DeviceMesh& target_mesh_;
  const std::set<int>& absent_;
  MeshDimSet replicated_;
};

Route::Step exchange(const DeviceMesh& source_mesh, const Layout& source,
                     const DeviceMesh& target_mesh, const Layout& target,
                     const std::set<int>& absent) {
  std::vector<int> ranks = source_mesh.ranks();
  ranks.insert(ranks.end(), target_mesh.ranks().begin(), target_mesh.ranks().end());
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  std::erase_if(ranks, [&](int rank) { return absent.contains(rank); });
  const auto member = [&](int rank) {
    return static_cast<int>(std::ranges::lower_bound(ranks, rank) - ranks.begin());
  };

  const World& world = source_mesh.world();
  Route::Step step{
      RedistributionStep::Kind::all_to_all,
      target_mesh.is_member() ? shard_shape(target_mesh, target) : Shape{0}, target.shape(),
      mix(mix(source_mesh.hash(), source.hash()), mix(target_mesh.hash(), target.hash()))};
  step.group = world.group(ranks);
  if (numel(source.shape()) == 0) return step;

  const Suppliers suppliers(source_mesh, source, target_mesh, absent);
  if (source_mesh.is_member()) {
    const Coordinate& at = source_mesh.coordinate();
    for (Overlap& overlap : overlaps(target, source.indices(at), origin(target_mesh.shape()),
                                     MeshDimSet::all(target_mesh.ndim()))) {
      const int receiver = target_mesh.rank_at(overlap.at);
      if (absent.contains(receiver) || suppliers.choose(at, overlap.at) != world.rank()) continue;
      step.sends.push_back({member(receiver), std::move(overlap.positions)});
    }
  }
  if (target_mesh.is_member()) {
    const Coordinate& at = target_mesh.coordinate();
    for (Overlap& overlap :
         overlaps(source, target.indices(at), origin(source_mesh.shape()), source.cut_dims())) {
      step.receives.push_back(
          {member(suppliers.choose(overlap.at, at)), std::move(overlap.positions)});
    }
  }
  return step;
}

}  // namespace

Route::Step step_between_meshes(const DeviceMesh& source_mesh, const Layout& source,
                                const DeviceMesh& target_mesh, const Layout& target) {
  // Each rank holds another slice of a root, so only the roots are the same on all of them.
  const DeviceMesh from = with_other_slices(source_mesh);
  const DeviceMesh to = with_other_slices(target_mesh);
  const std::set<int> absent = ranks_on_equal_slices(source_mesh, target_mesh);
  if (std::ssize(absent) == from.size()) {
    fail(
        "redistribute: {} equals another rank's slice of {}, where the data stays, so none reaches "
        "{}; redistribute to the root mesh, with Replicate along its other dims",
        source_mesh, target_mesh.root(), target_mesh);
  }
  return exchange(from, lift(source, source_mesh, from), to, lift(target, target_mesh, to), absent);
}

}  // namespace tessera::detail
