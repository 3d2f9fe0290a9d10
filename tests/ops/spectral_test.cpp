#include <complex>
#include <numbers>

#include "tests/ops/field_support.h"
#include "tests/support/traffic.h"

namespace tessera::testing {
namespace {

using Number = std::complex<double>;

DTensor complex_field(const Shape& shape, uint64_t seed, const DeviceMesh& mesh,
                      const Placements& placements = {}) {
  const DTensor real_part = field(shape, seed, mesh, placements);
  return make_complex(real_part, field(shape, seed + 100, mesh, placements));
}

/// The forward transform of `dim` by its definition.
DTensor summed_transform(const DTensor& z, int dim) {
  const int64_t n = z.size(dim);
  const DTensor index = arange(n, z.mesh());
  const DTensor turns = to(outer(index, index) % n, DType::float64) / n;
  return movedim(
      matmul(movedim(to(z, DType::complex128), dim, -1), polar(1, -2 * std::numbers::pi * turns)),
      -1, dim);
}

RANKS_TEST("transforms of any lengths and dims are the sums that define them, on any cuts") {
  on_ranks({4, 6}, [](World& world) {
    const DeviceMesh mesh(world, {-1, 2});
    Dice dice(world.size());
    for (int round = 0; round < seed_count(30); ++round) {
      Shape shape;
      Dims dims;
      for (int dim = 0; dim <= round % 3; ++dim) {
        shape.push_back(std::array{1, 2, 5, 6, 8, 21, 37}[dice.below(7)]);
        if (dim == 0 || dice.below(3) > 0)
          dims.insert(static_cast<int>(dice.below(dims.size() + 1)), dim);
      }
      const Placements cuts = any_cuts(dice, mesh, shape.size());
      const DTensor z = complex_field(shape, 1, mesh, cuts);
      INFO(to_string(z.layout()), " along ", to_string(dims));
      DTensor wanted = complex_field(shape, 1, mesh.local());
      DTensor of_real = real(wanted);
      for (const int dim : dims)
        std::tie(wanted, of_real) =
            std::pair(summed_transform(wanted, dim), summed_transform(of_real, dim));
      const DTensor spectrum = fft::fftn(z, dims);
      CHECK_LT(distance(values_of(spectrum), values_of(wanted)), 1e-9);
      CHECK_LT(distance(values_of(fft::ifftn(spectrum, dims)), values_of(z)), 1e-12);
      const DTensor half = fft::rfftn(real(z), dims);
      CHECK_LT(distance(values_of(half),
                        values_of(narrow(of_real, dims.back(), 0, shape[dims.back()] / 2 + 1))),
               1e-9);
      CHECK_LT(distance(values_of(fft::irfftn(half, dims, {detail::pick(shape, dims)})),
                        values_of(real(z))),
               1e-12);
    }
  });
}

TEST_CASE("a long prime length is transformed accurately") {
  simulate(1, [](World& world) {
    constexpr int64_t kPrime = 100'003;
    const DTensor index = arange(kPrime, DeviceMesh(world, {1}));
    const DTensor wave =
        polar(1, to(index * 777 % kPrime, DType::float64) * (2 * std::numbers::pi / kPrime));
    const DTensor spectrum = fft::fft(to(wave, DType::complex64), 0, {.norm = fft::Norm::forward});
    CHECK_LT(max(abs(spectrum - (index == 777))).item<double>(), 1e-5);
  });
}

TEST_CASE("slabs take one transposition and pencils two, and the inverse undoes them") {
  simulate(4, [](World& world) {
    const auto check = [](const DTensor& x, const Placements& of_spectrum, int64_t moves) {
      Traffic traffic;
      const DTensor spectrum = fft::rfftn(x);
      CHECK_EQ(std::ssize(traffic.names), moves);
      CHECK_EQ(spectrum.placements(), of_spectrum);
      CHECK_EQ(fft::irfftn(spectrum).layout(), x.layout());
      CHECK_EQ(std::ssize(traffic.names), 2 * moves);
    };
    check(field({8, 8, 14}, 1, DeviceMesh(world, {4}), {Shard(0)}), {Shard(1)}, 1);
    check(field({8, 8, 14}, 1, DeviceMesh(world, {2, 2}), {Shard(0), Shard(1)}),
          {Shard(1), Shard(2)}, 2);
  });
}

TEST_CASE("complex arithmetic is that of std::complex") {
  simulate(3, [](World& world) {
    const DeviceMesh mesh(world, {3});
    const DTensor a = complex_field({5}, 1, mesh, {Shard(0)});
    const DTensor b = complex_field({5}, 2, mesh).redistribute({Partial(ReduceOp::avg)});
    const auto check = [&](const DTensor& found,
                           const std::function<Number(Number, Number)>& wanted) {
      std::vector<Number> values = a.to_vector<Number>();
      std::ranges::transform(values, b.to_vector<Number>(), values.begin(), wanted);
      CHECK_LT(
          distance(values_of(to(found, DType::complex128)), Tensor::from(values).view_as_real()),
          1e-12);
    };
    check(a * b - 2 / conj(b) + a / 3,
          [](Number x, Number y) { return x * y - 2.0 / std::conj(y) + x / 3.0; });
    check(exp(a) + log(b) * sqrt(-a),
          [](Number x, Number y) { return std::exp(x) + std::log(y) * std::sqrt(-x); });
    check(abs(a) + angle(b), [](Number x, Number y) { return std::abs(x) + std::arg(y); });
    check(where(real(a) > 0, square(a), 1),
          [](Number x, Number) { return x.real() > 0 ? x * x : 1; });
    check((a * 1e200) / (b * 1e200), std::divides<>());
    CHECK(allclose(a * b, b * a));
    CHECK_FALSE(allclose(a, conj(a)));
    const DTensor broken = make_complex(real(a), NAN);
    CHECK(all(isnan(broken) & ~isfinite(broken) & ~isinf(broken)).item<bool>());
    check(nan_to_num(broken), [](Number x, Number) { return x.real(); });
    DTensor updated = clone(a);
    updated *= b;
    check(updated, std::multiplies<>());
    DTensor pending = clone(b);
    pending += a;
    check(pending, std::plus<>());
    check(copy_(updated, b), [](Number, Number y) { return y; });
    CHECK_EQ((to(real(a), DType::float32) * to(a, DType::complex64)).dtype(), DType::complex64);
    CHECK_EQ((real(a) * to(sum(a), DType::complex64)).dtype(), DType::complex128);

    const DTensor origin = zeros({2}, mesh, {}, {DType::complex64}).requires_grad();
    backward(sum(abs(origin) + angle(origin)));
    CHECK_EQ(origin.grad().to_vector<Number>(), std::vector<Number>(2));
    CHECK_EQ(to_string(Tensor::from<Number>({{1, -2}, {0, 3}})), "complex128[2] [1.-2.j, 0.+3.j]");
  });
}

TEST_CASE(
    "complex quotients, exponentials and roots are right at the edges, and have gradients there") {
  simulate(1, [](World& world) {
    const DeviceMesh mesh(world, {1});
    const auto number = [&](double re, double im) { return make_complex(full({}, re, mesh), im); };
    CHECK_EQ((number(3e38, 3e38) / number(3e38, 3e38)).item<Number>(), Number(1));
    CHECK_EQ(reciprocal(number(INFINITY, 2)).item<Number>(), Number(0));
    CHECK_EQ(reciprocal(number(0, 0)).item<Number>().real(), INFINITY);
    CHECK_EQ(exp(number(100, 0)).item<Number>(), Number(INFINITY, 0));
    CHECK_EQ(sqrt(number(-4, 0)).item<Number>(), Number(0, 2));
    CHECK_EQ(sqrt(number(-INFINITY, 0)).item<Number>(), Number(0, INFINITY));
    CHECK_EQ(sqrt(number(0, 0)).item<Number>(), Number(0));
    CHECK_EQ(angle(full({}, -0.0, mesh)).item<float>(), 0);
    for (const Number at : {Number(0, 2), Number(-4, 0), Number(3, 0)}) {
      const DTensor z = number(at.real(), at.imag()).requires_grad();
      backward(imag(sqrt(z) + exp(z) + 1 / z));
      const Number slope = 0.5 / std::sqrt(at) + std::exp(at) - 1.0 / (at * at);
      CHECK_LT(std::abs(z.grad().item<Number>() - Number(0, 1) * std::conj(slope)), 1e-5);
    }
  });
}

TEST_CASE("an op that moves or sums does so to both parts, and the others refuse complex numbers") {
  using Function = std::function<DTensor(const DTensor&)>;
  simulate(3, [](World& world) {
    const DeviceMesh mesh(world, {3});
    const DTensor index = randint(0, 4, {6}, mesh, {Shard(0)});
    const Function linear[] = {
        [](const DTensor& x) {
          return roll(flip(x, 0), 1, 0).reshape({2, -1}).t();
        },
        [&](const DTensor& x) { return index_select(x, 0, index); },
        [&](const DTensor& x) { return x[index]; },
        [&](const DTensor& x) { return x[arange(4, mesh) != 1]; },
        [](const DTensor& x) { return tril(x) + mean(x, 0) + diagonal(x).sum(); },
        [](const DTensor& x) { return pad(pad(x, 0, 1, 2), 0, 3, 3, PadMode::replicate); },
        [](const DTensor& x) {
          return einsum("ij->j", {repeat(x, {2, 1})});
        }};
    for (const Function& function : linear) {
      INFO("function ", &function - linear);
      const DTensor z = complex_field({4, 5}, 1, mesh, {Shard(0)}).requires_grad();
      const DTensor y = function(z);
      const DTensor by_parts = make_complex(function(real(z)), function(imag(z)));
      CHECK_LT(distance(values_of(y), values_of(by_parts)), 1e-12);
      CHECK_LT(distance(values_of(grad(sum(abs(y + 1)), {z})[0]),
                        values_of(grad(sum(abs(by_parts + 1)), {z})[0])),
               1e-12);
    }
    const DTensor z = complex_field({4, 5}, 1, mesh, {Shard(0)});
    const Function refused[] = {
        [](const DTensor& x) { return x < x; },
        [](const DTensor& x) { return tanh(x); },
        [](const DTensor& x) { return amax(x, 0); },
        [](const DTensor& x) { return prod(x); },
        [](const DTensor& x) { return cumsum(x, 0); },
        [](const DTensor& x) { return sort(x, 0).values; },
        [](const DTensor& x) { return softmax(x, 1); },
        [](const DTensor& x) { return pow(x, 3); },
        [](const DTensor& x) { return to(x, DType::float64); },
        [](const DTensor& x) { return var(x); },
        [](const DTensor& x) { return round(x); },
        [](const DTensor& x) { return x & x; },
        [](const DTensor& x) { return x.redistribute({Partial(ReduceOp::max)}); }};
    for (const Function& function : refused) {
      INFO("function ", &function - refused);
      CHECK_ERROR(function(z), "complex");
    }
    CHECK_ERROR(backward(sum(z.detach().requires_grad())), "backward", "real loss");
  });
}

RANKS_TEST("collectives sum and average complex numbers") {
  on_ranks({3}, [](World& world) {
    for (const int64_t count : {1, 100'000}) {
      for (const DType dtype : {DType::complex64, DType::complex128}) {
        const Tensor x =
            Tensor::from(std::vector<Number>(count, {1.0 * world.rank(), -3})).to(dtype);
        const Communicator group = world.communicator();
        CHECK(group.all_reduce(x).wait().to_vector<Number>() ==
              std::vector<Number>(count, {3, -9}));
        CHECK(group.all_reduce(x, ReduceOp::avg).wait().to_vector<Number>() ==
              std::vector<Number>(count, {1, -3}));
        CHECK_ERROR(group.all_reduce(x, ReduceOp::max), "complex", "sum or avg");
      }
    }
  });
}

}  // namespace
}  // namespace tessera::testing
