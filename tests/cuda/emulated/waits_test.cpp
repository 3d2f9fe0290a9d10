// What only the emulation can count or bring about.

#include <cuda_runtime_api.h>

#include "tessera/autograd/backward.h"
#include "tessera/collectives/cuda/gpu_backend.h"
#include "tessera/collectives/cuda/gpu_request.h"
#include "tessera/collectives/detail/job_settings.h"
#include "tessera/moe/mixture.h"
#include "tessera/ops/ops.h"
#include "tessera/tensor/detail/local_groups.h"

#include "tests/cuda/emulated/support.h"
#include "tests/cuda/training.h"
#include "tests/support/decoders.h"

namespace tessera::testing {
namespace {

void check_steady_step(const DeviceMesh& mesh) {
  const models::Decoder model(small_llama());
  models::Trainer training = start_training(model, mesh, {}, 7);
  for (int step = 1; step <= 3; ++step) training.step(batch_of(step)).item<double>();
  const int64_t waits = controls.host_waits;
  const int64_t allocations = controls.device_allocations;
  const int64_t downloaded = controls.downloaded_bytes;
  training.step(batch_of(4));
  CHECK_EQ(controls.host_waits.load(), waits);
  CHECK_EQ(controls.downloaded_bytes.load(), downloaded);
  CHECK_EQ(controls.device_allocations.load(), allocations);
}

RANKS_TEST("a training step neither waits for the GPU nor asks it for memory") {
  if (const char* cache = std::getenv("TESSERA_CUDA_CACHE"); cache && *cache == '0') return;
  on_ranks({1, 2}, [](World& world) {
    if (world.size() > 1 && !has_nccl(world)) return;
    for (const char* dim : {"dp", "fsdp", "cp", "tp"}) {
      INFO(std::string(dim));
      check_steady_step({world, {{dim, -1}}, {.device = Device::cuda}});
    }
  });
}

RANKS_TEST("both passes of a mixture wait for the GPU once, and never with a fixed capacity") {
  on_ranks({1, 2}, [](World& world) {
    if (world.size() > 1 && !has_nccl(world)) return;
    if (const char* cache = std::getenv("TESSERA_CUDA_CACHE"); cache && *cache == '0') return;
    const DeviceMesh mesh(world, {{"ep", -1}}, {.device = Device::cuda});
    for (const std::optional<double> capacity : {std::optional<double>(), {1.0}}) {
      const moe::Mixture layer(8, 4, 4, {.capacity_factor = capacity});
      nn::parallelize(layer, mesh, {{"", nn::ExpertParallel{}}});
      manual_seed(1);
      nn::initialize(layer, mesh);
      const DTensor x = randn({2, 6, 8}, mesh, {Shard(0)});
      for (int step = 0; step < 3; ++step) {
        backward(layer(x), {.grad = x});
        x.to_vector<float>();
      }
      // One read is several calls that wait, since it also fetches the checks of indices.
      const DTensor index = zeros_like(x, {.dtype = DType::int64});
      const int64_t of_a_read =
          growth(controls.host_waits, [&] { gather(x, 2, index).local().to(Device::cpu); });
      CHECK_EQ(growth(controls.host_waits, [&] { backward(layer(x), {.grad = x}); }),
               capacity ? 0 : of_a_read);
    }
  });
}

TEST_CASE("a grouped product is one upload of addresses and one call") {
  const Tensor x = noise({12, 8}).to(Device::cuda);
  const Tensor matrices = noise({4, 8, 8}).to(Device::cuda);
  const auto groups = detail::local::groups_of({3, 5, 0, 4});
  CHECK_EQ(growth(controls.launches, [&] { detail::local::grouped_matmul(x, matrices, groups); }),
           2);
}

RANKS_TEST("NCCL carries the data just where each process has a GPU of its own") {
  on_ranks({2, 3}, [](World& world) {
    const bool may = find_launcher() && detail::JobSettings().nccl.enabled;
    CHECK_EQ(has_nccl(world), may && world.size() <= cuda::device_count());
    if (find_launcher()) CHECK_EQ(cuda::current_device(), world.rank() % cuda::device_count());
  });
}

RANKS_TEST("without the waits between the two streams, a collective over NCCL gives garbage") {
  on_ranks({2}, [](World& world) {
    if (!has_nccl(world)) return;
    const Tensor term = Tensor::full({64}, 4711, DType::int64, Device::cuda);
    controls.drops_event_waits = true;
    const Tensor sum = world.communicator().all_reduce(term).wait();
    controls.drops_event_waits = false;
    // The peer's wait may set this rank's streams going, so one rank is enough.
    const bool garbage = sum.to_vector<int64_t>()[0] != 9422;
    CHECK(world.communicator()
              .all_reduce(Tensor::full({}, garbage, DType::boolean))
              .wait()
              .item<bool>());
    cudaDeviceSynchronize();
  });
}

RANKS_TEST("a group's collective does not queue behind that of another group") {
  on_ranks({4}, [](World& world) {
    if (!has_nccl(world) || detail::JobSettings().nccl.checks_agreement) return;
    const DeviceMesh mesh(world, {{"fsdp", 2}, {"tp", 2}});
    const Tensor one = Tensor::full({1}, 1, DType::float32, Device::cuda);
    for (const char* dim : {"fsdp", "tp"})
      mesh[dim].communicator().all_reduce(one).wait().item<double>();
    // The first row's gathers cannot end before the second row has passed the barrier.
    const bool is_early = mesh.coordinate()[0] == 0;
    if (!is_early) world.communicator().barrier().wait();
    Work prefetch = mesh["fsdp"].communicator().all_gather(one);
    CHECK_EQ(mesh["tp"].communicator().all_reduce(one).wait().item<double>(), 2);
    if (is_early) world.communicator().barrier().wait();
    CHECK_EQ(prefetch.wait().numel(), 2);
  });
}

RANKS_TEST("sums and uneven shards use NCCL's own collectives, and a ring only its neighbours") {
  on_ranks({4}, [](World& world) {
    if (!has_nccl(world) || !detail::JobSettings().nccl.sums_in_any_order) return;
    const DeviceMesh mesh(world, {4}, {.device = Device::cuda});
    const TensorOptions halves{.dtype = DType::bfloat16};
    controls.nccl_direct_peers = 0;
    const DTensor x = randn({7, 5}, mesh, {Shard(0)}, halves);
    const DTensor product = matmul(transpose(x, 0, 1), x);
    product.detach().redistribute({Shard(0)}).full_tensor();
    CHECK_EQ(controls.nccl_reduced_item.load(), 2);
    const DTensor weight = randn({5}, mesh, {}, halves).requires_grad();
    backward(sum(x * weight));
    CHECK_EQ(controls.nccl_reduced_item.load(), 4);
    CHECK_EQ(controls.nccl_direct_peers.load(), 0);

    const DTensor q = randn({1, 1, 32, 4}, mesh, {Shard(2, Split::zigzag())}).requires_grad();
    const auto ring = [&] {
      backward(sum(attention(q, q, q, {.causal = true, .method = AttentionMethod::ring})));
    };
    CHECK_EQ(growth(controls.nccl_communicators, ring), 0);
    CHECK_EQ(controls.nccl_direct_peers.load(), 1U << (world.rank() + 1) % 4);
  });
}

TEST_CASE("the cache gives way when the GPU is nearly full") {
  const Setting cache("TESSERA_CUDA_CACHE", "1");
  simulate(1, [](World& /*world*/) {
    constexpr int64_t kMebibyte = 1 << 20;
    cuda::synchronize();
    size_t available = 0;
    size_t all = 0;
    cudaMemGetInfo(&available, &all);
    controls.memory_of_a_gpu = static_cast<int64_t>(all - available) + 9 * kMebibyte;
    Tensor::full({4 * kMebibyte}, 0, DType::uint8, Device::cuda);
    CHECK_EQ(Tensor::empty({9 * kMebibyte}, DType::uint8, Device::cuda).numel(), 9 * kMebibyte);
    controls.memory_of_a_gpu = static_cast<int64_t>(all);
  });
}

TEST_CASE("a staged collective that runs out of memory leaves no copy under way") {
  using namespace detail;
  const Setting cache("TESSERA_CUDA_CACHE", "1");
  simulate(1, [](World& /*world*/) {
    const Tensor first = Tensor::full({64}, 7, DType::float32, Device::cuda);
    // Packing it takes memory, after the copy of the first has been queued.
    const Tensor second = first.narrow(0, 0, 1).expand({1 << 20});
    const Collective exchange{.description = {CollectiveKind::all_to_all, DType::float32, {64}},
                              .sends = {{1, Region(first)}, {2, Region(second)}}};
    const int64_t memory = controls.memory_of_a_gpu.exchange(0);
    const std::shared_ptr<Backend> unreached = with_gpus(nullptr, {});
    CHECK_ERROR(start_staged(*unreached, {}, exchange), "out of memory");
    controls.memory_of_a_gpu = memory;
    CHECK(identical(iota({64}).to(Device::cuda).to(Device::cpu), iota({64})));
  });
}

}  // namespace
}  // namespace tessera::testing
