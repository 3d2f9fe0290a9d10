#include <cmath>

#include "tessera/tensor/detail/fused_kernels.h"

#include "tests/cuda/support.h"

namespace tessera::testing {
namespace {

using namespace detail;
using Results = std::vector<Tensor>;

void check_all(const std::function<Results(const FusedKernels&, Device)>& compute, double most) {
  const Results found = compute(cuda_kernels().fused(), Device::cuda);
  const Results wanted = compute(cpu_kernels().fused(), Device::cpu);
  for (size_t i = 0; i < wanted.size(); ++i) {
    INFO("result ", i);
    CHECK_LE(deviation(found[i], wanted[i]), most);
  }
}

Tensor empty_like(const Tensor& x) { return Tensor::empty(x.shape(), x.dtype(), x.device()); }

/// A warp for each row, up to the whole of the largest block, with aligned and unaligned packs.
const Shape kRowShapes[] = {{1, 1}, {70, 5}, {1, 29}, {5, 512}, {3, 513}, {2, 2056}, {2, 9003}};

TEST_CASE("the GPU's norms equal the CPU's") {
  for (const Shape& shape : kRowShapes) {
    for (const DType dtype : {DType::float32, DType::float64}) {
      for (const bool centered : {false, true}) {
        INFO(to_string(shape), " of ", to_string(dtype), ", centered ", centered);
        check_all(
            [&](const FusedKernels& run, Device on) {
              const Tensor weight = noise({shape[1]}, dtype, 1).to(on);
              const NormProblem problem{noise(shape, dtype).to(on),
                                        shape[1] == 512 ? Tensor() : weight, 1e-2, centered};
              Results r = {empty_like(problem.x), empty_like(problem.x), weight.clone()};
              run.norm(problem, centered ? weight : Tensor(), r[0]);
              run.norm_backward(problem, noise(shape, dtype, 2).to(on), r[1], r[2]);
              return r;
            },
            tolerance(dtype));
      }
    }
  }
}

TEST_CASE("the GPU's norms take half types as they are, with a weight of any") {
  for (const Shape& shape : kRowShapes) {
    for (const DType dtype : {DType::bfloat16, DType::float16}) {
      INFO(to_string(shape), " of ", to_string(dtype));
      check_all(
          [&](const FusedKernels& run, Device on) {
            const DType rows = on == Device::cuda ? dtype : DType::float32;
            const Tensor weight =
                noise({shape[1]}, dtype, 1).to(on).to(shape[0] == 3 ? DType::float32 : rows);
            const NormProblem problem{noise(shape, dtype).to(on).to(rows), weight, 1e-2,
                                      shape[0] > 3};
            Results r = {empty_like(problem.x), empty_like(problem.x),
                         Tensor::empty({shape[1]}, DType::float32, on)};
            run.norm(problem, weight, r[0]);
            run.norm_backward(problem, noise(shape, dtype, 2).to(on).to(rows), r[1], r[2]);
            return Results{r[0].to(dtype), r[1].to(dtype), r[2]};
          },
          tolerance(dtype));
    }
  }
}

TEST_CASE("the bits of a row's norm and softmax do not depend on where the row lies") {
  const FusedKernels& run = cuda_kernels().fused();
  for (const int64_t width : {1000, 1003}) {
    const Tensor shifted = noise({1, width + 1}).to(Device::cuda).narrow(1, 1, width);
    const auto results = [&](const Tensor& x) {
      const Tensor out = Tensor::empty({2, width}, DType::float32, Device::cuda);
      run.norm({x, Tensor(), 1e-2, true}, Tensor(), out.narrow(0, 0, 1));
      run.softmax(x, false, out.narrow(0, 1, 1));
      return out.to(Device::cpu);
    };
    CHECK(identical(results(shifted), results(shifted.clone())));
  }
}

TEST_CASE("a few rows times a matrix of halves equal the CPU's in every memory order") {
  for (const DType dtype : {DType::bfloat16, DType::float16}) {
    for (const Shape& sizes : {Shape{1, 520, 9}, Shape{2, 16, 35}, Shape{8, 264, 5},
                               Shape{1, 301, 17}, Shape{9, 8, 3}}) {
      for (const DType rows : {dtype, DType::float32}) {
        INFO(to_string(sizes), " of ", to_string(rows), " and ", to_string(dtype));
        check_all(
            [&](const FusedKernels& /*run*/, Device on) {
              const Tensor x = noise({1, sizes[0], sizes[1]}, rows).to(on);
              const Tensor linear = noise({1, sizes[2], sizes[1]}, dtype, 1).to(on).transpose(1, 2);
              Results r = {local::batched_matmul(x, linear),
                           local::batched_matmul(x, linear.clone()),
                           noise({1, sizes[0], sizes[2]}, rows, 2).to(on)};
              local::add_batched_matmul(r[2], x, linear);
              return r;
            },
            std::max(tolerance(rows), 1e-4));
      }
    }
  }
}

TEST_CASE("the GPU's softmax and cross-entropy equal the CPU's") {
  for (const Shape& shape : kRowShapes) {
    for (const DType dtype : kFloatDTypes) {
      INFO(to_string(shape), " of ", to_string(dtype));
      check_all(
          [&](const FusedKernels& run, Device on) {
            // In float32 the reference's own sums would err as much as the GPU's.
            const DType used =
                on == Device::cpu && dtype == DType::float32 ? DType::float64 : dtype;
            const Tensor x = noise(shape, dtype).to(used).to(on);
            const auto per_row = [&](uint64_t seed) {
              return noise({shape[0]}, compute_type(dtype), seed).to(compute_type(used)).to(on);
            };
            Results r;
            for (const bool logarithm : {false, true}) {
              run.softmax(x, logarithm, r.emplace_back(empty_like(x)));
              run.softmax_backward(x, noise(shape, dtype, 1).to(used).to(on), logarithm,
                                   r.emplace_back(empty_like(x)));
            }
            run.sum_exponentials(x, per_row(1), r.emplace_back(per_row(0)));
            const Tensor target = Tensor::full({shape[0]}, shape[1] % 3 - 1, DType::int64, on);
            run.cross_entropy_backward({x, per_row(1), per_row(2), per_row(3), target},
                                       r.emplace_back(empty_like(x)));
            for (Tensor& result : r) result = used == dtype ? result : result.to(dtype);
            return r;
          },
          dtype == DType::float32 ? 1e-4 : 10 * tolerance(dtype));
    }
  }
  check_all(
      [](const FusedKernels& run, Device on) {
        const Tensor x = Tensor::from<float>(
                             {1, NAN, -INFINITY, -INFINITY, INFINITY, 0, -INFINITY, 1e30F}, {4, 2})
                             .to(on);
        Results r = {empty_like(x), empty_like(x)};
        run.softmax(x, false, r[0]);
        run.softmax(x, true, r[1]);
        return r;
      },
      0);
}

TEST_CASE("the GPU rotates strided rows as the CPU does") {
  for (const DType dtype : kFloatDTypes) {
    for (const auto& [half, offset] : {std::pair{5, 0}, {12, 0}, {16, 0}, {16, 1}}) {
      INFO(half, " pairs from column ", offset, " of ", to_string(dtype));
      check_all(
          [&, half = half, offset = offset](const FusedKernels& run, Device on) {
            const Tensor x =
                noise({2, 7, 3, 40}, dtype).to(on).narrow(3, offset, 2 * half).transpose(1, 2);
            const auto table = [&](uint64_t seed) {
              return noise({7, half}, compute_type(dtype), seed).to(on).expand({2, 3, 7, half});
            };
            const Tensor out = Tensor::empty({2, 7, 3, 2 * half}, dtype, on).transpose(1, 2);
            const Tensor back = empty_like(x);
            run.rotate(x, table(1), table(2), false, out);
            run.rotate(x, table(1), table(2), true, back);
            return Results{out, back};
          },
          tolerance(dtype));
    }
  }
}

TEST_CASE("the GPU updates more parameters than one launch takes") {
  check_all(
      [](const FusedKernels& run, Device on) {
        std::vector<Update> updates;
        for (int64_t i = 0; i < 110; ++i) {
          const Shape shape = {i == 50 ? 9001 : i % 7};
          const DType dtype = i % 10 == 3 ? DType::float64 : DType::float32;
          updates.push_back(
              {noise(shape, dtype, i).to(on),
               noise(shape, dtype, i + 1).to(on),
               {noise(shape, dtype, i + 2).to(on), Tensor::full(shape, 0.5, dtype, on)},
               i + 1});
        }
        run.adamw({0.1, 0.9, 0.99, 1e-8, 0.01}, updates);
        Results r;
        for (Update& update : updates) {
          r.insert(r.end(), {update.parameter, update.moments[0], update.moments[1]});
          update.moments.resize(update.step % 2);
        }
        run.sgd({0.1, 0.8, 0.01, true}, updates);
        run.sgd({0.1, 0.8, 0, false}, updates);
        return r;
      },
      1e-5);
}

}  // namespace
}  // namespace tessera::testing
