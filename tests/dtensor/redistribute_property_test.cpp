// Tensors whose values are their own global indices go between random layouts on random meshes.

#include <algorithm>
#include <cmath>

#include "tessera/dtensor/distribute.h"
#include "tessera/dtensor/local_values.h"
#include "tessera/dtensor/redistribute.h"

#include "tests/support/drawn_layout.h"
#include "tests/support/testing.h"
#include "tests/support/traffic.h"

namespace tessera::testing {
namespace {

DeviceMesh draw_root(Dice& dice, const World& world) {
  std::vector<int> ranks = dice.permutation(world.size());
  if (dice.one_in(3)) ranks.resize(1 + dice.below(world.size()));
  if (dice.one_in(2)) std::sort(ranks.begin(), ranks.end());
  return {world, draw_mesh_shape(dice, std::ssize(ranks)), {.ranks = ranks}};
}

/// `root` itself, or what some slicing, flattening and unflattening makes of it.
DeviceMesh draw_view(Dice& dice, const DeviceMesh& root) {
  DeviceMesh mesh = root;
  for (int step = 0; step < 3 && !dice.one_in(3); ++step) {
    std::vector<std::string> names;
    for (const int dim : dice.permutation(mesh.ndim())) names.push_back(mesh.names()[dim]);
    names.resize(1 + dice.below(mesh.ndim()));
    const std::string name = "new" + std::to_string(step);
    const int64_t outer = dice.divisor(mesh.size(names[0]));
    const int kind = dice.below(3);
    const DeviceMesh next = kind == 0 ? mesh.slice(names)
                            : kind == 1
                                ? mesh.flatten(names, name)
                                : mesh.unflatten(names[0], {{name, outer}, {name + "'", -1}});
    // Dims that run across those of the root make a root of their own, another one on each slice.
    if (next.root() == root || next.size() == root.size()) mesh = next;
  }
  return mesh;
}

/// Term `t` of `count` unequal ones that reduce to `value`.
double term(ReduceOp op, int64_t value, int64_t t, int64_t count) {
  const auto whole = static_cast<double>(value);
  const bool decides = t == value % count;
  const auto other = [&](int64_t i) { return static_cast<double>(1 + (value + 2 * i) % 5); };
  if (op == ReduceOp::max) return decides ? whole : whole - other(t);
  if (op == ReduceOp::min) return decides ? whole : whole + other(t);
  if (op == ReduceOp::prod) return !decides ? -1 : count % 2 == 0 ? -whole : whole;
  if (!decides) return other(t);
  double rest = op == ReduceOp::avg ? whole * static_cast<double>(count) : whole;
  for (int64_t i = 0; i < count; ++i) rest -= i == t ? 0 : other(i);
  return rest;
}

double reduced(ReduceOp op, const std::vector<double>& terms) {
  double result = terms[0];
  for (size_t i = 1; i < terms.size(); ++i) {
    result = op == ReduceOp::max    ? std::max(result, terms[i])
             : op == ReduceOp::min  ? std::min(result, terms[i])
             : op == ReduceOp::prod ? result * terms[i]
                                    : result + terms[i];
  }
  return op == ReduceOp::avg ? result / static_cast<double>(terms.size()) : result;
}

Indices own_elements(const DeviceMesh& mesh, const DrawnLayout& layout) {
  return mesh.is_member() ? layout.elements(mesh.coordinate()) : Indices();
}

Tensor indexed_shard(const DeviceMesh& mesh, const DrawnLayout& layout, DType dtype) {
  if (!mesh.is_member()) return Tensor::empty({0}, dtype);
  const Shape sizes = detail::pick(mesh.shape(), layout.pending_dims());
  const int64_t t = detail::ravel(detail::pick(mesh.coordinate(), layout.pending_dims()), sizes);
  std::vector<double> values;
  for (const int64_t index : own_elements(mesh, layout)) {
    values.push_back(term(layout.op(), index, t, numel(sizes)));
  }
  return Tensor::from(values, layout.local_shape(mesh.coordinate())).to(dtype);
}

void check_holds_its_indices(const DTensor& x, const DeviceMesh& mesh, const DrawnLayout& layout) {
  REQUIRE(x.mesh() == mesh);
  REQUIRE(x.placements() == layout.placements());
  if (!mesh.is_member()) {
    REQUIRE(x.local().numel() == 0);
    return;
  }
  REQUIRE(x.local().shape() == layout.local_shape(mesh.coordinate()));
  const Indices expected = own_elements(mesh, layout);
  const std::vector<double> all = mesh.communicator(MeshDimSet::of(layout.pending_dims()))
                                      .all_gather(x.local().reshape({x.local().numel()}))
                                      .wait()
                                      .to_vector<double>();
  Indices found;
  for (size_t i = 0; i < expected.size(); ++i) {
    std::vector<double> terms;
    for (size_t at = i; at < all.size(); at += expected.size()) terms.push_back(all[at]);
    // Only a mean can round.
    const double value = reduced(layout.op(), terms);
    found.push_back(std::abs(value - std::round(value)) < 1e-9 ? std::llround(value) : -1);
  }
  REQUIRE(found == expected);
}

int64_t count_lacking(const Indices& held, const Indices& wanted) {
  return std::count_if(wanted.begin(), wanted.end(), [&](int64_t index) {
    return !std::binary_search(held.begin(), held.end(), index);
  });
}

std::vector<ReduceOp> draw_reductions(Dice& dice, DType dtype) {
  if (!dice.one_in(3)) return {};
  std::vector<ReduceOp> ops = {ReduceOp::sum, ReduceOp::max, ReduceOp::min, ReduceOp::prod};
  if (dtype == DType::float64) ops.insert(ops.end(), 2, ReduceOp::avg);
  return ops;
}

void check_journey(Dice& dice, const DeviceMesh& from, const DeviceMesh& to) {
  const Shape shape = draw_shape(dice, 3);
  const auto dtype = dice.pick<DType>({DType::float64, DType::float32, DType::int32});
  const DrawnLayout source(dice, shape, from.shape(), draw_reductions(dice, dtype));
  const DrawnLayout target(dice, shape, to.shape(), draw_reductions(dice, dtype));
  INFO(shape, " from ", to_string(source.placements()), " on ", from, " to ",
       to_string(target.placements()), " on ", to);
  Tensor shard = indexed_shard(from, source, dtype);
  if (dice.one_in(3) && shard.ndim() > 0) shard = shard.transpose(0, -1).clone().transpose(0, -1);
  const DTensor x = from_local(shard, from, source.placements(), {.shape = shape});

  const Traffic traffic;
  DTensor y;
  if (dice.one_in(2)) {
    y = x.redistribute(to, target.placements());
  } else {
    PendingDTensor first = redistribute_async(x, to, target.placements());
    y = first.wait();
    REQUIRE(first.done());
  }
  if (source.pending_dims().empty() && target.pending_dims().empty()) {
    const int64_t lacking = count_lacking(own_elements(from, source), own_elements(to, target));
    REQUIRE(traffic.bytes == lacking * item_size(dtype));
    REQUIRE(traffic.names.size() <= 1);
  }
  check_holds_its_indices(y, to, target);
  check_holds_its_indices(x, from, source);
}

/// Whether all who hold the data see two equal meshes, while other ranks would wait for it.
bool is_refused(const DeviceMesh& from, const DeviceMesh& to) {
  const Tensor differs =
      Tensor::from<bool>({from != to && from.is_member(), from != to && to.is_member()});
  const auto any = from.world().communicator().all_reduce(differs).wait().to_vector<bool>();
  return !any[0] && any[1];
}

void for_seeds(int usual, const std::function<void(World&, Dice&)>& check) {
  on_ranks({2, 3, 4, 6, 8, 12}, [&](World& world) {
    for (int seed = 0; seed < seed_count(usual); ++seed) {
      INFO("seed ", seed);
      Dice dice(100 * seed + world.size());
      check(world, dice);
    }
  });
}

RANKS_TEST("any layout turns into any other, and each rank receives exactly what it lacks") {
  for_seeds(80, [](World& world, Dice& dice) {
    const DeviceMesh mesh = draw_view(dice, draw_root(dice, world));
    check_journey(dice, mesh, mesh);
  });
}

RANKS_TEST("a tensor moves between any two views of one root mesh") {
  for_seeds(50, [](World& world, Dice& dice) {
    const DeviceMesh root = draw_root(dice, world);
    const DeviceMesh from = draw_view(dice, root);
    check_journey(dice, from, draw_view(dice, root));
  });
}

RANKS_TEST("a tensor moves between unrelated meshes, which may share any of their ranks") {
  for_seeds(50, [](World& world, Dice& dice) {
    const DeviceMesh from = draw_view(dice, draw_root(dice, world));
    const DeviceMesh to = draw_view(dice, draw_root(dice, world));
    if (!is_refused(from, to)) check_journey(dice, from, to);
  });
}

RANKS_TEST("distribute_tensor gives every rank its indices, from any source or from own copies") {
  for_seeds(20, [](World& world, Dice& dice) {
    const DeviceMesh mesh = draw_view(dice, draw_root(dice, world));
    const Shape shape = draw_shape(dice, 3);
    const DrawnLayout layout(dice, shape, mesh.shape(), draw_reductions(dice, DType::float64));
    INFO(shape, " as ", to_string(layout.placements()), " on ", mesh);
    const Tensor whole = iota(shape, DType::float64);
    const int source = dice.pick(mesh.ranks());
    const bool passes = world.rank() == source || !mesh.is_member();
    check_holds_its_indices(
        distribute_tensor(passes ? whole : Tensor(), mesh, layout.placements(), {.source = source}),
        mesh, layout);
    check_holds_its_indices(
        distribute_tensor(whole, mesh, layout.placements(), {.from_own_copy = true}), mesh, layout);
  });
}

RANKS_TEST("from_local learns the global shape from the pieces of any layout") {
  for_seeds(20, [](World& world, Dice& dice) {
    const DeviceMesh mesh = draw_view(dice, draw_root(dice, world));
    const Shape shape = draw_shape(dice, 3);
    const DrawnLayout layout(dice, shape, mesh.shape(), draw_reductions(dice, DType::float64));
    INFO(shape, " as ", to_string(layout.placements()), " on ", mesh);
    if (!mesh.is_member()) return;
    const DTensor x =
        from_local(indexed_shard(mesh, layout, DType::float64), mesh, layout.placements());
    REQUIRE(distance(x.full_tensor().local(), iota(shape)) < 1e-9);
  });
}

}  // namespace
}  // namespace tessera::testing
