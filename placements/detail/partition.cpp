#include "tessera/placements/detail/partition.h"

#include "tessera/placements/detail/chunks.h"

namespace tessera::detail {
namespace {

/// The indices `row * width + column`.
Runs product(const Runs& rows, const Runs& columns, int64_t width) {
  Runs all;
  if (columns.empty()) return all;
  for (const Run run : rows) {
    if (columns.size() == width) {
      all.append({run.begin * width, run.end * width});
      continue;
    }
    for (int64_t row = run.begin; row < run.end; ++row) {
      for (const Run part : columns) all.append({row * width + part.begin, row * width + part.end});
    }
  }
  return all;
}

/// The rows and columns whose product `piece` is, if it is one.
std::optional<std::pair<Runs, Runs>> as_product(const Runs& piece, int64_t width) {
  Runs rows;
  Runs columns;
  const int64_t first = piece.first() / width * width;
  int64_t next_row = 0;
  for (const Run run : piece) {
    columns.append({run.begin - first, std::min(run.end - first, width)});
    rows.append({std::max(next_row, run.begin / width), ceil_div(run.end, width)});
    next_row = ceil_div(run.end, width);
  }
  if (rows.size() * columns.size() != piece.size() || product(rows, columns, width) != piece) {
    return std::nullopt;
  }
  return std::pair(std::move(rows), std::move(columns));
}

/// Tries to give the rows to the mesh dims `outer_dims` and the columns to the others.
std::optional<std::pair<Partition, Partition>> separate(
    const Partition& whole, const std::vector<std::pair<Runs, Runs>>& products, int64_t width,
    MeshDimSet outer_dims) {
  const Shape& mesh = whole.mesh_shape;
  Partition outer{mesh, whole.extent / width, outer_dims, {}};
  Partition inner{mesh, width, whole.dims - outer_dims, {}};
  const auto fill = [&](Partition& side, Runs std::pair<Runs, Runs>::*member) {
    const Dims dims = side.dims.list();
    const Shape sizes = pick(mesh, dims);
    side.pieces.resize(numel(sizes));
    bool agrees = true;
    size_t index = 0;
    for_each_along(mesh, whole.dims, origin(mesh), [&](const Coordinate& at) {
      const Runs& found = products[index++].*member;
      Runs& piece = side.pieces[ravel(pick(at, dims), sizes)];
      if (piece.empty()) piece = found;
      agrees = agrees && (found.empty() || found == piece);
    });
    // If both sides add up, their products have no room for an index that the pieces lack.
    int64_t total = 0;
    for (const Runs& piece : side.pieces) total += piece.size();
    return agrees && total == side.extent;
  };
  if (!fill(outer, &std::pair<Runs, Runs>::first) || !fill(inner, &std::pair<Runs, Runs>::second)) {
    return std::nullopt;
  }
  return std::pair(std::move(outer), std::move(inner));
}

}  // namespace

Runs indices_of(const Shape& mesh_shape, const DimFactor& factor, const Coordinate& at) {
  // Planning asks this thousands of times, mostly of plain chunks, which leave a single run.
  const auto is_plain = [](const Cut& cut) { return cut.split.kind() == Split::Kind::chunks; };
  if (std::ranges::all_of(factor.cuts, is_plain)) {
    Run run{0, factor.size};
    for (const Cut& cut : factor.cuts)
      run = chunk_of_run(run, 1, mesh_shape[cut.mesh_dim], at[cut.mesh_dim]);
    return {run};
  }
  Runs piece = Runs::range(0, factor.size);
  int64_t parent = 0;
  for (const Cut& cut : factor.cuts) {
    const int64_t parts = mesh_shape[cut.mesh_dim];
    piece = cut.split.piece(piece, parent, parts, at[cut.mesh_dim]);
    parent = parent * parts + at[cut.mesh_dim];
  }
  return piece;
}

Runs indices_of(const Shape& mesh_shape, std::span<const DimFactor> factors, const Coordinate& at) {
  Runs indices = indices_of(mesh_shape, factors[0], at);
  for (const DimFactor& factor : factors.subspan(1)) {
    indices = product(indices, indices_of(mesh_shape, factor, at), factor.size);
  }
  return indices;
}

MeshDimSet mesh_dims_of(std::span<const DimFactor> factors) {
  MeshDimSet dims;
  for (const DimFactor& factor : factors) {
    for (const Cut& cut : factor.cuts) dims |= MeshDimSet::of(cut.mesh_dim);
  }
  return dims;
}

int64_t extent_of(std::span<const DimFactor> factors) {
  int64_t extent = 1;
  for (const DimFactor& factor : factors) extent *= factor.size;
  return extent;
}

Partition tabulate(const Shape& mesh_shape, std::span<const DimFactor> factors) {
  Partition partition{mesh_shape, extent_of(factors), mesh_dims_of(factors), {}};
  for_each_along(mesh_shape, partition.dims, origin(mesh_shape), [&](const Coordinate& at) {
    partition.pieces.push_back(indices_of(mesh_shape, factors, at));
  });
  return partition;
}

std::optional<std::pair<Partition, Partition>> factorize(const Partition& partition,
                                                         int64_t inner) {
  std::vector<std::pair<Runs, Runs>> products;
  for (const Runs& piece : partition.pieces) {
    auto sides = as_product(piece, inner);
    if (!sides) return std::nullopt;
    products.push_back(std::move(*sides));
  }
  // Counting up meets a set of inner mesh dims before any of its supersets.
  const Dims dims = partition.dims.list();
  for (uint32_t choice = 0; choice < 1U << dims.size(); ++choice) {
    MeshDimSet outer_dims;
    for (int i = 0; i < dims.size(); ++i) {
      if ((choice >> i & 1U) == 0) outer_dims |= MeshDimSet::of(dims[i]);
    }
    if (auto sides = separate(partition, products, inner, outer_dims)) return sides;
  }
  return std::nullopt;
}

}  // namespace tessera::detail
