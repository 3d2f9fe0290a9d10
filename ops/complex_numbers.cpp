#include "tessera/ops/complex_numbers.h"

#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/binary.h"
#include "tessera/ops/detail/elementwise.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/unary.h"

namespace tessera {
namespace {

using namespace detail;

/// The rule between a complex tensor and its pairs, whose last dim is whole.
template <bool to_pairs>
Rule pairs_rule(const Signature& call) {
  const Shape& shape = call.shapes[0];
  Rule rule;
  const Rule::Term numbers = rule.free(to_pairs ? shape : shape.slice(0, shape.size() - 1));
  Rule::Term pairs = numbers;
  pairs.emplace_back(rule.whole(2));
  const DType dtype =
      to_pairs ? real_type(call.dtypes[0]) : promote_types(call.dtypes[0], DType::complex64);
  return rule.operand(to_pairs ? numbers : pairs)
      .result(to_pairs ? pairs : numbers, dtype)
      .allow_complex()
      .work(0);
}

const BuiltIn<> kViewAsReal({
    .name = "view_as_real",
    .rule = pairs_rule<true>,
    .kernel = [](const Call& call, NoAttributes) { return call[0].view_as_real(); },
    .gradient = [](const OpBackward& backward, NoAttributes) -> Gradients {
      return {view_as_complex(backward.grad())};
    },
    .uses = uses_nothing(),
});

const BuiltIn<> kViewAsComplex({
    .name = "view_as_complex",
    .rule = pairs_rule<false>,
    .kernel = [](const Call& call, NoAttributes) { return call[0].view_as_complex(); },
    .gradient = [](const OpBackward& backward, NoAttributes) -> Gradients {
      return {view_as_real(backward.grad())};
    },
    .uses = uses_nothing(),
});

Rule complex_pointwise_rule(const Signature& call) {
  return elementwise_rule(call).allow_complex();
}

Tensor part_view(const Tensor& z, int part) {
  return z.view_as_real().narrow(-1, part, 1).reshape(z.shape());
}

template <int part>
BuiltIn<Pointwise> part_op(std::string_view name) {
  return BuiltIn<Pointwise>({
      .name = name,
      .rule = complex_pointwise_rule,
      .kernel = [](const Call& call,
                   const Pointwise& /*attributes*/) { return part_view(call[0], part); },
      .gradient = [](const OpBackward& backward, const Pointwise& /*attributes*/) -> Gradients {
        return {part == 0 ? make_complex(backward.grad(), 0) : make_complex(0, backward.grad())};
      },
      .uses = uses_nothing(),
  });
}

const BuiltIn<Pointwise> kRealPart = part_op<0>("real");
const BuiltIn<Pointwise> kImaginaryPart = part_op<1>("imag");

const BuiltIn<Pointwise> kMakeComplex({
    .name = "make_complex",
    .rule = complex_pointwise_rule,
    .kernel =
        [](const Call& call, const Pointwise& /*attributes*/) {
          Tensor z = call.empty();
          for (const int part : {0, 1})
            local::copy_into(part_view(z, part), call[part].to(call.device()));
          return z;
        },
    .gradient = [](const OpBackward& backward, const Pointwise& /*attributes*/) -> Gradients {
      return {backward.needs(0) ? real(backward.grad()) : DTensor(),
              backward.needs(1) ? imag(backward.grad()) : DTensor()};
    },
    .uses = uses_nothing(),
});

}  // namespace

DTensor make_complex(const TensorOrScalar& real_part, const TensorOrScalar& imaginary_part) {
  const Pair in("make_complex", real_part, imaginary_part);
  if (is_complex(in.dtype))
    fail("make_complex: the parts are {} and {}; both must be real", in.a.dtype(), in.b.dtype());
  const DType dtype = promote_types(in.dtype, DType::complex64);
  return kMakeComplex({in.a, in.b}, {dtype, dtype});
}

DTensor polar(const TensorOrScalar& magnitude, const DTensor& phase) {
  const Composition steps("polar");
  const DTensor real_part = magnitude * cos(phase);
  return make_complex(real_part, magnitude * sin(phase));
}

DTensor real(const DTensor& z) {
  const DType dtype = real_type(z.dtype());
  return is_complex(z.dtype()) ? kRealPart({z}, {dtype, dtype}) : to(z, dtype);
}

DTensor imag(const DTensor& z) {
  const DType dtype = real_type(z.dtype());
  return is_complex(z.dtype()) ? kImaginaryPart({z}, {dtype, dtype}) : zeros_like(z);
}

DTensor conj(const DTensor& z) {
  const Composition steps("conj");
  if (!is_complex(z.dtype())) return to(z, z.dtype());
  const DTensor real_part = real(z);
  return make_complex(real_part, -imag(z));
}

DTensor view_as_real(const DTensor& z) {
  if (!is_complex(z.dtype())) fail("view_as_real: the tensor is {}, not complex", z.dtype());
  return kViewAsReal({z});
}

DTensor view_as_complex(const DTensor& pairs) {
  if (!is_floating(pairs.dtype()) || is_half(pairs.dtype()) || pairs.ndim() == 0 ||
      pairs.size(-1) != 2) {
    fail("view_as_complex: the tensor is {}{}; it must be float32 or float64, with a last dim of 2",
         pairs.dtype(), pairs.shape());
  }
  return kViewAsComplex({pairs});
}

}  // namespace tessera
