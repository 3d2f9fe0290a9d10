#include "tessera/collectives/nccl/nccl_session.h"

#include <algorithm>

#include "tessera/base/detail/format.h"
#include "tessera/collectives/detail/ending.h"
#include "tessera/collectives/detail/job_settings.h"
#include "tessera/collectives/detail/rank_list.h"

namespace tessera::detail {
namespace {

using namespace std::chrono_literals;

/// For a peer that has aborted to end the job with the real cause.
constexpr std::chrono::duration<double> kTimeForPeer = 5s;

ncclDataType_t type_of(DType dtype) {
  switch (dtype) {
    case DType::boolean:
    case DType::uint8:
      return ncclUint8;
    case DType::int32:
      return ncclInt32;
    case DType::int64:
      return ncclInt64;
    case DType::float16:
      return ncclFloat16;
    case DType::bfloat16:
      return ncclBfloat16;
    case DType::float32:
      return ncclFloat32;
    case DType::float64:
      return ncclFloat64;
  }
  return ncclUint8;
}

/// Never for avg. On bools, a sum is an or, and a product an and.
ncclRedOp_t op_of(const Description& description) {
  const bool truths = description.dtype == DType::boolean;
  if (description.op == ReduceOp::sum) return truths ? ncclMax : ncclSum;
  if (description.op == ReduceOp::prod) return truths ? ncclMin : ncclProd;
  return description.op == ReduceOp::max ? ncclMax : ncclMin;
}

ncclResult_t make_call(const NcclCall& call, const Description& description,
                       ncclComm_t communicator, cudaStream_t stream) {
  const size_t bytes = call.count * item_size(description.dtype);
  const ncclDataType_t type = type_of(description.dtype);
  switch (call.kind) {
    case NcclCall::Kind::send:
      return nccl().send(call.from, bytes, ncclUint8, call.peer, communicator, stream);
    case NcclCall::Kind::receive:
      return nccl().receive(call.to, bytes, ncclUint8, call.peer, communicator, stream);
    case NcclCall::Kind::broadcast:
      return nccl().broadcast(call.from, call.to, bytes, ncclUint8, call.peer, communicator,
                              stream);
    case NcclCall::Kind::all_gather:
      return nccl().all_gather(call.from, call.to, bytes, ncclUint8, communicator, stream);
    case NcclCall::Kind::all_reduce:
      return nccl().all_reduce(call.from, call.to, call.count, type, op_of(description),
                               communicator, stream);
    default:
      return nccl().reduce_scatter(call.from, call.to, call.count, type, op_of(description),
                                   communicator, stream);
  }
}

bool is_error(ncclResult_t result) { return result != ncclSuccess && result != ncclInProgress; }

}  // namespace

NcclSession::NcclSession(Backend& host)
    : host_(host),
      gpu_(cuda::Gpu::current().shared_from_this()),
      timeout_(timeout_seconds()),
      watchdog_(timeout_ + kTimeForPeer.count(), [this] { give_up_unanswered(); }),
      thread_([this] { keep_watch(); }) {}

NcclSession::~NcclSession() {
  stop_watching();
  abort_all();
}

ncclComm_t NcclSession::join(const ncclUniqueId& id, const std::vector<int>& ranks, int member) {
  const Naming what = [&] { return text("the start of NCCL among {}", describe_ranks(ranks)); };
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t communicator = nullptr;
  Lock lock(mutex_);
  const ncclResult_t result =
      nccl().init(&communicator, static_cast<int>(ranks.size()), id, member, &config);
  if (communicator != nullptr) communicators_[ranks] = communicator;
  check(result, what, lock);
  wait_until_ready(communicator, what, lock);
  return communicator;
}

void NcclSession::issue(ncclComm_t communicator, std::span<const NcclTransfer* const> transfers,
                        std::vector<NcclCall> NcclTransfer::*which) {
  const auto has_calls = [&](const NcclTransfer* transfer) { return !(transfer->*which).empty(); };
  if (std::ranges::none_of(transfers, has_calls)) return;
  const Naming what = [&] { return to_string(transfers[0]->description()); };
  Lock lock(mutex_);
  if (failure_) fail(*failure_, lock);
  check(nccl().group_start(), what, lock);
  // A group that has been started must be ended, even after an error.
  ncclResult_t result = ncclSuccess;
  for (const NcclTransfer* transfer : transfers) {
    for (const NcclCall& call : transfer->*which) {
      if (!is_error(result))
        result = make_call(call, transfer->description(), communicator, stream());
    }
  }
  const ncclResult_t ended = nccl().group_end();
  check(is_error(result) ? result : ended, what, lock);
  wait_until_ready(communicator, what, lock);
}

void NcclSession::watch(const Ticket& ticket, const Description& description,
                        std::shared_ptr<const cuda::Event> end) {
  const Lock lock(mutex_);
  if (watched_.empty()) oldest_waits_ = {};
  watched_.push_back({ticket, description, std::move(end)});
}

void NcclSession::finish() {
  cuda::check(cudaStreamSynchronize(stream()), "a collective");
  Lock lock(mutex_);
  if (failure_) fail(*failure_, lock);
  retire_passed();
}

void NcclSession::close() {
  stop_watching();
  Lock lock(mutex_);
  const Naming what = [] { return std::string("the end of NCCL"); };
  // Finalizing waits for the other members, so all take their communicators in one order.
  while (!communicators_.empty()) {
    ncclComm_t communicator = communicators_.begin()->second;
    check(nccl().finalize(communicator), what, lock);
    wait_until_ready(communicator, what, lock);
    communicators_.erase(communicators_.begin());
    check(nccl().destroy(communicator), what, lock);
  }
}

ncclResult_t NcclSession::state_of(ncclComm_t communicator) const {
  ncclResult_t state = ncclSuccess;
  const ncclResult_t result = nccl().state(communicator, &state);
  return result == ncclSuccess ? state : result;
}

void NcclSession::check(ncclResult_t result, const Naming& what, Lock& lock) {
  if (!is_error(result)) return;
  const std::string_view detail = nccl().last_error(nullptr);
  const std::string cause = text(
      "NCCL failed in {}: {}{}{}; NCCL_DEBUG=WARN tells more, and "
      "TESSERA_USE_NCCL=0 does without it",
      what(), nccl().error_text(result), detail.empty() ? "" : ", ", detail);
  if (result == ncclRemoteError) {
    lock.unlock();
    std::this_thread::sleep_for(kTimeForPeer);
    lock.lock();
  }
  fail({about_rank(host_.rank(), cause)}, lock);
}

/// Until this, a call may not have reached the stream, and no other may be made.
void NcclSession::wait_until_ready(ncclComm_t communicator, const Naming& what, Lock& lock) {
  for (WaitClock waiting;;) {
    watchdog_.reassure();
    if (failure_) fail(*failure_, lock);
    const ncclResult_t state = state_of(communicator);
    if (state != ncclInProgress) return check(state, what, lock);
    const double seconds = waiting.look();
    if (seconds > timeout_) give_up(what(), lock);
    lock.unlock();
    seconds < 0.01 ? std::this_thread::yield() : std::this_thread::sleep_for(100us);
    lock.lock();
  }
}

void NcclSession::retire_passed() {
  for (; !watched_.empty() && watched_.front().end->has_passed(); watched_.pop_front()) {
    watched_.front().ticket.mark.advance(FlightEntry::State::done);
    oldest_waits_ = {};
  }
}

void NcclSession::keep_watch() {
  cudaSetDevice(gpu_->index());
  const auto oldest = [this] {
    const Watched& first = watched_.front();
    return text("{} of the group {}", first.description, describe_ranks(*first.ticket.ranks));
  };
  Lock lock(mutex_);
  while (!alarm_.wait_for(lock, 20ms, [this] { return stops_ || failure_; })) {
    watchdog_.reassure();
    try {
      retire_passed();
    } catch (const Error& error) {
      fail({about_rank(host_.rank(), error.what())}, lock);
    }
    // While nothing is under way, an error can only be that a peer has ended.
    if (watched_.empty()) continue;
    for (const auto& [ranks, communicator] : communicators_)
      check(state_of(communicator), oldest, lock);
    if (oldest_waits_.look() <= timeout_) continue;
    watched_.front().ticket.mark.advance(FlightEntry::State::awaited);
    give_up(oldest(), lock);
  }
}

void NcclSession::stop_watching() {
  Lock lock(mutex_);
  stops_ = true;
  lock.unlock();
  alarm_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void NcclSession::abort_all() {
  for (const auto& [ranks, communicator] : std::exchange(communicators_, {}))
    nccl().abort(communicator);
}

void NcclSession::give_up_unanswered() {
  const std::string cause = text(
      "rank {} gave up after {} s (TESSERA_TIMEOUT) on NCCL, while CUDA or NCCL did not answer",
      host_.rank(), timeout_);
  // No inquiry, which would blame a collective whose end the watcher could not note.
  const Failure failure{cause};
  condemn(failure);
  host_.fail_job(failure);
}

/// In this order, since a rank that finds its GPU condemned throws, and would end the job knowing
/// less than is known here.
void NcclSession::condemn(const Failure& failure) {
  host_.mark_job_failed(failure);
  gpu_->condemn(failure.cause);
}

void NcclSession::give_up(const std::string& what, Lock& lock) {
  fail({text("rank {} gave up after {} s (TESSERA_TIMEOUT) in {}, on NCCL", host_.rank(), timeout_,
             what),
        true},
       lock);
}

void NcclSession::fail(const Failure& failure, Lock& lock) {
  if (!failure_) {
    failure_ = failure;
    // First, since the aborted kernels leave garbage and let the stream run on.
    condemn(failure);
    // An abort is slow, and may hang.
    std::thread([this] {
      const Lock inside_nccl(mutex_);
      abort_all();
    }).detach();
  }
  const Failure first = *failure_;
  lock.unlock();
  host_.fail_job(first);
  std::abort();
}

}  // namespace tessera::detail
