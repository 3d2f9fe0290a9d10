#include "tessera/dtensor/detail/halo.h"

#include "tessera/base/detail/hash.h"
#include "tessera/collectives/detail/collective.h"
#include "tessera/dtensor/detail/stages.h"
#include "tessera/dtensor/detail/tensor_state.h"
#include "tessera/tensor/detail/local_ops.h"

namespace tessera::detail {
namespace {

Run stretch_at(const Halo::SlidingDim& sliding, const Coordinate& at) {
  return reached(sliding.reach, only_run(sliding.factor.indices(at)));
}

Selection in_both(Selection a, const Selection& b) {
  for (size_t dim = 0; dim < a.size(); ++dim) a[dim] = intersect(a[dim], b[dim]);
  return a;
}

Shape shape_of_box(const Halo::Box& box) {
  Shape shape;
  for (const Run run : box) shape.push_back(run.size());
  return shape;
}

/// The sum of `x` over the dims in which `shape` has the extent 1.
Tensor summed_to(const Tensor& x, const Shape& shape) {
  Dims dims;
  for (int dim = 0; dim < x.ndim(); ++dim) {
    if (x.size(dim) != shape[dim]) dims.push_back(dim);
  }
  if (dims.empty()) return x;
  if (!is_complex(x.dtype())) return local::reduce(ReduceOp::sum, x, dims, x.dtype());
  return local::reduce(ReduceOp::sum, x.view_as_real(), dims, real_type(x.dtype()))
      .view_as_complex();
}

}  // namespace

Halo::Halo(DeviceMesh mesh, Layout layout, std::vector<SlidingDim> sliding)
    : mesh_(std::move(mesh)), layout_(std::move(layout)), sliding_(std::move(sliding)) {
  const Coordinate& at = grid_of(mesh_).at;
  held_ = layout_.indices(at);
  for (const Runs& runs : held_) window_.push_back({0, runs.size()});
  digest_ = layout_.hash();
  for (const SlidingDim& each : sliding_) {
    window_[each.dim] = stretch_at(each, at);
    const auto& [extent, step, first, last, divisor, edge] = each.reach;
    for (const int64_t number : {step, first, last, divisor, static_cast<int64_t>(edge)})
      digest_ = mix(digest_, number);
    digest_ = mix(digest_, each.factor.hash());
  }
  if (mesh_.is_member() && numel(layout_.shape()) > 0) plan_transfers();
}

Shape Halo::window_shape() const { return shape_of_box(window_); }

Selection Halo::needed_at(const Coordinate& at) const {
  Selection needed = held_;
  for (const SlidingDim& each : sliding_)
    needed[each.dim] = indices_in(each.reach, stretch_at(each, at));
  return needed;
}

void Halo::plan_transfers() {
  const Shape& grid = mesh_.shape();
  const Coordinate& own = mesh_.coordinate();
  MeshDimSet varied;
  for (const SlidingDim& each : sliding_) {
    const DimLayout& cut = layout_.dims()[each.dim];
    for_each_along(grid, each.factor.mesh_dims() | cut.mesh_dims(), own, [&](const Coordinate& at) {
      const Runs needed = indices_in(each.reach, stretch_at(each, at));
      if (intersect(needed, cut.indices(at)) != needed) varied |= cut.mesh_dims();
    });
  }
  if (varied.empty()) return;
  group_ = mesh_.communicator(varied);
  const Selection needed = needed_at(own);
  for_each_along(grid, varied, own, [&](const Coordinate& at) {
    if (at == own) return;
    const auto note = [peer = position_along(grid, varied, at)](std::vector<Transfer>& list,
                                                                const Selection& indices) {
      if (numel(shape_of(indices)) > 0) list.push_back({peer, indices});
    };
    note(lent_, in_both(held_, needed_at(at)));
    note(borrowed_, in_both(needed, layout_.indices(at)));
  });
}

Halo::Blocks Halo::exchange(std::string_view op, const Blocks& sent,
                            const std::vector<Transfer>& sends,
                            const std::vector<Transfer>& receives, const Tensor& like) const {
  if (!group_) return {};
  if (const Staging& staging = Staging::current(); staging.running)
    staging.check_group(op, *group_);
  int64_t total = 0;
  for (const Transfer& transfer : receives) total += numel(shape_of(transfer.indices));
  Collective collective{
      .description = {CollectiveKind::all_to_all, like.dtype(), layout_.shape(), digest_},
      .result = Tensor::empty({total}, like.dtype(), like.device())};
  for (size_t i = 0; i < sends.size(); ++i) {
    collective.sends.push_back(
        {sends[i].peer, {sent[i].values, positions_of(sent[i].indices, sends[i].indices)}});
  }
  int64_t first = 0;
  for (const Transfer& transfer : receives) {
    const int64_t count = numel(shape_of(transfer.indices));
    collective.receives.push_back(
        {transfer.peer, {collective.result, std::exchange(first, first + count), count}});
  }
  const Scoped<std::string_view> serving(RankContext::current().current_op, op);
  const Tensor arrived = group_->start(std::move(collective)).wait();
  Blocks blocks;
  first = 0;
  for (const Transfer& transfer : receives) {
    const Shape shape = shape_of(transfer.indices);
    blocks.push_back({transfer.indices, arrived.narrow(0, first, numel(shape)).reshape(shape)});
    first += numel(shape);
  }
  return blocks;
}

void Halo::for_each_overlap(const Block& block, const Box& box, const Tensor& boxed,
                            const std::function<void(const Tensor&, const Tensor&)>& visit) const {
  const std::function<void(size_t, const Tensor&, const Tensor&)> from =
      [&](size_t next, const Tensor& of_block, const Tensor& of_box) {
        if (next == sliding_.size()) return visit(of_block, of_box);
        const int dim = sliding_[next].dim;
        for (const Segment& segment : segments_of(sliding_[next].reach, box[dim])) {
          int64_t before = 0;
          for (const Run run : block.indices[dim]) {
            const auto [place, count, index, step] = segment.within(run);
            if (count > 0) {
              from(next + 1,
                   of_block.narrow(dim, before + index - run.begin, step == 0 ? 1 : count,
                                   step == 0 ? 1 : step),
                   of_box.narrow(dim, place, count));
            }
            before += run.size();
          }
        }
      };
  Tensor values = block.values;
  for (int dim = 0; dim < values.ndim(); ++dim) {
    if (std::ranges::find(sliding_, dim, &SlidingDim::dim) == sliding_.end())
      values = values.narrow(dim, box[dim].begin, box[dim].size());
  }
  if (boxed.numel() > 0) from(0, values, boxed);
}

Halo::Blocks Halo::fetch(std::string_view op, const Tensor& shard) const {
  const Block own{held_, shard};
  Blocks blocks = exchange(op, Blocks(lent_.size(), own), lent_, borrowed_, shard);
  blocks.insert(blocks.begin(), own);
  return blocks;
}

Tensor Halo::read(const Blocks& blocks, const Box& box, Scalar fill) const {
  const Tensor& shard = blocks[0].values;
  Selection positions;
  for (const Run run : box) positions.push_back(run.begin < 0 ? Runs() : Runs{run});
  bool is_held = true;
  bool is_padded = false;
  for (const auto& [dim, reach, factor] : sliding_) {
    const bool is_inside = box[dim].begin >= 0 && box[dim].end <= reach.extent;
    is_padded = is_padded || (!is_inside && reach.edge == PadMode::zeros);
    if (is_inside) positions[dim] = held_[dim].positions_of(positions[dim]);
    is_held = is_held && is_inside && positions[dim].size() == box[dim].size();
  }
  if (is_held) return shard.select(positions);
  const Shape shape = shape_of_box(box);
  Tensor boxed = is_padded ? Tensor::full(shape, fill, shard.dtype(), shard.device())
                           : Tensor::empty(shape, shard.dtype(), shard.device());
  for (const Block& block : blocks) {
    for_each_overlap(block, box, boxed,
                     [](const Tensor& from, const Tensor& to) { local::copy_into(to, from); });
  }
  return boxed;
}

Tensor Halo::send_back(std::string_view op, const Tensor& terms) const {
  const auto share_of = [&](const Selection& indices) {
    const Block block{indices, Tensor::zeros(shape_of(indices), terms.dtype(), terms.device())};
    for_each_overlap(block, window_, terms, [](const Tensor& total, const Tensor& term) {
      local::add_into(total, summed_to(term, total.shape()));
    });
    return block;
  };
  Blocks sent;
  for (const Transfer& transfer : borrowed_) sent.push_back(share_of(transfer.indices));
  Tensor shard = share_of(held_).values;
  for (const Block& block : exchange(op, sent, borrowed_, lent_, terms)) {
    const Selection positions = positions_of(held_, block.indices);
    const Tensor total = shard.select(positions).clone();
    local::add_into(total, block.values);
    shard.write(positions, total);
  }
  return shard;
}

}  // namespace tessera::detail
