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
const Op kScanRuns("cumsum", [](const Signature& call) {
  Rule rule;
  const Rule::Term term = rule.free(call.shapes[0]);
  return rule.operand(term).pin(0).result(term, call.dtypes[0]).linear_in({0});
});

DTensor scan_runs(const DTensor& x, int dim) {
  const Call call(kScanRuns, {x});
  const Runs held = call.indices(dim);
  if (held.run_count() <= 1) return call.wrap(local::scan(call[0], dim, x.dtype()));
  Tensor out = call.empty();
  Selection part = select_all(out.shape());
  int64_t first = 0;
  for (const Run run : held) {
    part[dim] = Runs::range(first, first + run.size());
    out.write(part, local::scan(call[0].select(part), dim, x.dtype()));
    first += run.size();
  }
  return call.wrap(std::move(out));
}

/// For each index of a cut dim, the number of its run among those of all ranks; and their count.
std::pair<DTensor, int64_t> number_runs(const DTensor& x, int dim) {
  const DimLayout& layout = x.layout().dims()[dim];
  const Shape& mesh = x.mesh().shape();
  std::vector<int64_t> starts;
  for_each_along(mesh, layout.mesh_dims(), origin(mesh), [&](const Coordinate& at) {
    for (const Run run : layout.indices(at)) starts.push_back(run.begin);
  });
  std::sort(starts.begin(), starts.end());
  std::vector<int64_t> numbers;
  for (const Run run : layout.indices(grid_of(x.mesh()).at)) {
    numbers.insert(numbers.end(), run.size(),
                   std::lower_bound(starts.begin(), starts.end(), run.begin) - starts.begin());
  }
  return {wrap(Tensor::from(numbers).to(shard_device(x.mesh())), x.mesh(), layout_of_dim(x, dim)),
          std::ssize(starts)};
}

DTensor scan(const DTensor& x, int dim) {
  if (x.layout().cut_dims(dim).empty() || x.numel() == 0) return scan_runs(x, dim);
  const DTensor terms = as_type(x, compute_type(x.dtype()));
  const auto [run, runs] = number_runs(terms, dim);
  const DTensor nothing =
      expand(zeros({}, x.mesh(), {}, {.dtype = terms.dtype()}), with_extent(x.shape(), dim, runs));
  const DTensor totals = with_nothing_pending(index_add(nothing, dim, run, terms));
  const DTensor before = scan_runs(pad(totals, dim, 1, -1), dim);
  return as_type(add_term(scan_runs(terms, dim), index_select(before, dim, run)), x.dtype());
}

}  // namespace

DTensor cumsum(const DTensor& x, int dim) {
  const Composition steps("cumsum");
  dim = wrap_dim("cumsum", dim, std::max(x.ndim(), 1));
  if (x.ndim() == 0) return sum(x);
  DTensor y =
      unrecorded([&] { return scan(is_floating(x.dtype()) ? x : as_type(x, DType::int64), dim); });
  if (should_record({x})) {
    record("cumsum", {y}, {x}, [dim](const Backward& backward) {
      return Gradients{flip(cumsum(flip(backward.grad(), dim), dim), dim)};
    });
  }
  return y;
}

}  // namespace tessera
