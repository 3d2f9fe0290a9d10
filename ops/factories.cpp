#include "tessera/ops/factories.h"

#include <cmath>

#include "tessera/ops/binary.h"
#include "tessera/ops/comparison.h"
#include "tessera/ops/detail/making.h"
#include "tessera/ops/shapes.h"
#include "tessera/ops/unary.h"

namespace tessera {

using namespace detail;

namespace {

struct Fill {
  Scalar value;
  DType dtype;

  void describe(AttributeWriter& writer) const {
    writer.for_rule("dtype", dtype);
    writer.for_kernel("value", value);
  }
};

const BuiltIn<Fill> kFull({
    .name = "full",
    .rule = factory_rule,
    .kernel =
        [](const Call& call, const Fill& a) {
          return Tensor::full(call.shape(), a.value, a.dtype, call.device());
        },
});

const BuiltIn<> kArange({
    .name = "arange",
    .rule = [](const Signature& call) -> Rule {
      Rule rule;
      const Rule::Term term = rule.free(call.shapes[0]);
      return rule.operand(term).pin(0).result(term, DType::int64);
    },
    .kernel = [](const Call& call,
                 NoAttributes) { return local::index_tensor(call.indices(0), call.device()); },
});

}  // namespace

Rule detail::factory_rule(const Signature& call) {
  Rule rule;
  const Rule::Term term = rule.free(call.shapes[0]);
  return rule.operand(term).pin(0).result(term, attribute_as<DType>(call, 0)).allow_complex();
}

DTensor detail::make_placed(std::string_view op, const Shape& shape, const DeviceMesh& mesh,
                            const Placements& placements,
                            const std::function<DTensor(const DTensor&)>& make) {
  const Placements stated = placements.empty() ? Placements(mesh.ndim()) : placements;
  const Layout layout(shape, mesh.shape(), stated, op);
  const DTensor x = make(like(mesh, layout.reduced()));
  check_layout(op, layout, mesh, x.dtype());
  return reporting(stated, x.layout() == layout ? x : x.redistribute(mesh, layout));
}

DTensor full(const Shape& shape, Scalar value, const DeviceMesh& mesh, const Placements& placements,
             const TensorOptions& options) {
  const DType dtype =
      options.dtype.value_or(is_floating(value.dtype()) ? DType::float32 : value.dtype());
  require_fits("full", value, dtype);
  return make_placed("full", shape, mesh, placements, [&](const DTensor& model) {
    return kFull({model}, {value, dtype});
  });
}

DTensor zeros(const Shape& shape, const DeviceMesh& mesh, const Placements& placements,
              const TensorOptions& options) {
  const DType dtype = options.dtype.value_or(DType::float32);
  return make_placed("zeros", shape, mesh, placements, [&](const DTensor& model) {
    return kFull({model}, {0, dtype});
  });
}

DTensor ones(const Shape& shape, const DeviceMesh& mesh, const Placements& placements,
             const TensorOptions& options) {
  const DType dtype = options.dtype.value_or(DType::float32);
  return make_placed("ones", shape, mesh, placements, [&](const DTensor& model) {
    return kFull({model}, {1, dtype});
  });
}

DTensor arange(Scalar start, Scalar end, Scalar step, const DeviceMesh& mesh,
               const Placements& placements, const TensorOptions& options) {
  const bool real =
      is_floating(start.dtype()) || is_floating(end.dtype()) || is_floating(step.dtype());
  const double steps = (end.real() - start.real()) / step.real();
  if (!(steps >= 0 && steps < 0x1p59) || step.real() == 0) {
    fail("arange: steps of {} do not lead from {} to {}", step.real(), start.real(), end.real());
  }
  // Doubles cannot tell large integers apart, and their difference may not fit a signed one.
  const auto magnitude = [&](uint64_t value) { return step.integer() < 0 ? -value : value; };
  const uint64_t distance =
      magnitude(static_cast<uint64_t>(end.integer()) - static_cast<uint64_t>(start.integer()));
  const auto count = real ? static_cast<int64_t>(std::ceil(steps))
                          : static_cast<int64_t>(
                                distance == 0 ? 0 : (distance - 1) / magnitude(step.integer()) + 1);
  return make_placed("arange", {count}, mesh, placements, [&](const DTensor& model) {
    const DTensor values =
        as_type(kArange({model}), real ? DType::float64 : DType::int64) * step + start;
    return as_type(values, options.dtype.value_or(real ? DType::float32 : DType::int64));
  });
}

DTensor arange(int64_t end, const DeviceMesh& mesh, const Placements& placements,
               const TensorOptions& options) {
  return make_placed("arange", {end}, mesh, placements, [&](const DTensor& model) {
    return as_type(kArange({model}), options.dtype.value_or(DType::int64));
  });
}

DTensor linspace(double start, double end, int64_t steps, const DeviceMesh& mesh,
                 const Placements& placements, const TensorOptions& options) {
  if (steps < 0) fail("linspace: {} steps; give 0 or more", steps);
  const double step = steps > 1 ? (end - start) / static_cast<double>(steps - 1) : 0;
  return make_placed("linspace", {steps}, mesh, placements, [&](const DTensor& model) {
    const DTensor index = to(kArange({model}), DType::float64);
    // From the nearer end, so that both are exact.
    const DTensor values = where(index < std::max<int64_t>(steps / 2, 1), start + step * index,
                                 end - step * (steps - 1 - index));
    return as_type(values, options.dtype.value_or(DType::float32));
  });
}

DTensor eye(int64_t rows, int64_t columns, const DeviceMesh& mesh, const Placements& placements,
            const TensorOptions& options) {
  return make_placed("eye", {rows, columns}, mesh, placements, [&](const DTensor& model) {
    return to(unsqueeze(arange_like(model, 0), 1) == arange_like(model, 1),
              options.dtype.value_or(DType::float32));
  });
}

DTensor full_like(const DTensor& x, Scalar value, const TensorOptions& options) {
  const DType dtype = options.dtype.value_or(x.dtype());
  require_fits("full_like", value, dtype);
  return kFull({like(x)}, {value, dtype});
}

DTensor zeros_like(const DTensor& x, const TensorOptions& options) {
  return full_like(x, 0, options);
}

DTensor ones_like(const DTensor& x, const TensorOptions& options) {
  return full_like(x, 1, options);
}

DTensor arange_like(const DTensor& x, int dim) {
  return kArange({like(x, wrap_dim("arange_like", dim, x.ndim()))});
}

}  // namespace tessera
