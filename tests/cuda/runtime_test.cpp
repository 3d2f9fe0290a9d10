#include <cmath>
#include <thread>

#include "tessera/tessera.h"

#include "tests/cuda/support.h"
#include "tests/support/dice.h"

namespace tessera::testing {
namespace {

constexpr Device kGpu = Device::cuda;

/// With a cache of its own, whatever the setting.
void on_fresh_rank(const std::function<void(World&)>& body) {
  const Setting cache("TESSERA_CUDA_CACHE", "1");
  simulate(1, body);
}

TEST_CASE("the host reads a tensor on cuda only through a copy") {
  Tensor x = iota({2, 3}).to(kGpu);
  CHECK_ERROR(x.data<float>(), "cuda", "to(Device::cpu)");
  CHECK_ERROR(x.mutable_data<float>(), "cuda", "to(Device::cpu)");
  CHECK_EQ(to_string(x), to_string(iota({2, 3})));
  CHECK_EQ(to_string(iota({2000}).to(kGpu)), to_string(iota({2000})));
  const Tensor before = x;
  x.write({Runs::range(1, 2), Runs::range(0, 2)}, iota({1, 2}));
  CHECK_EQ(x.to_vector<int64_t>(), std::vector<int64_t>{0, 1, 2, 0, 1, 5});
  CHECK_EQ(before.narrow(0, 1, 1).narrow(1, 0, 1).item<double>(), 3);
  const Tensor host = iota({2, 3});
  CHECK_ERROR(detail::local::map(detail::MapOp::add, DType::float32, {&x, &host}), "is on cpu");
}

TEST_CASE("an upload is of the values at its call, however large and strided") {
  Tensor source = iota({2100, 2100}, DType::int32).transpose(0, 1);
  const Tensor wanted = source.clone();
  const Tensor uploaded = source.to(kGpu);
  source = {};
  Tensor small = iota({4});
  const Tensor early = small.to(kGpu);
  small.mutable_data<float>()[0] = 9;
  CHECK(identical(uploaded.to(Device::cpu), wanted));
  CHECK(identical(early.to(Device::cpu), iota({4})));
}

TEST_CASE("the GPU's cache reuses, splits and merges blocks, and keeps their values apart") {
  on_fresh_rank([](World& /*world*/) {
    Dice dice(3);
    std::vector<std::pair<Tensor, int>> alive;
    for (int step = 0; step < 400; ++step) {
      if (!alive.empty() && dice.one_in(2))
        alive.erase(alive.begin() + dice.below(std::ssize(alive)));
      const int64_t bytes = dice.one_in(40) ? (1 << 20) + dice.below(1 << 20) : dice.below(9000);
      alive.emplace_back(Tensor::full({bytes}, step % 250, DType::uint8, kGpu), step % 250);
    }
    int64_t in_use = 0;
    for (const auto& [x, value] : alive) {
      CHECK(identical(x.to(Device::cpu), Tensor::full(x.shape(), value, DType::uint8)));
      in_use += x.nbytes();
    }
    CHECK_EQ(memory_stats(kGpu).bytes_in_use, in_use);
    alive.clear();
    CHECK_EQ(memory_stats(kGpu).bytes_in_use, 0);
    CHECK_GE(memory_stats(kGpu).peak_bytes, in_use);
    CHECK_GE(memory_stats(kGpu).cached_bytes, in_use);
    // Only segments whose blocks have all merged again can go back.
    release_cached_memory();
    CHECK_EQ(memory_stats(kGpu).cached_bytes, 0);
  });
}

TEST_CASE("a GPU that is out of memory says the sizes, and goes on") {
  on_fresh_rank([](World& /*world*/) {
    const Tensor kept = Tensor::full({1000}, 1, DType::uint8, kGpu);
    CHECK_ERROR(Tensor::empty({int64_t{1} << 44}, DType::uint8, kGpu), "out of memory",
                "17592186044416", "1000 in use", "free of");
    CHECK_EQ(kept.to(DType::float32).to_vector<int64_t>().back(), 1);
  });
}

TEST_CASE("an index out of range is reported at the next wait, once") {
  on_fresh_rank([](World& world) {
    const DeviceMesh mesh(world, {1}, {.device = kGpu});
    const DTensor table = ones({5, 2}, mesh);
    const DTensor rows =
        embedding(distribute_tensor(Tensor::from<int64_t>({1, 77}), mesh, {Replicate()}), table);
    CHECK_ERROR(sum(rows).item<double>(), "embedding", "77", "5");
    CHECK_EQ(sum(table).item<double>(), 10);
    const DTensor whole = to(table, DType::int64);
    const DTensor quotient = floor_divide(whole, whole - 1);
    CHECK_ERROR(cuda::synchronize(), "divisor is 0");
  });
}

TEST_CASE("a fault that no wait has met ends the program") {
  const auto program = [](World& world) {
    const DeviceMesh mesh(world, {1}, {.device = kGpu});
    embedding(full({1}, -3, mesh), ones({5, 2}, mesh));
  };
  CHECK_ERROR(simulate(1, program), "embedding", "-3");
}

TEST_CASE("tensors on cuda pass into and out of simulated ranks") {
  const Tensor outer = iota({1000}).to(kGpu).to(DType::float64);
  const LocalTensor results = simulate(3, [&](World& /*world*/) { return outer.to(DType::int32); },
                                       {.schedule = Schedule::parallel});
  for (int rank = 0; rank < 3; ++rank)
    CHECK(identical(results[rank].to(Device::cpu), iota({1000}, DType::int32)));
}

TEST_CASE("a write in place waits for another rank's reading") {
  Tensor shared = iota({100}).to(kGpu);
  RankContext other;
  const Tensor read = [&] {
    const RankContext::Scope scope(other);
    return shared.to(DType::int64);
  }();
  shared.write({Runs::range(0, 100)}, Tensor::full({100}, 0, DType::float32, kGpu));
  cuda::synchronize();
  CHECK(identical(read.to(Device::cpu), iota({100}, DType::int64)));
}

TEST_CASE("foreign memory on cuda is released after the work that reads it") {
  Tensor owner = iota({600}).to(kGpu);
  bool released = false;
  const Tensor doubles = Tensor::from_blob(owner.bytes(), {300}, {2}, DType::float32, kGpu, [&] {
                           released = true;
                         }).to(DType::float64);
  CHECK(released);
  CHECK_EQ(doubles.to_vector<double>().back(), 598);
}

TEST_CASE("float32 products keep all their bits unless TF32 is allowed") {
  on_fresh_rank([](World& /*world*/) {
    const Tensor a = Tensor::full({1, 128, 128}, 1 + 0x1p-14, DType::float32, kGpu);
    const Tensor b = Tensor::full({1, 128, 128}, 1, DType::float32, kGpu);
    CHECK_FALSE(cuda::allow_tf32());
    CHECK_EQ(detail::local::batched_matmul(a, b).to_vector<double>()[0], 128 + 0x1p-7);
    cuda::set_allow_tf32(true);
    CHECK_EQ(detail::local::batched_matmul(a, b).to_vector<double>()[0], 128);
  });
}

TEST_CASE("a thread that works for a rank may start with a product") {
  on_fresh_rank([](World& /*world*/) {
    const Tensor a = Tensor::full({1, 3, 3}, 1, DType::float32, kGpu);
    Tensor product = detail::local::batched_matmul(a, a);
    std::thread([&, &rank = RankContext::current()] {
      const RankContext::Scope scope(rank);
      detail::local::add_batched_matmul(product, a, a);
    }).join();
    CHECK_EQ(product.to_vector<double>(), std::vector<double>(9, 6));
  });
}

TEST_CASE("a rank keeps its GPU, and a mesh its device") {
  on_fresh_rank([](World& world) {
    CHECK(cuda::is_available());
    CHECK_ERROR(cuda::set_device(cuda::device_count()), "set_device", "there is no GPU");
    const DeviceMesh gpus(world, {1}, {.device = kGpu});
    const DTensor x = ones({2}, gpus);
    cuda::set_device(cuda::current_device());
    CHECK_ERROR(cuda::set_device(cuda::current_device() + 1), "set_device", "already uses");
    CHECK_ERROR(x + ones({2}, DeviceMesh(world, {1})), "cuda");
  });
}

}  // namespace
}  // namespace tessera::testing
