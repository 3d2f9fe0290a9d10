#include <cmath>

#include <Eigen/Core>

#include "tessera/tessera.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

const nn::MuonOptions kOptions[] = {{.lr = 0.1},
                                    {.lr = 0.1,
                                     .weight_decay = 0.3,
                                     .momentum = 0.5,
                                     .nesterov = false,
                                     .ns_steps = 3,
                                     .adjust_lr_fn = nn::MuonOptions::AdjustLr::match_rms_adamw}};

/// Number 0 is the first value, and the others are the gradients.
std::vector<float> sample(const Shape& shape, int64_t number) {
  std::vector<float> values;
  for (int64_t i = 0; i < numel(shape); ++i)
    values.push_back(static_cast<float>((i * i * (number + 3) + number * 7) % 23 - 11) / 8);
  return values;
}

std::vector<float> trained(const Shape& shape, const nn::MuonOptions& options,
                           const DeviceMesh& mesh, const Placements& placements) {
  const auto spread = [&](int number) {
    return distribute_tensor(Tensor::from(sample(shape, number)).reshape(shape), mesh,
                             Placements(mesh.ndim()))
        .redistribute(placements);
  };
  const DTensor w = spread(0).requires_grad();
  nn::Muon optimizer({w}, options);
  for (int step = 1; step <= 3; ++step) {
    w.set_grad(spread(step));
    optimizer.step();
  }
  return w.to_vector<float>();
}

/// The same steps in Eigen, rounded to bfloat16 where PyTorch rounds.
std::vector<float> reference_muon(const Shape& shape, const nn::MuonOptions& options) {
  const auto given = [&](int number) -> Matrix {
    return Matrix::Map(sample(shape, number).data(), shape[0], shape[1]);
  };
  const auto round = [](const Matrix& x) -> Matrix {
    return x.cast<Eigen::bfloat16>().cast<float>();
  };
  const auto [a, b, c] = options.ns_coefficients;
  const auto rows = static_cast<double>(shape[0]);
  const auto columns = static_cast<double>(shape[1]);
  const double factor = options.adjust_lr_fn == nn::MuonOptions::AdjustLr::original
                            ? std::sqrt(std::max(1.0, rows / columns))
                            : 0.2 * std::sqrt(std::max(rows, columns));
  Matrix w = given(0);
  Matrix average = 0 * w;
  for (int step = 1; step <= 3; ++step) {
    average += (1 - options.momentum) * (given(step) - average);
    Matrix x =
        round(options.nesterov ? Matrix(given(step) + options.momentum * (average - given(step)))
                               : average);
    if (rows > columns) x.transposeInPlace();
    x = round(x / static_cast<float>(Eigen::bfloat16(x.norm())));
    for (int i = 0; i < options.ns_steps; ++i) {
      const Matrix gram = round(x.lazyProduct(x.transpose()));
      x = round(a * x + round(b * gram + c * gram.lazyProduct(gram)).lazyProduct(x));
    }
    if (rows > columns) x.transposeInPlace();
    w = (1 - options.lr * options.weight_decay) * w - options.lr * factor * x;
  }
  return {w.data(), w.data() + w.size()};
}

double apart(const std::vector<float>& a, const std::vector<float>& b) {
  return distance(Tensor::from(a), Tensor::from(b));
}

RANKS_TEST("Muon takes the steps of a plain reference on every layout") {
  on_ranks({1, 4, 6}, [](World& world) {
    const DeviceMesh mesh(world, {world.size() > 1 ? 2 : 1, -1});
    for (const Shape& shape : {Shape{3, 2}, Shape{2, 5}}) {
      for (const nn::MuonOptions& options : kOptions) {
        for (const Placements& placements :
             {Placements{Shard(0), Shard(0)}, Placements{Shard(1), Shard(0)},
              Placements{Partial(), Shard(1)}}) {
          CHECK_LT(apart(trained(shape, options, mesh, placements), reference_muon(shape, options)),
                   1e-5);
        }
      }
    }
  });
}

TEST_CASE("Muon takes the steps of torch.optim.Muon") {
  // These are PyTorch 2.13's results on the CPU.
  const std::vector<float> wanted[] = {
      {-1.3258395F, -0.8986452F, 0.1608979F, -0.9802285F, -0.8462568F, -0.4711695F},
      {-1.2528908F, -0.8980483F, 0.1243539F, -0.8270284F, -0.9644774F, -0.5310084F}};
  simulate(2, [&](World& world) {
    for (int i = 0; i < 2; ++i) {
      CHECK_LT(apart(trained({3, 2}, kOptions[i], DeviceMesh(world, {-1}), {Shard(0)}), wanted[i]),
               1e-5);
    }
  });
}

TEST_CASE("Muon refuses what is no matrix, and options out of range") {
  simulate(1, [](World& world) {
    const DeviceMesh mesh(world, {-1});
    CHECK_ERROR(nn::Muon({ones({3}, mesh)}), "Muon", "[3]", "AdamW");
    nn::Muon optimizer({ones({3, 2}, mesh)});
    CHECK_ERROR(optimizer.add_group({}, {.momentum = -1}), "momentum -1");
    optimizer.options().ns_steps = 100;
    CHECK_ERROR(optimizer.step(), "ns_steps 100");
  });
}

TEST_CASE("a dry run counts Muon's state and products, in one step with another optimizer") {
  const DryRunReport report = dry_run(4, [](World& world) {
    const DeviceMesh mesh(world, {-1});
    const DTensor w = ones({64, 64}, mesh, {Shard(0)}).requires_grad();
    const DTensor bias = ones({64}, mesh, {Shard(0)}).requires_grad();
    nn::SGD others({bias});
    nn::Muon muon({w});
    for (int step = 0; step < 2; ++step) {
      backward(sum(linear(ones({8, 64}, mesh), w, bias)));
      others.step();
      muon.step();
    }
  });
  CHECK(report.steps == 2);
  CHECK(report.by_module.at("(optimizer)").flops == 5 * 3 * 2 * 64 * 64 * 64);
  CHECK(report.peak.optimizer >= 16 * 64 * 4);
}

}  // namespace
}  // namespace tessera::testing
