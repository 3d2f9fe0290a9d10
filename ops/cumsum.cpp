#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/binary.h"
#include "tessera/ops/detail/elementwise.h"
#include "tessera/ops/detail/support.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/indexing.h"
#include "tessera/ops/reductions.h"
#include "tessera/ops/shapes.h"
#include "tessera/ops/slicing.h"

namespace tessera {
namespace {

using namespace detail;

/// Running sums that start afresh with each run of the dim as it lies.
const BuiltIn<Along> kScanRuns({
    .name = "cumsum",
    .rule = [](const Signature& call) -> Rule {
      Rule rule;
      const Rule::Term term = rule.free(call.shapes[0]);
      return rule.operand(term).pin(0).result(term, call.dtypes[0]).linear_in({0});
    },
    .kernel =
        [](const Call& call, const Along& a) {
          Tensor out = call.empty();
          Selection part = select_all(out.shape());
          int64_t first = 0;
          for (const Run run : call.indices(a.dim)) {
            part[a.dim] = Runs::range(first, first + run.size());
            out.write(part, local::scan(call[0].select(part), a.dim, call.dtype()));
            first += run.size();
          }
          return out;
        },
});

/// For each index of a cut dim, the number of its run among those of all ranks; and their count.
std::pair<DTensor, int64_t> number_runs(const DTensor& x, int dim) {
  const DimLayout& layout = x.layout().dims()[dim];
  const Shape& mesh = x.mesh().shape();
  std::vector<int64_t> starts;
  for_each_along(mesh, layout.mesh_dims(), origin(mesh), [&](const Coordinate& at) {
    for (const Run run : layout.indices(at)) starts.push_back(run.begin);
  });
  std::ranges::sort(starts);
  std::vector<int64_t> numbers;
  for (const Run run : layout.indices(grid_of(x.mesh()).at)) {
    numbers.insert(numbers.end(), run.size(),
                   std::ranges::lower_bound(starts, run.begin) - starts.begin());
  }
  return {wrap(Tensor::from(numbers).to(shard_device(x.mesh())), x.mesh(), like(x, dim).layout()),
          std::ssize(starts)};
}

/// Along a cut dim, each run goes on from the total of the runs before it.
Tensors across_ranks(const Tensors& operands, const Along& a) {
  const DTensor& x = operands[0];
  if (x.numel() == 0) return {x};
  const DTensor terms = as_type(x, compute_type(x.dtype()));
  const auto [run, runs] = number_runs(terms, a.dim);
  const DTensor nothing = expand(zeros({}, x.mesh(), {}, {.dtype = terms.dtype()}),
                                 with_extent(x.shape(), a.dim, runs));
  const DTensor totals = with_nothing_pending(index_add(nothing, a.dim, run, terms));
  const DTensor before = kScanRuns({pad(totals, a.dim, 1, -1)}, a);
  return {as_type(add_term(kScanRuns({terms}, a), index_select(before, a.dim, run)), x.dtype())};
}

const BuiltIn<Along> kCumsum({
    .name = "cumsum",
    .rule = [](const Signature& call) -> Rule {
      Rule rule;
      const Rule::Term term = with_whole_dims(rule, call.shapes[0], {attribute_as<int>(call, 0)});
      return rule.operand(term).result(term, call.dtypes[0]).linear_in({0});
    },
    .kernel = [](const Call& call,
                 const Along& a) { return local::scan(call[0], a.dim, call.dtype()); },
    .gradient = [](const OpBackward& backward, const Along& a) -> Gradients {
      return {flip(cumsum(flip(backward.grad(), a.dim), a.dim), a.dim)};
    },
    .uses = uses_nothing(),
    .composition = across_ranks,
});

}  // namespace

DTensor cumsum(const DTensor& x, int dim) {
  const Composition steps("cumsum");
  dim = wrap_dim("cumsum", dim, std::max(x.ndim(), 1));
  if (x.ndim() == 0) return sum(x);
  return kCumsum({is_floating(x.dtype()) ? x : as_type(x, DType::int64)}, {dim});
}

}  // namespace tessera
