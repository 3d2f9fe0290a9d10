#include "tessera/collectives/cuda/gpu_request.h"
#include "tessera/tensor/cuda/gpu.h"
#include "tessera/tensor/detail/kernels.h"

namespace tessera::detail {
namespace {

using cuda::Gpu;

/// A pinned copy of the region, which is there after the next wait.
Tensor queue_download(Gpu& gpu, const Region& region) {
  const Tensor& x = region.tensor();
  // The host compares the shapes of tensors that are sent whole.
  Tensor copy =
      gpu.pinned(region.numel() == x.numel() ? x.shape() : Shape{region.numel()}, x.dtype());
  if (region.numel() == 0) return copy;
  gpu.address_of(x);
  if (region.is_dense()) {
    gpu.queue_download(region.base(), copy);
  } else {
    const Tensor packed = Tensor::empty(copy.shape(), x.dtype(), Device::cuda);
    copy_region(region, Region(packed));
    gpu.queue_download(packed.bytes(), copy);
  }
  return copy;
}

class Staged final : public GpuRequest {
 public:
  Staged(Backend& host, const Ticket& ticket, const Collective& collective) : host_(host) {
    Gpu& gpu = Gpu::current();
    Collective mirror{.description = collective.description,
                      .is_control = collective.is_control,
                      .counts = collective.counts};
    try {
      mirror_sends(gpu, collective, mirror);
      if (collective.result.defined()) mirror_result(gpu, collective, ticket.rank, mirror);
    } catch (...) {
      // The host writes to pinned memory as soon as it is reused, so no copy may be on its way.
      cudaStreamSynchronize(gpu.stream());
      throw;
    }
    // It also keeps results that a failed check has voided from reaching other ranks.
    if (collective.description.kind != CollectiveKind::receive) gpu.synchronize();
    request_ = host_.start(ticket, std::move(mirror));
  }

  void wait() override {
    host_.wait(*request_);
    if (result_.defined()) Gpu::current().queue_upload(arriving_, cuda::on_gpu(result_));
  }

  bool done() override { return host_.done(*request_); }

 private:
  static void mirror_sends(Gpu& gpu, const Collective& collective, Collective& mirror) {
    const CollectiveKind kind = collective.description.kind;
    if (kind == CollectiveKind::all_reduce)
      mirror.input = queue_download(gpu, Region(collective.input));
    for (const Piece& piece : collective.sends) {
      const bool repeats = kind == CollectiveKind::all_gather && !mirror.sends.empty();
      mirror.sends.push_back({piece.peer, repeats ? mirror.sends[0].region
                                                  : Region(queue_download(gpu, piece.region))});
    }
  }

  /// What is in the result already, as the rank's own piece is, makes the trip to the host and
  /// back.
  void mirror_result(Gpu& gpu, const Collective& collective, int member, Collective& mirror) {
    const Description& description = collective.description;
    const Tensor& result = collective.result;
    const bool broadcasts = description.kind == CollectiveKind::broadcast;
    int64_t arriving =
        description.reduces() || (broadcasts && description.root != member) ? result.numel() : 0;
    for (const Piece& piece : collective.receives) arriving += piece.region.numel();
    mirror.result = arriving == result.numel() ? gpu.pinned(result.shape(), result.dtype())
                                               : queue_download(gpu, Region(result));
    for (const Piece& piece : collective.receives) {
      mirror.receives.push_back({piece.peer, piece.region.in_copy(mirror.result)});
    }
    if (arriving == 0) return;
    arriving_ = mirror.result;
    result_ = result;
  }

  Backend& host_;
  std::shared_ptr<Request> request_;
  Tensor arriving_;
  Tensor result_;
};

}  // namespace

std::shared_ptr<GpuRequest> start_staged(Backend& host, const Ticket& ticket,
                                         const Collective& collective) {
  return std::make_shared<Staged>(host, ticket, collective);
}

}  // namespace tessera::detail
