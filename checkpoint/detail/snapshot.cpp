// The index gives each tensor one mesh and one layout, but ranks need not see it alike. One outside
// the mesh may know only its shape, and ranks may hold copies on unrelated meshes, such as their
// local ones. So the view of the lowest rank that is in its own mesh counts. That rank describes
// the tensor, those that share its view write it, and any other copies must have the same value.

#include "tessera/checkpoint/detail/snapshot.h"

#include <algorithm>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/hash.h"
#include "tessera/checkpoint/detail/agreement.h"
#include "tessera/checkpoint/detail/checksum.h"
#include "tessera/checkpoint/detail/replicas.h"
#include "tessera/checkpoint/detail/split_sum.h"

namespace tessera::detail {
namespace {

/// How the calling rank would store a tensor.
struct TensorView {
  const std::string& name;
  const DTensor& tensor;
  DeviceMesh mesh;
  int64_t writing_replica;
  bool is_writer;

  int64_t held() const { return tensor.mesh().is_member() ? tensor.local().numel() : 0; }
  Tensor dense() const { return tensor.local().to(Device::cpu).contiguous(); }
};

/// Gives each tensor to those of its replicas that have had the least to write. All ranks of a mesh
/// come to the same choice, since they are shown the same tensors on it.
std::vector<TensorView> choose_writers(const Entries& entries) {
  // The bytes of each replica so far, least first.
  using Loads = std::set<std::pair<int64_t, int64_t>>;
  std::map<std::pair<uint64_t, uint32_t>, Loads> all_loads;
  WholeMeshes meshes;
  std::vector<TensorView> views;
  views.reserve(entries.tensors.size());
  for (const auto& [name, entry] : entries.tensors) {
    const DTensor& x = entry.tensor;
    const Replicas replicas(x, meshes);
    Loads& loads = all_loads[{replicas.mesh.hash(), MeshDimSet::of(replicas.dims).bits()}];
    if (std::ssize(loads) < replicas.count) loads.emplace(0, loads.size());
    const auto [bytes, replica] = loads.extract(loads.begin()).value();
    loads.emplace(bytes + x.numel() * item_size(x.dtype()), replica);
    views.push_back(
        {name, x, replicas.mesh, replica, x.mesh().is_member() && replicas.own == replica});
  }
  return views;
}

/// Makes the index's entries, which share what they have in common.
class TensorDescriber {
 public:
  IndexedTensor describe(const TensorView& view) {
    auto& mesh = meshes_[view.mesh.hash()];
    if (!mesh) {
      mesh = std::make_shared<StoredMesh>(StoredMesh::of(view.mesh.shape(), view.mesh.ranks()));
    }
    const Layout& layout = view.tensor.layout();
    auto& placements = placements_[layout.identity()];
    if (!placements) {
      placements = std::make_shared<std::string>(to_string(layout.reduced().placements()));
    }
    return {view.tensor.dtype(), view.tensor.shape(), {}, mesh, placements, view.writing_replica};
  }

 private:
  std::map<uint64_t, std::shared_ptr<const StoredMesh>> meshes_;
  std::map<const void*, std::shared_ptr<const std::string>> placements_;
};

constexpr int kDigestBits = 41;
constexpr int64_t kDigestMask = (int64_t{1} << kDigestBits) - 1;

/// The lowest bid for a tensor is that of the rank whose view counts, and ends in a hash of it.
int64_t bid_for(const TensorView& view, int rank) {
  const uint64_t digest =
      mix(mix(view.mesh.hash(), view.tensor.layout().hash()), view.writing_replica);
  const int64_t order = rank + (view.tensor.mesh().is_member() ? 0 : kMostCheckpointRanks);
  return order << kDigestBits | static_cast<int64_t>(digest & kDigestMask);
}

[[noreturn]] void refuse_meshes(const std::string& name) {
  fail(
      "save_checkpoint: the tensor '{}' differs between the meshes that the ranks have for it; put "
      "it on one mesh that spans them",
      name);
}

/// Elements of a tensor: those that are written, and those that ranks with another view hold.
struct ElementCounts {
  int64_t written = 0;
  int64_t elsewhere = 0;
};

/// Collective. The copies elsewhere must add up to a multiple of what is written.
void compare_copies(const World& world, const std::vector<TensorView>& views,
                    const std::vector<ElementCounts>& own, const std::vector<ElementCounts>& all) {
  struct Checksums {
    SplitSum written;
    SplitSum elsewhere;
  };
  std::vector<Checksums> sums(views.size());
  on_every_rank(world, [&] {
    for (size_t i = 0; i < views.size(); ++i) {
      if (all[i].elsewhere == 0 || own[i].written + own[i].elsewhere == 0) continue;
      const DTensor& x = views[i].tensor;
      (own[i].written > 0 ? sums[i].written : sums[i].elsewhere)
          .add(checksum(views[i].dense(), x.local_indices(), x.shape()));
    }
  });
  reduce_rows(world, sums);
  for (size_t i = 0; i < views.size(); ++i) {
    if (all[i].elsewhere == 0) continue;
    const uint64_t copies = all[i].elsewhere / all[i].written;
    if (sums[i].elsewhere.wrapped() != copies * sums[i].written.wrapped()) {
      refuse_meshes(views[i].name);
    }
  }
}

Index without_tensors(const Entries& entries, bool with_values) {
  Index index;
  index.generators = {RankContext::current().generator};
  if (!with_values) return index;
  for (const auto& [name, entry] : entries.values) {
    index.values[name] = std::visit([](const auto* value) { return IndexedValue(*value); }, entry);
  }
  return index;
}

}  // namespace

Snapshot take_snapshot(const World& world, const Entries& entries) {
  if (world.size() > kMostCheckpointRanks) {
    fail("save_checkpoint: {} ranks; the most is {}", world.size(), kMostCheckpointRanks);
  }
  const std::vector<TensorView> views = choose_writers(entries);
  std::vector<int64_t> bids;
  bids.reserve(views.size());
  for (const TensorView& view : views) bids.push_back(bid_for(view, world.rank()));
  std::vector<int64_t> lowest = bids;
  reduce_rows(world, lowest, ReduceOp::min);

  std::vector<ElementCounts> own(views.size());
  for (size_t i = 0; i < views.size(); ++i) {
    if ((bids[i] & kDigestMask) != (lowest[i] & kDigestMask)) {
      own[i].elsewhere = views[i].held();
    } else if (views[i].is_writer) {
      own[i].written = views[i].held();
    }
  }
  std::vector<ElementCounts> all = own;
  reduce_rows(world, all);
  for (size_t i = 0; i < views.size(); ++i) {
    if (all[i].written != views[i].tensor.numel()) refuse_meshes(views[i].name);
  }
  if (std::ranges::any_of(all, &ElementCounts::elsewhere)) compare_copies(world, views, own, all);

  Snapshot snapshot;
  on_every_rank(world, [&] {
    snapshot = {without_tensors(entries, world.rank() == 0), {}, std::ssize(views)};
    TensorDescriber describer;
    for (int64_t i = 0; i < std::ssize(views); ++i) {
      const TensorView& view = views[i];
      if (bids[i] == lowest[i]) snapshot.manifest.tensors[view.name] = describer.describe(view);
      if (own[i].written == 0) continue;
      snapshot.pieces[view.name] = {view.dense(), view.tensor.local_indices(), view.tensor.shape(),
                                    i};
    }
  });
  return snapshot;
}

Index foresee_index(const Entries& entries) {
  Index index = without_tensors(entries, true);
  TensorDescriber describer;
  for (const TensorView& view : choose_writers(entries)) {
    index.tensors[view.name] = describer.describe(view);
  }
  return index;
}

}  // namespace tessera::detail
