#include "tessera/tessera.h"

#include "tests/cuda/support.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using OnMesh = std::function<std::vector<DTensor>(const DeviceMesh&)>;

void check_like_cpu(World& world, const OnMesh& body, double most) {
  const std::vector<DTensor> found = body({world, {-1}, {.device = Device::cuda}});
  const std::vector<DTensor> wanted = body({world, {-1}});
  for (size_t i = 0; i < found.size(); ++i) {
    INFO("result ", i);
    CHECK(found[i].device() == Device::cuda);
    const auto values = [](const DTensor& x) {
      return x.detach().full_tensor().local().to(Device::cpu);
    };
    CHECK_LE(deviation(values(found[i]), values(wanted[i])), most);
  }
}

RANKS_TEST("selections, sorts and writes by index on cuda give the CPU's bits") {
  on_ranks({2, 3}, [](World& world) {
    for (const DType dtype : {DType::int32, DType::bfloat16, DType::float32}) {
      check_like_cpu(
          world,
          [&](const DeviceMesh& mesh) -> std::vector<DTensor> {
            DTensor x = distribute_tensor(noise({2, 301}, dtype), mesh, {Shard(1)});
            const auto [sorted, order] = sort(x, 1, {.descending = true});
            const UniqueResults distinct =
                unique(x, {.return_inverse = true, .return_counts = true});
            return {sorted,
                    order,
                    distinct.inverse,
                    distinct.counts,
                    x[x > 0],
                    nonzero(x > 1),
                    searchsorted(distinct.values, x),
                    x.index_put_({1, order[0] % 50}, sorted[1])};
          },
          0);
    }
  });
}

RANKS_TEST("quantised look-ups and products on cuda are the CPU's") {
  on_ranks({2}, [](World& world) {
    for (const DType dtype : {DType::bfloat16, DType::float32}) {
      check_like_cpu(
          world,
          [&](const DeviceMesh& mesh) -> std::vector<DTensor> {
            const QuantizedMatrix weight =
                quantize(distribute_tensor(noise({7, 150}), mesh, {Shard(1)}) / 16);
            const DTensor x = distribute_tensor(noise({20, 150}, dtype), mesh, {Replicate()});
            return {weight.codes, quantized_embedding(arange(3, mesh), weight),
                    quantized_linear(x, weight), quantized_linear(x.narrow(0, 0, 11), weight)};
          },
          tolerance(dtype));
    }
  });
}

RANKS_TEST("bags and a sparse step on cuda are the CPU's") {
  using enum EmbeddingBagMode;
  on_ranks({2}, [](World& world) {
    for (const DType dtype : {DType::bfloat16, DType::float32, DType::float64}) {
      for (const EmbeddingBagMode mode : {sum, mean, max}) {
        check_like_cpu(
            world,
            [&](const DeviceMesh& mesh) -> std::vector<DTensor> {
              const DTensor table =
                  distribute_tensor(noise({40, 5}, dtype), mesh, {Shard(0)}).requires_grad();
              const DTensor ids = arange(700, mesh) * 7 % 23;
              const DTensor offsets =
                  distribute_tensor(Tensor::from<int64_t>({0, 0, 3, 90}), mesh, {Replicate()});
              const DTensor bags = embedding_bag(
                  ids, table, offsets, {.mode = mode, .padding_idx = 7, .sparse = mode == sum});
              backward(bags, {.grad = ones_like(bags)});
              nn::RowWiseAdagrad({table}, {.lr = 0.5}).step();
              return {bags, table.grad(), table};
            },
            tolerance(dtype));
      }
    }
  });
}

}  // namespace
}  // namespace tessera::testing
