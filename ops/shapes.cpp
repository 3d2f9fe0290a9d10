#include "tessera/ops/shapes.h"

#include "tessera/ops/detail/support.h"

namespace tessera {
namespace {

using namespace detail;

/// So many consecutive dims of the operand become so many of the result.
struct DimGroup {
  int from;
  int to;
};
using Groups = SmallVector<DimGroup>;

/// The attributes are the number of groups, the groups and the shape. No group has several dims on
/// both sides.
Rule reshape_rule(const Signature& call) {
  const Shape& source = call.shapes[0];
  const auto groups = static_cast<int>(call.attributes[0]);
  const int64_t* target = call.attributes.data() + 1 + 2 * groups;
  Rule rule;
  Rule::Term operand;
  Rule::Term result;
  for (int g = 0; g < groups; ++g) {
    const int64_t from = call.attributes[1 + 2 * g];
    const int64_t to = call.attributes[2 + 2 * g];
    const bool divides = from == 1 && to > 1;
    Rule::Term& fine = divides ? result : operand;
    Dims factors;
    for (int64_t i = 0; i < (divides ? to : from); ++i) {
      const int64_t extent =
          divides ? target[result.size()] : source[static_cast<int>(operand.size())];
      // Of a cut dim that is dropped, one rank has the values and the others count as zeros.
      factors.push_back(to == 0 ? rule.reduced(extent) : rule.free(extent));
      fine.emplace_back(factors.back());
    }
    if (divides) operand.push_back(Rule::Dim::product(factors));
    for (int64_t i = 0; !divides && i < to; ++i) result.push_back(Rule::Dim::product(factors));
  }
  return rule.operand(operand).result(result, call.dtypes[0]).rearranges({0}).work(0);
}

struct Regrouping {
  Groups groups;
  Shape shape;

  void describe(AttributeWriter& writer) const {
    Dims counts = {groups.size()};
    for (const DimGroup group : groups) counts.append(Dims{group.from, group.to});
    writer.for_rule("groups", counts);
    writer.for_rule("shape", shape);
  }
};

const BuiltIn<Regrouping> kReshape({.name = "reshape",
                                    .rule = reshape_rule,
                                    .kernel =
                                        [](const Call& call, const Regrouping& /*attributes*/) {
                                          return call[0].numel() == numel(call.shape())
                                                     ? call[0].reshape(call.shape())
                                                     : Tensor::zeros(call.shape(), call.dtype(),
                                                                     call.device());
                                        },
                                    .gradient = [](const OpBackward& backward,
                                                   const Regrouping& a) -> Gradients {
                                      Regrouping back{a.groups, backward.shape(0)};
                                      for (DimGroup& group : back.groups)
                                        std::swap(group.from, group.to);
                                      return {kReshape({backward.grad()}, back)};
                                    },
                                    .uses = uses_nothing()},
                                   {.role = Role::view});

DTensor regroup(const DTensor& x, const Groups& groups, const Shape& shape) {
  return kReshape({x}, {groups, shape});
}

struct Permutation {
  Dims order;

  void describe(AttributeWriter& writer) const { writer.for_rule("order", order); }
};

const BuiltIn<Permutation> kPermute(
    {.name = "permute",
     .rule = [](const Signature& call) -> Rule {
       Rule rule;
       const Rule::Term term = rule.free(call.shapes[0]);
       Rule::Term permuted;
       for (const int64_t dim : call.attributes) permuted.push_back(term[dim]);
       return rule.operand(term).result(permuted, call.dtypes[0]).rearranges({0}).work(0);
     },
     .kernel = [](const Call& call, const Permutation& a) { return call[0].permute(a.order); },
     .gradient = [](const OpBackward& backward, const Permutation& a) -> Gradients {
       Permutation back = a;
       for (int dim = 0; dim < a.order.size(); ++dim) back.order[a.order[dim]] = dim;
       return {kPermute({backward.grad()}, back)};
     },
     .uses = uses_nothing()},
    {.role = Role::view});

struct Expansion {
  Shape shape;

  void describe(AttributeWriter& writer) const { writer.for_rule("shape", shape); }
};

Rule expand_rule(const Signature& call) {
  Shape shape;
  shape.append(call.attributes);
  check_shape("expand", shape);
  if (broadcast_shapes("expand", call.shapes[0], shape) != shape) {
    fail("expand: the shape {} does not broadcast to {}", call.shapes[0], shape);
  }
  Rule rule;
  const Rule::Term term = rule.free(shape);
  return rule.operand(rule.broadcast(term, call.shapes[0]))
      .result(term, call.dtypes[0])
      .rearranges({0})
      .work(0);
}

const BuiltIn<Expansion> kExpand({.name = "expand",
                                  .rule = expand_rule,
                                  .kernel =
                                      [](const Call& call, const Expansion& /*attributes*/) {
                                        return call[0].expand(call.shape());
                                      },
                                  .gradient = pass_gradient,
                                  .uses = uses_nothing()},
                                 {.role = Role::view});

/// `group` at `dim`, among dims that stay as they are.
Groups one_group(int ndim, int dim, DimGroup group) {
  Groups groups = Groups::filled(ndim - group.from, {1, 1});
  groups.insert(dim, group);
  return groups;
}

/// The smallest groups with the same number of elements on both sides.
Groups match(const Shape& source, const Shape& target) {
  if (numel(source) == 0) return {{source.size(), target.size()}};
  Groups groups;
  for (int i = 0, j = 0; i < source.size() || j < target.size();) {
    DimGroup group{1, 1};
    if (i == source.size() || (j < target.size() && target[j] == 1 && source[i] != 1)) {
      group = {0, 1};
    } else if (j == target.size()) {
      group = {1, 0};
    } else {
      for (int64_t have = source[i], want = target[j]; have != want;) {
        have < want ? have *= source[i + group.from++] : want *= target[j + group.to++];
      }
    }
    groups.push_back(group);
    i += group.from;
    j += group.to;
  }
  return groups;
}

}  // namespace

DTensor reshape(const DTensor& x, const Shape& shape) {
  const Shape target = infer_shape("reshape", x.shape(), shape);
  const Groups groups = match(x.shape(), target);
  const auto is_tangled = [](DimGroup group) { return group.from > 1 && group.to > 1; };
  if (std::ranges::none_of(groups, is_tangled)) return regroup(x, groups, target);
  // [6, 4] to [4, 6] has no factors in common, so it goes through [24].
  Groups merging;
  Groups dividing;
  Shape merged;
  int dim = 0;
  for (const DimGroup group : groups) {
    const int between = group.from > 0 && group.to > 0 ? 1 : 0;
    if (group.from > 0) merging.push_back({group.from, between});
    if (group.to > 0) dividing.push_back({between, group.to});
    if (between > 0) merged.push_back(numel(x.shape().slice(dim, dim + group.from)));
    dim += group.from;
  }
  return regroup(regroup(x, merging, merged), dividing, target);
}

DTensor flatten(const DTensor& x, int first, int last) {
  first = wrap_dim("flatten", first, std::max(x.ndim(), 1));
  last = wrap_dim("flatten", last, std::max(x.ndim(), 1));
  if (x.ndim() == 0) return unsqueeze(x, 0);
  if (first > last) fail("flatten: the first dim, {}, comes after the last, {}", first, last);
  Shape shape = x.shape().slice(0, first);
  shape.push_back(numel(x.shape().slice(first, last + 1)));
  shape.append(x.shape().slice(last + 1, x.ndim()));
  return regroup(x, one_group(x.ndim(), first, {last - first + 1, 1}), shape);
}

DTensor unflatten(const DTensor& x, int dim, const Shape& sizes) {
  dim = wrap_dim("unflatten", dim, x.ndim());
  Shape shape = x.shape().slice(0, dim);
  shape.append(infer_shape("unflatten", {x.shape()[dim]}, sizes));
  shape.append(x.shape().slice(dim + 1, x.ndim()));
  return regroup(x, one_group(x.ndim(), dim, {1, sizes.size()}), shape);
}

DTensor squeeze(const DTensor& x, const DimList& dims) {
  const Dims chosen = resolve("squeeze", dims, x.ndim());
  Groups groups;
  Shape shape;
  for (int dim = 0; dim < x.ndim(); ++dim) {
    const bool stays = x.shape()[dim] != 1 || !chosen.contains(dim);
    groups.push_back({1, stays ? 1 : 0});
    if (stays) shape.push_back(x.shape()[dim]);
  }
  return regroup(x, groups, shape);
}

DTensor unsqueeze(const DTensor& x, int dim) {
  dim = wrap_dim("unsqueeze", dim, x.ndim() + 1);
  Shape shape = x.shape();
  shape.insert(dim, 1);
  return regroup(x, one_group(x.ndim(), dim, {0, 1}), shape);
}

DTensor permute(const DTensor& x, const Dims& order) {
  if (order.size() != x.ndim()) {
    fail("permute: {} does not list each dim of the shape {}", order, x.shape());
  }
  return kPermute({x}, {wrap_dims("permute", order, x.ndim())});
}

DTensor transpose(const DTensor& x, int dim0, int dim1) {
  Dims order = all_dims(std::max(x.ndim(), 1));
  std::swap(order[wrap_dim("transpose", dim0, order.size())],
            order[wrap_dim("transpose", dim1, order.size())]);
  return permute(x, order.slice(0, x.ndim()));
}

DTensor movedim(const DTensor& x, const DimList& source, const DimList& destination) {
  if (source.dims.size() != destination.dims.size()) {
    fail("movedim: the dims {} need as many places, not {}", source.dims, destination.dims);
  }
  const int ndim = std::max(x.ndim(), 1);
  const Dims from = wrap_dims("movedim", source.dims, ndim);
  const Dims places = wrap_dims("movedim", destination.dims, ndim);
  Dims order;
  for (int place = 0, other = 0; place < x.ndim(); ++place) {
    while (from.contains(other)) ++other;
    order.push_back(places.contains(place) ? from[places.find(place)] : other++);
  }
  return permute(x, order);
}

DTensor expand(const DTensor& x, const Shape& shape) {
  Shape target;
  for (int dim = 0; dim < shape.size(); ++dim) {
    const int own = dim - (shape.size() - x.ndim());
    target.push_back(shape[dim] == -1 && own >= 0 ? x.shape()[own] : shape[dim]);
  }
  return kExpand({x}, {target});
}

DTensor repeat(const DTensor& x, const Shape& repeats) {
  if (repeats.size() < x.ndim() || std::ranges::any_of(repeats, [](int64_t n) { return n < 0; })) {
    fail("repeat: {} must give a count of 0 or more for each dim of the shape {}", repeats,
         x.shape());
  }
  DTensor y = reshape(x, x.shape());
  while (y.ndim() < repeats.size()) y = unsqueeze(y, 0);
  for (int dim = 0; dim < y.ndim(); ++dim) {
    const DTensor once = unsqueeze(y, dim);
    y = flatten(expand(once, with_extent(once.shape(), dim, repeats[dim])), dim, dim + 1);
  }
  return y;
}

DTensor repeat_interleave(const DTensor& x, int64_t repeats, int dim) {
  dim = wrap_dim("repeat_interleave", dim, x.ndim());
  if (repeats < 0) fail("repeat_interleave: {} repeats; give 0 or more", repeats);
  const DTensor column = unsqueeze(x, dim + 1);
  return flatten(expand(column, with_extent(column.shape(), dim + 1, repeats)), dim, dim + 1);
}

std::vector<DTensor> meshgrid(const std::vector<DTensor>& axes, const MeshgridOptions& options) {
  if (options.indexing != "ij" && options.indexing != "xy") {
    fail(R"(meshgrid: the indexing is "{}"; it must be "ij" or "xy")", options.indexing);
  }
  if (axes.empty()) fail("meshgrid: there are no axes");
  Shape shape;
  for (const DTensor& axis : axes) {
    if (axis.ndim() > 1) fail("meshgrid: an axis has the shape {}; flatten it", axis.shape());
    shape.push_back(axis.numel());
  }
  Dims places = all_dims(shape.size());
  if (options.indexing == "xy" && shape.size() > 1) std::swap(places[0], places[1]);
  std::vector<DTensor> grids;
  for (const int place : places) {
    grids.push_back(
        expand(along(flatten(axes[grids.size()]), place, shape.size()), pick(shape, places)));
  }
  return grids;
}

}  // namespace tessera
