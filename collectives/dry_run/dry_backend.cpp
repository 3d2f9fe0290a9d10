#include "tessera/collectives/dry_run/dry_backend.h"

#include "tessera/base/error.h"
#include "tessera/collectives/detail/job_settings.h"
#include "tessera/collectives/messages/operation.h"

namespace tessera::detail {
namespace {

struct Held final : Request {
  explicit Held(Collective collective) : collective(std::move(collective)) {}

  Collective collective;
};

class DryBackend final : public Backend {
 public:
  DryBackend(int rank, int size, int ranks_per_host, Device device)
      : rank_(rank), size_(size), per_host_(ranks_per_host), device_(device), log_(0, rank, size) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  int host_of(int rank) const override { return rank / per_host_; }
  FlightLog& log() override { return log_; }

  std::shared_ptr<Request> start(Ticket ticket, Collective&& collective) override {
    ticket.mark.advance(FlightEntry::State::done);
    if (device_ != Device::cpu) return std::make_shared<Held>(std::move(collective));
    return std::make_shared<Operation>(ticket, std::move(collective), settings_.piece_bytes);
  }
  bool can_chain(Device /*device*/) const override { return Backend::can_chain(device_); }
  void wait(Request& /*request*/) override {}
  bool done(Request& /*request*/) override { return true; }
  [[noreturn]] void fail_job(const Failure& failure) override { throw Error(failure.cause); }

 private:
  int rank_;
  int size_;
  int per_host_;
  Device device_;
  JobSettings settings_;
  FlightLog log_;
};

}  // namespace

std::shared_ptr<Backend> make_dry_backend(int rank, int size, int ranks_per_host, Device device) {
  return std::make_shared<DryBackend>(rank, size, ranks_per_host, device);
}

}  // namespace tessera::detail
