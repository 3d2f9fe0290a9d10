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
/// What NCCL may need for a communicator, or to connect to further peers.
constexpr size_t kRoomBytes = size_t{2} << 30;
/// A rank may have many channels for messages, and their kernels wait on the GPU side by side.
constexpr int kBlocksForMessages = 8;

ncclDataType_t type_of(DType dtype) {
  switch (dtype) {
    case DType::boolean:
    case DType::uint8:
    case DType::complex64:
    case DType::complex128:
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

/// An average is summed here and divided later. On bools, a sum is an or, and a product an and.
ncclRedOp_t op_of(const Description& description) {
  const bool truths = description.dtype == DType::boolean;
  if (description.op == ReduceOp::sum || description.op == ReduceOp::avg)
    return truths ? ncclMax : ncclSum;
  if (description.op == ReduceOp::prod) return truths ? ncclMin : ncclProd;
  return description.op == ReduceOp::max ? ncclMax : ncclMin;
}

ncclResult_t make_call(const NcclCall& call, const Description& description,
                       ncclComm_t communicator, cudaStream_t stream) {
  const size_t bytes = call.count * item_size(description.dtype);
  const ncclDataType_t type = type_of(call.dtype);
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

}  // namespace

NcclSession::NcclSession(Backend& host)
    : host_(host),
      gpu_(cuda::Gpu::current().shared_from_this()),
      timeout_(timeout_seconds()),
      common_stream_(nccl_keeps_launch_order() ? nullptr : std::make_shared<cuda::Stream>(true)),
      watchdog_(timeout_ + kTimeForPeer.count(), [this] { give_up_unanswered(); }),
      thread_([this] { keep_watch(); }) {}

NcclSession::~NcclSession() {
  stop_watching();
  abort_all();
}

std::string NcclSession::Watched::name() const {
  return text("{} of the group {}", description, describe_ranks(*ticket.ranks));
}

NcclChannel& NcclSession::open(uint64_t key, std::string name, const ncclUniqueId& id, int size,
                               int member, bool for_messages) {
  make_room();
  std::packaged_task join([=, gpu = gpu_->index()] {
    cudaSetDevice(gpu);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 1;
    if (for_messages) config.maxCTAs = kBlocksForMessages;
    ncclComm_t communicator = nullptr;
    const ncclResult_t result = nccl().init(&communicator, size, id, member, &config);
    return std::pair(result, communicator);
  });
  const Lock inside_nccl(nccl_mutex_);
  NcclChannel& channel = channels_[key];
  channel = {
      std::move(name),
      common_stream_ && !for_messages ? common_stream_ : std::make_shared<cuda::Stream>(true),
      join.get_future()};
  // If a member never comes, the job ends with this thread still waiting.
  std::thread(std::move(join)).detach();
  return channel;
}

bool NcclSession::has_joined(NcclChannel& channel) {
  if (!channel.joining.valid()) return true;
  if (channel.joining.wait_for(0s) != std::future_status::ready) return false;
  const auto [result, communicator] = channel.joining.get();
  check(result, [&] { return channel.name; });
  const Lock inside_nccl(nccl_mutex_);
  channel.communicator = communicator;
  return true;
}

/// NCCL allocates beside the cache. It cannot try again, since a failure ends the communicator.
void NcclSession::make_room() {
  size_t available = 0;
  size_t total = 0;
  cuda::check(cudaMemGetInfo(&available, &total), "asking for the free memory");
  Lock lock(mutex_);
  retire_passed();
  // Freeing waits for the whole GPU, where a message may be waiting for what this rank does next.
  if (available >= kRoomBytes || std::ranges::any_of(watched_, &Watched::is_message)) return;
  lock.unlock();
  gpu_->memory().release_cached();
}

std::shared_ptr<const cuda::Event> NcclSession::issue(NcclChannel& channel, const Ticket& ticket,
                                                      const NcclTransfer& transfer,
                                                      const cuda::Event& packed) {
  const auto is_direct = [](const NcclCall& call) { return call.kind <= NcclCall::Kind::receive; };
  if (!channel.has_sent_directly && std::ranges::any_of(transfer.calls, is_direct)) {
    channel.has_sent_directly = true;
    make_room();
  }
  Lock lock(mutex_);
  if (const std::optional<Failure> failure = failure_) {
    lock.unlock();
    fail(*failure);
  }
  rank_is_silent_ = {};
  watched_.push_back({ticket, transfer.description()});
  lock.unlock();

  cudaStream_t stream = channel.stream->get();
  packed.hold_back(stream);
  issue_group(channel, transfer.description(), transfer.calls);
  if (const auto& reduction = transfer.reduction)
    cuda::combine_rows(transfer.description().op, reduction->terms, reduction->out, stream);
  issue_group(channel, transfer.description(), transfer.later_calls);
  auto end = std::make_shared<const cuda::Event>(stream);
  lock.lock();
  watched_.back().end = end;
  return end;
}

void NcclSession::issue_group(const NcclChannel& channel, const Description& description,
                              const std::vector<NcclCall>& calls) {
  if (calls.empty()) return;
  Lock inside_nccl(nccl_mutex_);
  // The job is ending, and an abort may have taken the communicator.
  if (channel.communicator == nullptr) return;
  ncclResult_t result = nccl().group_start();
  if (result == ncclSuccess) {
    for (const NcclCall& call : calls) {
      if (result == ncclSuccess)
        result = make_call(call, description, channel.communicator, channel.stream->get());
    }
    // A group that has been started must be ended, even after an error.
    const ncclResult_t ended = nccl().group_end();
    if (result == ncclSuccess) result = ended;
  }
  inside_nccl.unlock();
  check(result, [&] { return to_string(description); });
}

void NcclSession::note_progress() {
  const Lock lock(mutex_);
  rank_is_silent_ = {};
}

void NcclSession::finish() {
  for (const auto& [key, channel] : channels_)
    cuda::check(cudaStreamSynchronize(channel.stream->get()), "a collective");
  Lock lock(mutex_);
  retire_passed();
  const std::optional<Failure> failure = failure_;
  lock.unlock();
  if (failure) fail(*failure);
}

void NcclSession::close() {
  // From here on, the watchdog keeps the deadline.
  stop_watching();
  const auto what = [] { return std::string("the end of NCCL"); };
  // Finalizing waits for the other members, so all take their channels in one order.
  for (auto& [key, channel] : channels_) {
    ncclComm_t communicator = std::exchange(channel.communicator, nullptr);
    if (communicator == nullptr) continue;
    watchdog_.reassure();
    check(nccl().finalize(communicator), what);
    check(nccl().destroy(communicator), what);
  }
}

void NcclSession::check(ncclResult_t result, const std::function<std::string()>& what) {
  if (result == ncclSuccess) return;
  const std::string_view detail = nccl().last_error(nullptr);
  const std::string cause = text(
      "NCCL failed in {}: {}{}{}; NCCL_DEBUG=WARN tells more, and "
      "TESSERA_USE_NCCL=0 does without it",
      what(), nccl().error_text(result), detail.empty() ? "" : ", ", detail);
  if (result == ncclRemoteError) std::this_thread::sleep_for(kTimeForPeer);
  fail({about_rank(host_.rank(), cause)});
}

void NcclSession::check_communicators(const std::string& what) {
  Lock inside_nccl(nccl_mutex_, std::try_to_lock);
  if (!inside_nccl) return;
  ncclResult_t state = ncclSuccess;
  for (const auto& [key, channel] : channels_) {
    if (channel.communicator == nullptr || state != ncclSuccess) continue;
    const ncclResult_t result = nccl().state(channel.communicator, &state);
    if (result != ncclSuccess) state = result;
  }
  inside_nccl.unlock();
  check(state, [&] { return what; });
}

/// Needs `mutex_`.
void NcclSession::retire_passed() {
  for (auto work = watched_.begin(); work != watched_.end();) {
    if (!work->end || !work->end->has_passed()) {
      ++work;
      continue;
    }
    work->ticket.mark.advance(FlightEntry::State::done);
    rank_is_silent_ = {};
    if (work == std::ranges::find(watched_, false, &Watched::is_message))
      oldest_collective_waits_ = {};
    work = watched_.erase(work);
  }
}

void NcclSession::keep_watch() {
  cudaSetDevice(gpu_->index());
  Lock lock(mutex_);
  while (!alarm_.wait_for(lock, 20ms, [this] { return stops_ || failure_; })) {
    watchdog_.reassure();
    try {
      retire_passed();
    } catch (const Error& error) {
      lock.unlock();
      fail({about_rank(host_.rank(), error.what())});
    }
    // While nothing is under way, an error can only be that a peer has ended.
    if (watched_.empty()) continue;
    const Watched oldest = watched_.front();
    // A message may be posted long before its peer comes, so it is late only if its rank is stuck.
    const bool is_late = rank_is_silent_.look() > timeout_ ||
                         (!std::ranges::all_of(watched_, &Watched::is_message) &&
                          oldest_collective_waits_.look() > timeout_);
    lock.unlock();
    check_communicators(oldest.name());
    if (is_late) {
      oldest.ticket.mark.advance(FlightEntry::State::awaited);
      give_up(oldest.name());
    }
    lock.lock();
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
  const Lock inside_nccl(nccl_mutex_);
  for (auto& [key, channel] : channels_) {
    if (channel.communicator) nccl().abort(std::exchange(channel.communicator, nullptr));
  }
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

void NcclSession::give_up(const std::string& what) {
  fail({text("rank {} gave up after {} s (TESSERA_TIMEOUT) in {}, on NCCL", host_.rank(), timeout_,
             what),
        true});
}

void NcclSession::fail(const Failure& failure) {
  Lock lock(mutex_);
  if (!failure_) {
    failure_ = failure;
    // First, since the aborted kernels leave garbage and let the stream run on.
    condemn(failure);
    // An abort is slow, and may hang.
    std::thread([this] { abort_all(); }).detach();
  }
  const Failure first = *failure_;
  lock.unlock();
  host_.fail_job(first);
  std::abort();
}

}  // namespace tessera::detail
