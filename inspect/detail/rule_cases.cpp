#include "tessera/inspect/detail/rule_cases.h"

#include <algorithm>
#include <random>

namespace tessera::detail {
namespace {

/// The first part is empty, and the second has all that the later ones, with one each, leave.
Split lopsided(int64_t extent, int64_t parts) {
  std::vector<int64_t> sizes(parts);
  for (int64_t part = 2; part < parts && extent > 0; ++part, --extent) sizes[part] = 1;
  sizes[parts > 1 ? 1 : 0] = extent;
  return Split::sizes(sizes);
}

/// How `x` may lie along a mesh dim of `parts`, after the `earlier` ones. Dims count from the end,
/// so that inputs that broadcast have like choices in like positions.
Placements choices(const Tensor& x, int64_t parts, const Placements& earlier) {
  const auto any_earlier = [&](const auto& holds) { return std::ranges::any_of(earlier, holds); };
  Placements all = {Replicate()};
  for (const ReduceOp op :
       {ReduceOp::sum, ReduceOp::avg, ReduceOp::max, ReduceOp::min, ReduceOp::prod}) {
    const ReduceOp kind = op == ReduceOp::avg && !is_floating(x.dtype()) ? ReduceOp::sum : op;
    const bool clashes =
        any_earlier([&](const Placement& p) { return p.partial() && p.partial()->op != kind; });
    if (!clashes) all.emplace_back(Partial(kind));
  }
  for (int dim = x.ndim() - 1; dim >= 0; --dim) {
    all.emplace_back(Shard(dim));
    all.emplace_back(Shard(dim, Split::zigzag()));
    if (!any_earlier([&](const Placement& p) { return p.shard() && p.shard()->dim == dim; })) {
      all.emplace_back(Shard(dim, lopsided(x.size(dim), parts)));
    }
  }
  return all;
}

}  // namespace

std::vector<RuleCase> rule_cases(const std::vector<Tensor>& inputs, const Shape& mesh, int drawn,
                                 uint64_t seed) {
  std::vector<RuleCase> cases;
  const auto add = [&](const RuleCase& placements) {
    if (std::ranges::find(cases, placements) == cases.end()) {
      cases.push_back(placements);
    }
  };
  const RuleCase replicas(inputs.size(), Placements(mesh.size()));
  add(replicas);

  std::vector<RuleCase> alike;
  for (size_t i = 0; mesh.size() == 1 && i < inputs.size(); ++i) {
    const Placements own = choices(inputs[i], mesh[0], {});
    alike.resize(std::max(alike.size(), own.size()), replicas);
    for (size_t choice = 0; choice < own.size(); ++choice) {
      RuleCase alone = replicas;
      alone[i] = alike[choice][i] = {own[choice]};
      add(alone);
    }
  }
  std::ranges::for_each(alike, add);

  std::mt19937_64 draws(seed);
  for (int count = 0; count < drawn; ++count) {
    RuleCase placements(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      for (const int64_t parts : mesh) {
        const Placements own = choices(inputs[i], parts, placements[i]);
        placements[i].push_back(own[draws() % own.size()]);
      }
    }
    add(placements);
  }
  return cases;
}

}  // namespace tessera::detail
