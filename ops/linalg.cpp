#include "tessera/ops/linalg.h"

#include <cctype>

#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/binary.h"
#include "tessera/ops/detail/contraction.h"
#include "tessera/ops/detail/elementwise.h"
#include "tessera/ops/shapes.h"

namespace tessera {
namespace {

using namespace detail;

/// Labels for `count` dims that broadcast: ..., -2, -1. Letters are their own labels.
Dims batch_labels(int count) {
  Dims labels;
  for (int label = -count; label < 0; ++label) labels.push_back(label);
  return labels;
}

/// The labels of one term of an equation, with "..." standing for `unnamed` dims.
Dims parse_term(std::string_view equation, std::string_view term, int unnamed) {
  Dims labels;
  const size_t dots = term.find("...");
  for (size_t i = 0; i < term.size(); ++i) {
    if (i == dots) {
      labels.append(batch_labels(unnamed));
      i += 2;
    } else if (std::isalpha(static_cast<unsigned char>(term[i]))) {
      labels.push_back(term[i]);
    } else {
      fail("einsum: in \"{}\", the term \"{}\" may hold only letters and one \"...\"", equation,
           term);
    }
  }
  return labels;
}

}  // namespace

DTensor matmul(const DTensor& a, const DTensor& b) {
  if (a.ndim() == 0 || b.ndim() == 0) {
    fail("matmul: the shapes {} and {} need a dim each; use mul", a.shape(), b.shape());
  }
  const int64_t inner = b.size(b.ndim() == 1 ? 0 : -2);
  if (a.size(-1) != inner) {
    fail("matmul: the shapes {} and {} do not fit: {} columns against {} rows", a.shape(),
         b.shape(), a.size(-1), inner);
  }
  check_dtypes("matmul", a.dtype(), b.dtype());
  Dims of_a = batch_labels(std::max(a.ndim() - 2, 0));
  Dims of_b = batch_labels(std::max(b.ndim() - 2, 0));
  Dims result = of_a.size() > of_b.size() ? of_a : of_b;
  for (Dims* labels : {&of_a, &result}) {
    if (a.ndim() > 1) labels->push_back('m');
  }
  of_a.push_back('k');
  of_b.push_back('k');
  for (Dims* labels : {&of_b, &result}) {
    if (b.ndim() > 1) labels->push_back('n');
  }
  if (b.ndim() <= 2) return contract({a, of_a}, {b, of_b}, result);
  return contract_all("matmul", {{a, of_a}, {b, of_b}}, result);
}

DTensor linear(const DTensor& x, const DTensor& weight, const DTensor& bias) {
  const Composition steps("linear");
  if (x.ndim() == 0 || weight.ndim() != 2 || x.size(-1) != weight.size(1)) {
    fail("linear: an input of shape {} does not fit a weight of shape {}, which is [out, in]",
         x.shape(), weight.shape());
  }
  if (bias.defined() && (bias.shape() != Shape{weight.size(0)} || bias.dtype() != weight.dtype())) {
    fail("linear: the bias is {}{}, but the weight calls for {}[{}]", bias.dtype(), bias.shape(),
         weight.dtype(), weight.size(0));
  }
  if (x.dtype() != compute_type(weight.dtype()) || !is_floating(x.dtype())) {
    check_dtypes("linear", x.dtype(), weight.dtype());
  }
  Dims in = batch_labels(x.ndim() - 1);
  Dims out = in;
  in.push_back('k');
  out.push_back('n');
  const DTensor product = contract({x, in}, {weight, {'n', 'k'}}, out);
  return bias.defined() ? add_term(product, bias) : product;
}

DTensor einsum(std::string_view equation, const std::vector<DTensor>& operands) {
  const Composition steps("einsum");
  std::string compact(equation);
  std::erase(compact, ' ');
  const size_t arrow = compact.find("->");
  const std::string inputs = compact.substr(0, arrow);
  if (std::ranges::count(inputs, ',') + 1 != std::ssize(operands)) {
    fail("einsum: \"{}\" does not have one term for each of the {} operands", equation,
         operands.size());
  }
  std::vector<Labelled> labelled;
  Dims used;
  int most_unnamed = 0;
  size_t start = 0;
  for (const DTensor& x : operands) {
    const std::string term = inputs.substr(start, inputs.find(',', start) - start);
    start += term.size() + 1;
    const int unnamed = std::max(x.ndim() - parse_term(equation, term, 0).size(), 0);
    labelled.push_back({x, parse_term(equation, term, unnamed)});
    if (labelled.back().labels.size() != x.ndim()) {
      fail("einsum: in \"{}\", the term \"{}\" does not fit the shape {}", equation, term,
           x.shape());
    }
    used.append(labelled.back().labels);
    most_unnamed = std::max(most_unnamed, unnamed);
  }
  // Without an arrow: the unnamed dims, then the letters that stand once, in alphabetical order.
  Dims result = parse_term(equation, arrow == std::string::npos ? "..." : compact.substr(arrow + 2),
                           most_unnamed);
  for (int letter = 'A'; arrow == std::string::npos && letter <= 'z'; ++letter) {
    if (std::ranges::count(used, letter) == 1) result.push_back(letter);
  }
  for (const int label : result) {
    if (!used.contains(label) || std::ranges::count(result, label) > 1) {
      fail(
          "einsum: in \"{}\", the result's \"{}\" must stand in an operand, and in the result only "
          "once",
          equation, static_cast<char>(label));
    }
  }
  return contract_all("einsum", std::move(labelled), result);
}

DTensor outer(const DTensor& a, const DTensor& b) {
  const Composition steps("outer");
  if (a.ndim() != 1 || b.ndim() != 1) {
    fail("outer: it needs two vectors, not the shapes {} and {}; flatten them", a.shape(),
         b.shape());
  }
  return unsqueeze(a, 1) * b;
}

}  // namespace tessera
