#include "tessera/collectives/communicator.h"

#include <algorithm>

#include "tessera/base/detail/events.h"
#include "tessera/base/detail/hash.h"
#include "tessera/base/rank_context.h"
#include "tessera/collectives/checks.h"
#include "tessera/collectives/detail/backend.h"
#include "tessera/collectives/detail/ending.h"
#include "tessera/collectives/detail/finite.h"
#include "tessera/collectives/messages/member_tree.h"

namespace tessera {
namespace {

using detail::Collective;
using detail::CollectiveKind;
using detail::Piece;

int64_t received_bytes(const Collective& collective, int rank, int size) {
  const int64_t result = collective.result.defined() ? collective.result.nbytes() : 0;
  switch (collective.description.kind) {
    case CollectiveKind::all_reduce:
      return 2 * result - 2 * result / size;
    case CollectiveKind::reduce:
    case CollectiveKind::reduce_scatter:
      return result * (size - 1);
    case CollectiveKind::broadcast:
      return rank == collective.description.root ? 0 : result;
    default:
      break;
  }
  int64_t elements = 0;
  for (const Piece& piece : collective.receives) {
    elements += piece.peer == rank ? 0 : piece.region.numel();
  }
  return elements * item_size(collective.description.dtype);
}

/// Copies the piece that the rank sends to itself, and takes it off both lists.
void keep_own_piece(Collective& collective, int rank) {
  const auto is_own = [rank](const Piece& piece) { return piece.peer == rank; };
  const auto from = std::ranges::find_if(collective.sends, is_own);
  const auto to = std::ranges::find_if(collective.receives, is_own);
  if (from == collective.sends.end() || to == collective.receives.end()) return;
  if (collective.after != nullptr) {
    collective.copies.push_back({from->region, to->region});
  } else {
    copy_region(from->region, to->region);
  }
  collective.sends.erase(from);
  collective.receives.erase(to);
}

bool is_on_meta(const Collective& collective) {
  return collective.input.device() == Device::meta || collective.result.device() == Device::meta;
}

uint64_t report(const detail::Group& group, const Collective& collective, int64_t bytes) {
  const uint64_t number = detail::next_event_number();
  const std::vector<int>& ranks = *group.ranks;
  const std::vector<Piece>& pieces =
      collective.sends.empty() ? collective.receives : collective.sends;
  const detail::Description& description = collective.description;
  const bool rounds = description.reduces() && detail::is_inexact(description.dtype) &&
                      description.op != ReduceOp::max && description.op != ReduceOp::min;
  detail::emit(&detail::EventSink::on_collective,
               {number, to_string(description.kind), RankContext::current().current_op,
                group.mesh_dims, ranks, collective.is_pairwise() ? ranks[pieces[0].peer] : -1,
                bytes, collective.whole_bytes(), description.dtype, rounds});
  return number;
}

/// A rank that caught the error and went on would pair its next call with its peers' present one.
void end_job_unless_finite(const detail::Group& group, const Collective& collective) {
  try {
    check_finite(collective, group.rank, *group.ranks);
  } catch (const std::exception& error) {
    group.backend->fail_job({detail::about_rank(group.backend->rank(), error.what())});
  }
}

std::shared_ptr<const detail::MemberTree> tree_of(const detail::Group& group) {
  std::vector<int> hosts = *group.ranks;
  for (int& rank : hosts) rank = group.backend->host_of(rank);
  return std::make_shared<const detail::MemberTree>(hosts);
}

/// Gives the collective its place in its queue, and its entry in the flight record.
detail::Ticket take_ticket(detail::Group& group, const Collective& collective, int64_t bytes) {
  detail::FlightLog& log = group.backend->log();
  if (group.queue == nullptr) group.queue = &(*group.queues)[group.id];
  if (!group.queue->slot) group.queue->slot = log.add_group(group.id, *group.ranks);
  uint64_t id = group.id;
  detail::Group::Queue* queue = group.queue;
  if (collective.is_pairwise()) {
    const bool sends = !collective.sends.empty();
    const int from = sends ? group.rank : collective.receives[0].peer;
    const int to = sends ? collective.sends[0].peer : group.rank;
    id = detail::mix(detail::mix(id, from), to);
    queue = &(*group.queues)[id];
    if (!queue->slot) {
      queue->slot =
          log.add_messages(id, *group.queue->slot, (*group.ranks)[from], (*group.ranks)[to]);
    }
  } else if (!group.tree) {
    group.tree = tree_of(group);
  }
  const uint64_t sequence = queue->started++;
  return {group.ranks, group.rank,
          id,          sequence,
          group.tree,  log.add(*queue->slot, id, sequence, collective.description, bytes)};
}

}  // namespace

Tensor Work::wait() {
  const uint64_t number = std::exchange(event_number_, 0);
  if (number != 0) detail::emit(&detail::EventSink::on_wait, number);
  if (request_) group_->backend->wait(*request_);
  request_.reset();
  if (number != 0) detail::emit(&detail::EventSink::on_wait_end, number);
  return result_;
}

bool Work::done() { return !request_ || group_->backend->done(*request_); }

int Communicator::rank() const { return group_->rank; }

int Communicator::size() const { return static_cast<int>(group_->ranks->size()); }

const std::vector<int>& Communicator::ranks() const { return *group_->ranks; }

Work Communicator::start(Collective collective) const {
  const RankContext& context = RankContext::current();
  const int64_t bytes = received_bytes(collective, rank(), size());
  // A dry run has no peers, so it cannot know a result even on the host.
  Work work(context.is_dry_run ? collective.result.to(Device::meta) : collective.result);
  if (!context.sinks.empty() && !collective.is_control) {
    work.event_number_ = report(*group_, collective, bytes);
  }
  if (is_on_meta(collective) && !context.is_dry_run) return work;
  // The data of one that comes after another is not there yet. It was checked going into the first.
  if (current_checks().finite && !context.is_dry_run && collective.after == nullptr) {
    end_job_unless_finite(*group_, collective);
  }
  keep_own_piece(collective, rank());
  detail::Ticket ticket = take_ticket(*group_, collective, bytes);
  if (collective.after != nullptr) ticket.after = collective.after->request_;
  work.group_ = group_;
  work.request_ = group_->backend->start(std::move(ticket), std::move(collective));
  return work;
}

}  // namespace tessera
