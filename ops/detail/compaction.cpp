#include "tessera/ops/detail/compaction.h"

#include "tessera/dtensor/detail/capturing.h"
#include "tessera/dtensor/detail/stages.h"
#include "tessera/mesh/detail/common_mesh.h"

namespace tessera::detail {
namespace {

using Places = Compaction::Places;

struct Packing {
  std::shared_ptr<const Places> places;
  bool unpacks;

  void describe(AttributeWriter& /*writer*/) const {}
};

// No rule can say that two dims are cut by the same ranks, so this works on shards.
Tensors move_slices(const Tensors& operands, const Packing& a) {
  const DTensor& x = operands[0];
  const auto& [op, mesh, dim, full, packed, positions] = *a.places;
  const Layout source = with_dim(x.layout(), dim, a.unpacks ? packed : full, full.mesh_dims());
  const Layout target = with_dim(source, dim, a.unpacks ? full : packed, {});
  const Tensor shard = operand_shard(op, x, source);
  const Tensor at =
      positions.reshape(with_extent(Shape::filled(x.ndim(), 1), dim, positions.numel()));
  if (!a.unpacks) return {result_from(x, local::gather(shard, dim, at), target)};
  Tensor out = Tensor::zeros(shard_shape(mesh, target), x.dtype(), shard.device());
  local::scatter(out, dim, at, shard);
  return {result_from(x, out, target)};
}

const BuiltIn<Packing> kPack({
    .name = "masked_select",
    .gradient = [](const OpBackward& backward, const Packing& a) -> Gradients {
      return {kPack({backward.grad()}, {a.places, !a.unpacks})};
    },
    .uses = uses_nothing(),
    .composition = move_slices,
});

/// How the masked dim is to lie: as in `x`, or else as in the mask, where that moves nothing of
/// `x`.
DimLayout choose_cut(const Layout& mask, const Layout& x, int dim) {
  const DimLayout& of_mask = mask.dims()[0];
  const DimLayout cut =
      x.dims()[dim].is_cut() ? x.dims()[dim] : of_mask.keeping(of_mask.mesh_dims() - x.cut_dims());
  // Every rank learns a count for each run of each piece. Where the runs are as fine as the rows of
  // a narrow matrix, that is more than moving the data.
  const int64_t ranks = group_size(x.mesh_shape(), cut.mesh_dims());
  const int64_t runs = ranks * cut.indices(origin(x.mesh_shape())).run_count();
  if (runs <= std::max(4096 + 4 * ranks, cut.extent() / (16 * ranks))) return cut;
  return DimLayout(cut.extent()).cut_by(x.mesh_shape(), cut.mesh_dims());
}

/// For each run of this rank's piece, how many true elements it has up to the end of that run.
Tensor counts_so_far(const Tensor& counted, const Runs& piece) {
  std::vector<int64_t> lasts;
  int64_t end = 0;
  for (const Run run : piece) lasts.push_back((end += run.size()) - 1);
  return local::gather(counted, 0, Tensor::from(lasts).to(counted.device()));
}

/// The layout in which each run of `full` has shrunk to its count. `so_far` is each member's
/// `counts_so_far`, one after another.
DimLayout shrunk(const DimLayout& full, const Shape& mesh, const std::vector<Runs>& pieces,
                 const std::vector<int64_t>& so_far) {
  struct Counted {
    int64_t begin;
    int64_t count;
    size_t member;
  };
  std::vector<Counted> runs;
  for (size_t member = 0; member < pieces.size(); ++member) {
    int64_t before = 0;
    for (const Run run : pieces[member]) {
      const int64_t total = so_far[runs.size()];
      runs.push_back({run.begin, total - std::exchange(before, total), member});
    }
  }
  std::ranges::sort(runs, {}, &Counted::begin);
  std::vector<Runs> packed(pieces.size());
  int64_t extent = 0;
  for (const Counted& run : runs) {
    packed[run.member].append({extent, extent + run.count});
    extent += run.count;
  }
  return {mesh, extent, full.mesh_dims(),
          [&](const Coordinate& at) { return packed[position_along(mesh, full.mesh_dims(), at)]; }};
}

/// The mask where this rank can count it. A rank that passes through a pipeline's stage must know
/// the shape too, so it counts with the ranks of its own stage.
DTensor countable(std::string_view op, const DTensor& mask, const DeviceMesh& mesh) {
  const StageTag* tag = stage_of(mesh);
  if (tag == nullptr) return lifted(mask, mesh);
  if (stage_of(mask.mesh()) != nullptr) {
    fail(
        "{}: its shape depends on values of stage {}, which the other stages cannot know; use "
        "where or masked_fill, or a mask on the whole mesh",
        op, tag->stage());
  }
  if (!tag->whole.is_member()) return lifted(mask, mesh);
  const auto own = static_cast<int>(tag->whole.coordinate()[tag->dim]);
  return viewed_on_stage(mask, make_stage_mesh(tag->whole, tag->dim, {{tag->stage(), own}}));
}

}  // namespace

Compaction::Compaction(std::string_view op, const DTensor& mask, const DTensor& x, int dim,
                       int64_t assumed_count) {
  refuse_capture(op, "its shape depends on values; use where, or masked_fill");
  const DeviceMesh mesh = require_common_mesh(op, x.mesh(), mask.mesh());
  const DTensor keep = countable(op, mask, mesh);
  const DeviceMesh& counting = keep.mesh();
  const DimLayout full =
      choose_cut(keep.layout(),
                 stage_of(mesh) ? layout_on_stage(x, mesh) : lift(x.layout(), x.mesh(), mesh), dim);
  const Tensor counted =
      local::scan(operand_shard(op, keep, Layout(mesh.shape(), {full}, {})), 0, DType::int64);
  Places places{op,
                mesh,
                dim,
                full,
                DimLayout(assumed_count),
                Tensor::empty({assumed_count}, DType::int64, Device::meta)};
  if (counting.is_member()) {
    if (counted.device() == Device::meta) {
      fail(
          "{}: its shape depends on values, and a tensor on meta, as in a dry run, has none; use "
          "where, or masked_fill",
          op);
    }
    std::vector<Runs> pieces;
    Communicator::Rows rows;
    for_each_along(mesh.shape(), full.mesh_dims(), origin(mesh.shape()), [&](const Coordinate& at) {
      rows.push_back(pieces.emplace_back(full.indices(at)).run_count());
    });
    const Coordinate& at = counting.coordinate();
    Tensor so_far = counts_so_far(counted, full.indices(at));
    if (full.is_cut()) {
      const Scoped<std::string_view> serving(RankContext::current().current_op, op);
      so_far = counting.communicator(full.mesh_dims()).all_gather(so_far, rows).wait();
    }
    places.packed = shrunk(full, mesh.shape(), pieces, so_far.to_vector<int64_t>());
    places.positions = mesh.is_member() ? local::true_positions(counted, places.packed.size(at))
                                        : Tensor::empty({places.packed.size(grid_of(mesh).at)},
                                                        DType::int64, Device::meta);
  }
  places_ = std::make_shared<const Places>(std::move(places));
}

DTensor Compaction::indices() const {
  const auto& [op, mesh, dim, full, packed, positions] = *places_;
  const Runs held = full.indices(grid_of(mesh).at);
  return wrap(held.run_count() <= 1
                  ? local::map(MapOp::add, positions, held.first())
                  : local::gather(local::index_tensor(held, positions.device()), 0, positions),
              mesh, Layout(mesh.shape(), {packed}, {}));
}

DTensor Compaction::pack(const DTensor& x) const {
  return kPack({lifted(x, places_->mesh)}, {places_, false});
}

DTensor Compaction::unpack(const DTensor& packed) const {
  return kPack({lifted(packed, places_->mesh)}, {places_, true});
}

}  // namespace tessera::detail
