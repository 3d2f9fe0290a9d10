#include "tests/support/term_sizes.h"

#include <cmath>
#include <limits>

namespace tessera::testing {
namespace {

double largest_on_any_rank(const DTensor& x, double own) {
  const Communicator world = x.mesh().world().communicator();
  return world.all_reduce(Tensor::from<double>({own}), ReduceOp::max).wait().item<double>();
}

/// The greatest power of two that divides `value`.
double lowest_bit(double value) {
  double bit = std::ldexp(1, std::ilogb(value));
  while (std::fmod(value, bit) != 0) bit /= 2;
  return bit;
}

}  // namespace

double largest_term(const DTensor& x) {
  double largest = 0;
  for (const double value : x.local().to_vector<double>()) {
    if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
  }
  return largest_on_any_rank(x, largest);
}

bool adds_up_exactly(const DTensor& x) {
  const Pending& pending = x.layout().pending();
  if (pending.empty() || pending.op > ReduceOp::avg || !is_floating(x.dtype())) return true;
  std::vector<double> sizes;
  std::vector<double> bits;
  for (const double term : x.local().to_vector<double>()) {
    const bool counts = std::isfinite(term) && term != 0;
    sizes.push_back(counts ? std::abs(term) : 0);
    bits.push_back(counts ? lowest_bit(term) : std::numeric_limits<double>::infinity());
  }
  const Communicator group = x.mesh().communicator(pending.dims);
  sizes = group.all_reduce(Tensor::from(sizes)).wait().to_vector<double>();
  bits = group.all_reduce(Tensor::from(bits), ReduceOp::min).wait().to_vector<double>();
  double widest = 0;
  for (size_t i = 0; i < sizes.size(); ++i) widest = std::max(widest, sizes[i] / bits[i]);
  return largest_on_any_rank(x, widest) <= (x.dtype() == DType::float64 ? 0x1p53 : 0x1p24);
}

}  // namespace tessera::testing
