#include "tessera/ops/padding.h"

#include "tessera/base/detail/bounded_cache.h"
#include "tessera/dtensor/detail/capturing.h"
#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/detail/sliding.h"

namespace tessera {
namespace {

using namespace detail;

/// The exchange of `with_halo`, and a tensor whose shards are the ranks' windows.
struct HaloPlan {
  DeviceMesh mesh;
  Layout source;
  Halo halo;
  Layout windows;
  /// An empty shard reaches nothing, so its window is not the halo's.
  bool is_empty;
};

HaloPlan plan_halo(const DeviceMesh& mesh, const Layout& source, const Shape& widths,
                   PadMode edge) {
  const Shape& grid = mesh.shape();
  std::vector<Halo::SlidingDim> sliding;
  std::vector<DimLayout> dims = source.dims();
  for (int dim = 0; dim < source.ndim(); ++dim) {
    const int64_t width = widths[dim];
    const DimLayout& cut = source.dims()[dim];
    if (width == 0) continue;
    if (in_single_runs(cut, grid) != cut)
      fail("with_halo: in {} a rank has several runs of dim {}; redistribute it to a plain Shard",
           source, dim);
    sliding.push_back({dim, {cut.extent(), 1, -width, width, 1, edge}, cut});
    std::vector<int64_t> starts = {0};
    for_each_along(grid, cut.mesh_dims(), origin(grid), [&](const Coordinate& at) {
      starts.push_back(starts.back() + cut.size(at) + 2 * width);
    });
    dims[dim] = DimLayout(grid, starts.back(), cut.mesh_dims(), [&](const Coordinate& at) {
      const int position = position_along(grid, cut.mesh_dims(), at);
      return Runs::range(starts[position], starts[position + 1]);
    });
  }
  return {mesh, source, Halo(mesh, source, std::move(sliding)), Layout(grid, std::move(dims), {}),
          numel(shard_shape(mesh, source)) == 0};
}

struct HaloExchange {
  std::shared_ptr<const HaloPlan> plan;
  bool sends_back = false;

  void describe(AttributeWriter& /*writer*/) const {}
};

DTensor exchange_halo(const DTensor& x, const HaloExchange& a) {
  const auto& [mesh, source, halo, windows, is_empty] = *a.plan;
  const DTensor given = lifted(x, mesh);
  const Tensor shard = operand_shard("with_halo", given, a.sends_back ? windows : source);
  if (a.sends_back) {
    const Tensor terms =
        is_empty ? Tensor::zeros(halo.window_shape(), shard.dtype(), shard.device()) : shard;
    return result_from(given, halo.send_back("with_halo", terms), source);
  }
  const Halo::Blocks blocks = halo.fetch("with_halo", shard);
  return result_from(given,
                     is_empty
                         ? Tensor::zeros(shard_shape(mesh, windows), shard.dtype(), shard.device())
                         : halo.read(blocks, halo.window()),
                     windows);
}

const BuiltIn<HaloExchange> kWithHalo({
    .name = "with_halo",
    .gradient = [](const OpBackward& backward, const HaloExchange& a) -> Gradients {
      return {kWithHalo({backward.grad()}, {a.plan, !a.sends_back})};
    },
    .uses = uses_nothing(),
    .composition = [](const Tensors& x, const HaloExchange& a) -> Tensors {
      return {exchange_halo(x[0], a)};
    },
});

void check_edge(std::string_view op, const DTensor& x, int dim, int64_t width, PadMode mode) {
  if (width < 0 || width > int64_t{1} << 30)
    fail("{}: it is to add {} indices at an end of dim {}; give 0 to 2^30", op, width, dim);
  if (mode != PadMode::zeros && width > 0 && x.size(dim) == 0)
    fail("{}: dim {} of the shape {} is empty, so it can only be padded with zeros", op, dim,
         x.shape());
}

}  // namespace

DTensor pad(const DTensor& x, int dim, int64_t before, int64_t after, PadMode mode) {
  const Composition steps("pad");
  dim = wrap_dim("pad", dim, x.ndim());
  for (const int64_t width : {before, after}) check_edge("pad", x, dim, width, mode);
  const int64_t extent = x.size(dim);
  return taps_of(
      x, {dim,
          {.extent = extent, .padding = before, .edge = extent == 0 ? PadMode::zeros : mode},
          extent + before + after})[0];
}

DTensor with_halo(const DTensor& x, const Shape& widths, PadMode edge,
                  const Placements& grad_placements) {
  refuse_capture("with_halo", "local values depend on the layout; define an op with a sliding dim");
  if (widths.size() != x.ndim())
    fail("with_halo: the widths are {}; give one for each dim of the shape {}", widths, x.shape());
  for (int dim = 0; dim < x.ndim(); ++dim) check_edge("with_halo", x, dim, widths[dim], edge);
  const Layout source = x.layout().reduced();
  CacheKey key = {key_of(&MeshState::of(x.mesh())), key_of(source.identity()),
                  static_cast<uint64_t>(edge)};
  key.append(widths);
  const auto plan = RankContext::current().state<BoundedCache<HaloPlan>>().get(
      key, [&] { return plan_halo(x.mesh(), source, widths, edge); });
  const DTensor windows = kWithHalo({x}, {plan});
  if (grad_placements.empty()) return windows.to_local();
  if (std::ssize(grad_placements) != x.mesh().ndim())
    fail("with_halo: grad_placements are {}; give one for each dim of {}", grad_placements,
         x.mesh());
  // The windows have other sizes than the shards that the caller knows of.
  Placements of_windows = windows.placements();
  for (const int dim : (MeshDimSet::all(x.mesh().ndim()) - windows.layout().cut_dims()).list())
    of_windows[dim] = grad_placements[dim];
  return windows.to_local(of_windows);
}

}  // namespace tessera
