#include "tessera/tensor/detail/local_bags.h"

namespace tessera::detail::local {
namespace {

Tensor joined(const Tensor& a, const Tensor& b) {
  Shape shape = a.shape();
  shape[0] += b.size(0);
  Tensor out = Tensor::empty(shape, a.dtype(), a.device());
  Selection part = select_all(a.shape());
  out.write(part, a);
  part[0] = Runs::range(a.size(0), shape[0]);
  out.write(part, b);
  return out;
}

/// The picks of some bags, sorted by their positions. Each position's picks are then a bag of rows
/// of the other side, so the same kernel sums them, in a fixed order and without atomics.
///
/// For the bags [2, 0] and [2], the sorted positions are [0, 2, 2] and their bags [0, 0, 1]. So
/// position 0 gets the row of bag 0, and position 2 the sum of both rows.
class TransposedBags {
 public:
  explicit TransposedBags(const Bags& bags) : table_(bags.table) {
    const int64_t picks = bags.positions.numel();
    const Tensor order = sort(bags.positions, 0, picks, false);
    sorted_ = gather(bags.positions, 0, order);
    if (bags.weights.defined()) weights_ = gather(bags.weights, 0, order);
    // A rank may hold only some of the bags. For a pick in none of them, as many of its bags have
    // ended as have started.
    const Tensor all = iota(picks, order.device());
    const Tensor started = search(bags.starts, all, {.after_equal = true});
    const Tensor ended = search(bags.ends, all, {.after_equal = true});
    const Tensor is_inside = map(MapOp::gt, DType::int64, {&started, &ended});
    bag_ =
        gather(map(MapOp::sub, map(MapOp::mul, DType::int64, {&started, &is_inside}), 1), 0, order);
  }

  /// The distinct positions, without -1.
  Tensor reached() const {
    const int64_t picks = sorted_.numel();
    if (picks == 0 || sorted_.device() == Device::meta) return sorted_;
    const Tensor previous = joined(Tensor::full({1}, -1, DType::int64, sorted_.device()),
                                   sorted_.narrow(0, 0, picks - 1));
    const Tensor counted =
        scan(map(MapOp::ne, DType::int64, {&sorted_, &previous}), 0, DType::int64);
    return gather(sorted_, 0,
                  true_positions(counted, counted.narrow(0, picks - 1, 1).item<int64_t>()));
  }

  Tensor sums_at(const Tensor& positions) const {
    return reduce_bags({Bags::Mode::sum, table_, bag_, search(sorted_, positions),
                        search(sorted_, positions, {.after_equal = true}), weights_});
  }

 private:
  Tensor table_;
  Tensor sorted_;
  Tensor bag_;
  Tensor weights_;
};

}  // namespace

Tensor reduce_bags(Bags bags) {
  const DType compute = compute_type(bags.table.dtype());
  Tensor out = Tensor::empty({bags.starts.numel(), bags.table.size(1)},
                             bags.mode == Bags::Mode::place_of_max ? DType::int64 : compute,
                             bags.table.device());
  const Kernels* run = kernels(out);
  if (run == nullptr) return out;
  for (Tensor* x : {&bags.table, &bags.positions, &bags.starts, &bags.ends}) *x = x->contiguous();
  for (Tensor* x : {&bags.weights, &bags.maxima}) {
    if (x->defined()) *x = x->to(compute).contiguous();
  }
  run->reduce_bags(bags, out);
  return out;
}

Tensor spread_bags(const Bags& bags, int64_t rows) {
  return TransposedBags(bags).sums_at(iota(rows, bags.table.device()));
}

SparseRows spread_bags(const Bags& bags) {
  const TransposedBags transposed(bags);
  const Tensor positions = transposed.reached();
  return {positions, transposed.sums_at(positions)};
}

SparseRows add(const SparseRows& a, const SparseRows& b) {
  const Tensor positions = joined(a.positions, b.positions);
  const Tensor starts = iota(positions.numel(), positions.device());
  return spread_bags(
      {Bags::Mode::sum, joined(a.values, b.values), positions, starts, map(MapOp::add, starts, 1)});
}

}  // namespace tessera::detail::local
