#include "tessera/collectives/cuda/gpu_backend.h"

#include "tessera/collectives/nccl/transport.h"
#include "tessera/tensor/cuda/gpu.h"

namespace tessera::detail {
namespace {

bool is_on_gpu(const Collective& collective) {
  return collective.input.device() == Device::cuda || collective.result.device() == Device::cuda;
}

class Finished final : public GpuRequest {
 public:
  void wait() override {}
  bool done() override { return true; }
};

/// In a group of one, a reduction is a copy, and all else has been copied already.
std::shared_ptr<GpuRequest> finish_alone(const Ticket& ticket, const Collective& collective) {
  if (collective.description.kind == CollectiveKind::all_reduce) {
    copy_region(Region(collective.input), Region(collective.result));
  }
  for (const Piece& own : collective.sends) copy_region(own.region, Region(collective.result));
  ticket.mark.advance(FlightEntry::State::done);
  return std::make_shared<Finished>();
}

class GpuBackend final : public Backend {
 public:
  GpuBackend(std::shared_ptr<Backend> host, const NcclSettings& settings)
      : host_(std::move(host)), settings_(settings) {}

  int rank() const override { return host_->rank(); }
  int size() const override { return host_->size(); }
  int host_of(int rank) const override { return host_->host_of(rank); }
  FlightLog& log() override { return host_->log(); }

  std::shared_ptr<Request> start(Ticket ticket, Collective&& collective) override {
    if (!is_on_gpu(collective)) return host_->start(std::move(ticket), std::move(collective));
    if (ticket.ranks->size() == 1) return finish_alone(ticket, collective);
    if (std::exchange(settings_.enabled, false)) nccl_ = make_nccl_transport(*host_, settings_);
    return nccl_ ? nccl_->start(ticket, std::move(collective))
                 : start_staged(*host_, ticket, collective);
  }

  void wait(Request& request) override {
    auto* on_gpu = dynamic_cast<GpuRequest*>(&request);
    if (nccl_) nccl_->advance_until([&] { return on_gpu ? on_gpu->done() : host_->done(request); });
    on_gpu ? on_gpu->wait() : host_->wait(request);
  }

  bool done(Request& request) override {
    if (nccl_) nccl_->advance();
    auto* on_gpu = dynamic_cast<GpuRequest*>(&request);
    return on_gpu ? on_gpu->done() : host_->done(request);
  }

  void fail_job(const Failure& failure) override {
    host_->fail_job(failure);
    std::abort();
  }

  void finish_device_work() override {
    if (nccl_) nccl_->finish();
    if (cuda::Gpu::started()) cuda::Gpu::current().synchronize();
  }

  void release_devices() override {
    if (nccl_) nccl_->close();
    nccl_.reset();
    settings_.enabled = false;
  }

 private:
  std::shared_ptr<Backend> host_;
  NcclSettings settings_;
  std::unique_ptr<NcclTransport> nccl_;
};

}  // namespace

std::shared_ptr<Backend> with_gpus(std::shared_ptr<Backend> host, const NcclSettings& nccl) {
  return std::make_shared<GpuBackend>(std::move(host), nccl);
}

}  // namespace tessera::detail
