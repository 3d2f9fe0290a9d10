#include "tessera/dtensor/detail/offers.h"

#include <map>

#include "tessera/dtensor/detail/reach.h"

namespace tessera::detail {
namespace {

void add_once(std::vector<DimLayout>& layouts, const DimLayout& layout) {
  if (std::ranges::find(layouts, layout) == layouts.end()) layouts.push_back(layout);
}

/// The layout of each factor of a cut dim. Where the pieces are no products, the same mesh dims
/// cut the outer factor into chunks, which moves only the edges.
std::vector<DimLayout> factor_layouts(const Rule& rule, const Dims& factors, DimLayout rest,
                                      const Shape& mesh_shape) {
  std::vector<DimLayout> layouts;
  for (int i = 0; i + 1 < factors.size(); ++i) {
    const int64_t extent = rule.factors()[factors[i]].extent;
    const int64_t inner = rest.extent() / extent;
    auto sides = rest.unmerge(inner);
    layouts.push_back(sides ? sides->first
                            : DimLayout(extent).cut_by(mesh_shape, rest.mesh_dims()));
    rest = sides ? sides->second : DimLayout(inner);
  }
  layouts.push_back(rest);
  return layouts;
}

struct WindowLayout {
  Window window;
  DimLayout layout;
};

/// A layout of the whole factor in which those `windows` that `dims` cut keep their data. An index
/// outside them goes with the one before it, or the first.
DimLayout around_windows(int64_t extent, const std::vector<WindowLayout>& windows, MeshDimSet dims,
                         const Shape& mesh) {
  const auto number = [&](const Coordinate& at) { return position_along(mesh, dims, at); };
  std::map<int64_t, int64_t> owner_from;
  for (const WindowLayout& known : windows) {
    if (known.layout.mesh_dims() != dims) continue;
    for_each_along(mesh, dims, origin(mesh), [&](const Coordinate& at) {
      for (const Run run : known.window.image(known.layout.indices(at))) {
        owner_from.emplace(run.begin, number(at));
      }
    });
  }
  std::vector<Runs> pieces(group_size(mesh, dims));
  for (auto at = owner_from.begin(); at != owner_from.end(); ++at) {
    const auto next = std::next(at);
    pieces[at->second].append({at == owner_from.begin() ? 0 : at->first,
                               next == owner_from.end() ? extent : next->first});
  }
  return {mesh, extent, dims, [&](const Coordinate& at) { return pieces[number(at)]; }};
}

}  // namespace

std::vector<std::vector<DimLayout>> collect_offers(const Rule& rule,
                                                   const std::vector<Layout>& operands) {
  const Shape& mesh = operands[0].mesh_shape();
  const size_t count = rule.factors().size();
  std::vector<std::vector<DimLayout>> offers(count);
  std::vector<std::vector<WindowLayout>> windows(count);
  for (size_t i = 0; i < operands.size(); ++i) {
    for (int d = 0; d < operands[i].ndim(); ++d) {
      const Rule::Dim& dim = rule.operands()[i][d];
      const DimLayout& layout = operands[i].dims()[d];
      if (!layout.is_cut() || dim.factors.empty()) continue;
      if (dim.reach) {
        const DimLayout offer =
            factor_following(*dim.reach, layout, rule.factors()[dim.factors[0]].extent, mesh);
        if (offer.is_cut()) add_once(offers[dim.factors[0]], offer);
        continue;
      }
      if (dim.part) {
        windows[dim.factors[0]].push_back({*dim.part, layout});
        continue;
      }
      const std::vector<DimLayout> layouts = factor_layouts(rule, dim.factors, layout, mesh);
      for (int j = 0; j < dim.factors.size(); ++j) {
        if (layouts[j].is_cut()) add_once(offers[dim.factors[j]], layouts[j]);
      }
    }
  }
  for (size_t factor = 0; factor < count; ++factor) {
    std::vector<MeshDimSet> tried;
    for (const WindowLayout& known : windows[factor]) {
      const MeshDimSet dims = known.layout.mesh_dims();
      if (std::ranges::find(tried, dims) != tried.end()) continue;
      tried.push_back(dims);
      add_once(offers[factor],
               around_windows(rule.factors()[factor].extent, windows[factor], dims, mesh));
    }
    if (rule.factors()[factor].role == Rule::Role::whole) offers[factor].clear();
  }
  if (const std::optional<int> pinned = rule.pinned()) {
    for (int d = 0; d < operands[*pinned].ndim(); ++d) {
      const DimLayout& layout = operands[*pinned].dims()[d];
      for (const Rule::Factor factor : rule.operands()[*pinned][d].factors) {
        offers[factor].assign(layout.is_cut() ? 1 : 0, layout);
      }
    }
  }
  return offers;
}

std::vector<DimLayout> layouts_along(const std::vector<DimLayout>& offers, MeshDimSet dims,
                                     const Shape& mesh_shape) {
  std::vector<DimLayout> layouts;
  for (const DimLayout& offer : offers) {
    if (offer.mesh_dims().contains(dims)) add_once(layouts, offer.keeping(dims));
  }
  if (!layouts.empty()) return layouts;
  for (const DimLayout& offer : offers) {
    add_once(layouts, offer.keeping(dims).cut_by(mesh_shape, dims - offer.mesh_dims()));
  }
  return layouts;
}

std::vector<DimLayout> lay_out_term(const Rule::Term& term, const std::vector<DimLayout>& factors,
                                    const Shape& mesh_shape, const Layout* source) {
  std::vector<DimLayout> dims;
  dims.reserve(term.size());
  for (const Rule::Dim& dim : term) {
    DimLayout layout = dim.factors.empty() ? DimLayout() : factors[dim.factors[0]];
    for (int i = 1; i < dim.factors.size(); ++i) {
      layout = DimLayout::merge(layout, factors[dim.factors[i]]);
    }
    if (dim.reach) {
      layout = source ? source->dims()[dims.size()].keeping(layout.mesh_dims())
                      : dim_following(*dim.reach, layout, mesh_shape);
    }
    dims.push_back(dim.part ? layout.window(*dim.part) : layout);
  }
  return dims;
}

}  // namespace tessera::detail
