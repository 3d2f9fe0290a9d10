#include "tessera/base/detail/format.h"
#include "tessera/base/detail/hash.h"
#include "tessera/collectives/detail/ending.h"
#include "tessera/collectives/detail/rank_list.h"
#include "tessera/collectives/messages/transport.h"
#include "tessera/collectives/nccl/nccl_messages.h"
#include "tessera/collectives/nccl/transport.h"

namespace tessera::detail {
namespace {

class LibraryTransport final : public NcclTransport {
 public:
  LibraryTransport(Backend& host, const NcclSettings& settings)
      : host_(host), settings_(settings) {}

  std::shared_ptr<GpuRequest> start(const Ticket& ticket, Collective&& collective) override {
    if (collective.is_pairwise()) {
      // On the CPU, so small a send is done before its receive has started. Only the host can do
      // that.
      const int64_t bytes =
          (collective.sends.empty() ? collective.result : collective.input).nbytes();
      if (bytes <= kMostEnclosed) return start_staged(host_, ticket, collective);
      return or_end_job([&] { return post(ticket, collective); });
    }
    // Queued behind one that waits for a peer, it would block the launch of a held message.
    const auto is_alone = [&] {
      std::erase_if(under_way_, [](const auto& request) { return !request->needs_buffers(); });
      return under_way_.empty();
    };
    if (!is_alone()) advance_until(is_alone);
    advance();
    NcclChannel* channel = or_end_job([&] { return channel_of(ticket); });
    if (channel == nullptr) return start_staged(host_, ticket, collective);
    return or_end_job([&] {
      if (settings_.checks_agreement) {
        Agreement agreement(host_, ticket, collective);
        advance_until([&] { return agreement.done(); });
        agreement.verify();
      }
      auto request =
          std::make_shared<NcclRequest>(ticket, std::move(collective), settings_.sums_in_any_order);
      request->issue(*session_, *channel);
      return under_way_.emplace_back(std::move(request));
    });
  }

  void advance() override {
    if (queues_.empty()) return;
    if (session_) session_->note_progress();
    or_end_job([&] {
      // NCCL takes the calling thread's GPU.
      cuda::Gpu::current();
      for (auto& [key, queue] : queues_) queue.advance();
    });
  }

  void advance_until(const std::function<bool()>& done) override {
    const auto is_over = [&] {
      advance();
      return first_holding() == nullptr || done();
    };
    if (!is_over()) poll(is_over, first_holding()->describe_held());
  }

  void finish() override {
    advance_until([] { return false; });
    if (session_) session_->finish();
  }

  void close() override {
    queues_.clear();
    under_way_.clear();
    if (session_) session_->close();
  }

 private:
  /// NCCL matches calls by their order alone. If a rank could catch an error here and go on, its
  /// next call would meet the one that it has left out.
  template <class Step>
  std::invoke_result_t<Step> or_end_job(const Step& step) {
    try {
      return step();
    } catch (const std::exception& error) {
      host_.fail_job({about_rank(host_.rank(), error.what())});
      throw;
    }
  }

  NcclSession& session() {
    if (!session_) session_ = std::make_unique<NcclSession>(host_);
    return *session_;
  }

  /// Calls `step` until it is true, under a deadline.
  void poll(const std::function<bool()>& step, const std::string& what) {
    const double timeout = timeout_seconds();
    for (WaitClock waiting; !step();) {
      const double seconds = waiting.look();
      if (seconds > timeout && session_) session_->give_up(what);
      if (seconds > timeout)
        host_.fail_job({text("rank {} gave up after {} s (TESSERA_TIMEOUT) in {}", host_.rank(),
                             timeout, what),
                        true});
      seconds < 0.01 ? std::this_thread::yield()
                     : std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }

  const MessageQueue* first_holding() const {
    for (const auto& [key, queue] : queues_) {
      if (queue.holds_any()) return &queue;
    }
    return nullptr;
  }

  std::shared_ptr<GpuRequest> post(const Ticket& ticket, const Collective& collective) {
    MessageQueue& queue = queues_
                              .try_emplace(ticket.queue, host_, ticket, collective,
                                           [this]() -> NcclSession& { return session(); })
                              .first->second;
    std::shared_ptr<GpuRequest> message =
        queue.post(ticket, collective, settings_.checks_agreement);
    advance();
    return message;
  }

  /// Null if the group's collectives are staged.
  NcclChannel* channel_of(const Ticket& ticket) {
    const std::vector<int>& ranks = *ticket.ranks;
    cuda::Gpu::current();
    if (const auto known = channels_.find(ranks); known != channels_.end()) return known->second;
    const uint64_t key = mix_all(0, ranks);
    const NcclHandshake handshake(host_, key, ranks, ticket.rank, ticket.tree);
    advance_until([&] { return handshake.done(); });
    const std::optional<ncclUniqueId> id = handshake.wait();
    if (!id) return channels_[ranks] = nullptr;
    NcclChannel& channel =
        session().open(key, text("the start of NCCL among {}", describe_ranks(ranks)), *id,
                       static_cast<int>(ranks.size()), ticket.rank, false);
    const auto has_joined = [&] {
      advance();
      return session_->has_joined(channel);
    };
    poll(has_joined, channel.name);
    return channels_[ranks] = &channel;
  }

  Backend& host_;
  NcclSettings settings_;
  std::unique_ptr<NcclSession> session_;
  std::map<std::vector<int>, NcclChannel*> channels_;
  std::map<uint64_t, MessageQueue> queues_;
  /// The collectives that have neither ended nor been waited for. Their `Work` may be gone.
  std::vector<std::shared_ptr<NcclRequest>> under_way_;
};

}  // namespace

std::unique_ptr<NcclTransport> make_nccl_transport(Backend& host, const NcclSettings& settings) {
  return std::make_unique<LibraryTransport>(host, settings);
}

}  // namespace tessera::detail
