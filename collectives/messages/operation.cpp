#include "tessera/collectives/messages/operation.h"

#include <algorithm>

#include "tessera/base/detail/hash.h"
#include "tessera/collectives/detail/rank_list.h"
#include "tessera/collectives/messages/local_work.h"
#include "tessera/tensor/cpu/copy_bytes.h"
#include "tessera/tensor/detail/kernels.h"

namespace tessera::detail {
namespace {

/// The parts of one round together, in each direction, unless that would make them tiny.
constexpr int64_t kRoundBytes = int64_t{2} << 20;
constexpr int64_t kSmallestPart = int64_t{16} << 10;

/// Whether a piece is received in its region, and not in the staging buffer. The only term that a
/// reduction receives can arrive in its target.
bool arrives_in_place(const Phase& phase, const Piece& piece) {
  if (!piece.region.is_dense()) return false;
  return phase.reductions.empty() ||
         (phase.receives.size() == 1 && piece.region.tensor().dtype() == phase.dtype);
}

}  // namespace

void Part::pack(std::byte* out) const {
  if (count > 0) cpu_kernels().pack(region, first, count, out);
}

const std::byte* Part::dense() const {
  if (region.is_dense()) return region.base() + first * item_size(region.tensor().dtype());
  pack(staging);
  return staging;
}

Operation::Operation(Ticket ticket, Collective&& collective, PartLimits limits)
    : ticket_(std::move(ticket)), description_(collective.description), limits_(limits) {
  const Device device =
      collective.result.defined() ? collective.result.device() : collective.input.device();
  phases_ = schedule(std::move(collective), ticket_);
  int64_t bytes = 0;
  for (const Phase& phase : phases_) {
    measure(phase);
    bytes = std::max(bytes, staging_bytes(phase));
  }
  if (bytes > 0) staging_ = Tensor::empty({bytes}, DType::uint8, device);
}

Operation* Operation::awaited_operation() const {
  auto* earlier = static_cast<Operation*>(ticket_.after.get());
  return earlier != nullptr && !earlier->done() ? earlier : nullptr;
}

void Operation::measure(const Phase& phase) {
  item_ = item_size(phase.dtype);
  const int64_t most = phase.crosses_hosts ? limits_.between_hosts : limits_.usual;
  part_ = std::max<int64_t>(
      std::min(most, std::max(kRoundBytes / phase.width, kSmallestPart)) / item_, 1);
}

int64_t Operation::part_size(const Region& region) const {
  if (first_ > 0 && first_ >= region.numel()) return -1;
  return std::min(part_, region.numel() - first_);
}

int64_t Operation::staging_bytes(const Phase& phase) const {
  int64_t count = 0;
  const auto add = [&](const Region& region, bool always) {
    if (always || !region.is_dense()) count += part_size(region);
  };
  for (const Piece& piece : phase.sends) add(piece.region, false);
  for (const Piece& piece : phase.receives) add(piece.region, !arrives_in_place(phase, piece));
  for (const Reduction& reduction : phase.reductions) add(reduction.own, false);
  return count * item_;
}

std::byte* Operation::stage(int64_t count) {
  return output_bytes(staging_) + std::exchange(staged_, staged_ + count * item_);
}

Part Operation::current_part(const Region& region, bool repeats) {
  const int64_t count = part_size(region);
  return {region, first_, count, region.is_dense() ? nullptr : stage(count), repeats};
}

uint64_t Operation::shape_digest(const Piece& piece) const {
  return description_.kind == CollectiveKind::permute ? mix_all(0, piece.region.tensor().shape())
                                                      : 0;
}

bool Operation::begin_round(Transport& transport) {
  if (done()) return false;
  const Phase& phase = phases_[phase_];
  if (first_ == 0) {
    measure(phase);
    for (const Copy& copy : phase.copies) run_copy(copy);
  }
  staged_ = 0;
  expected_.reserve(phase.receives.size());
  for (const Piece& piece : phase.receives) {
    const int64_t count = part_size(piece.region);
    if (count < 0) continue;
    std::byte* into =
        arrives_in_place(phase, piece) ? piece.region.base() + first_ * item_ : stage(count);
    expected_.push_back({world_rank(piece.peer), &piece, into});
  }
  std::ranges::sort(expected_, {},
                    [](const Expected& part) { return std::pair(part.source, part.piece); });
  open_ = std::ssize(expected_);
  const Region* last = nullptr;
  for (const Piece& piece : phase.sends) {
    const int64_t count = part_size(piece.region);
    if (count < 0) continue;
    const Envelope envelope{description_,
                            ticket_.queue,
                            ticket_.sequence,
                            world_rank(ticket_.rank),
                            0,
                            0,
                            static_cast<int32_t>(count * item_),
                            piece.region.numel() * item_,
                            shape_digest(piece)};
    const Region& region = piece.region;
    const bool repeats = last != nullptr && last->is_dense() && region.is_dense() &&
                         last->base() == region.base() && last->numel() == region.numel();
    last = &region;
    if (!transport.send(world_rank(piece.peer), envelope, current_part(region, repeats), *this)) {
      ++open_;
    }
  }
  return true;
}

void Operation::reduce(const Phase& phase) {
  auto received =
      SmallVector<const std::byte*>::filled(static_cast<int>(phase.receives.size()), nullptr);
  for (const Expected& term : expected_) {
    received[static_cast<int>(term.piece - phase.receives.data())] =
        term.borrowed ? term.borrowed : term.into;
  }
  const Combination how{description_.op, phase.dtype,
                        phase.completes ? static_cast<int>(ticket_.ranks->size()) : 0};
  for (const Reduction& reduction : phase.reductions) {
    const int64_t count = part_size(reduction.target);
    if (count <= 0) continue;
    int next = reduction.first_received;
    SmallVector<const std::byte*> terms;
    for (int place = 0; place < reduction.count; ++place) {
      terms.push_back(place == reduction.own_place ? current_part(reduction.own).dense()
                                                   : received[next++]);
    }
    combine_terms(how, {terms.begin(), terms.end()}, reduction.target, first_, count);
  }
}

void Operation::end_round(Transport& transport) {
  const Phase& phase = phases_[phase_];
  if (!phase.reductions.empty()) reduce(phase);
  for (const Expected& part : expected_) {
    if (part.borrowed) transport.give_back(part.borrowed);
    const Region& region = part.piece->region;
    if (part.into && !region.is_dense()) {
      cpu_kernels().unpack(part.into, region, first_, part_size(region));
    }
  }
  expected_.clear();

  first_ += part_;
  const auto goes_on = [this](const Piece& piece) { return part_size(piece.region) >= 0; };
  const auto reduces_more = [this](const Reduction& some) { return part_size(some.target) >= 0; };
  if (std::ranges::any_of(phase.sends, goes_on) || std::ranges::any_of(phase.receives, goes_on) ||
      std::ranges::any_of(phase.reductions, reduces_more)) {
    return;
  }
  first_ = 0;
  // Letting go at once spares the caller a copy when it next writes to the input or the result.
  phases_[phase_++] = {};
  if (done()) staging_ = {};
}

void Operation::check_agreement(const Envelope& envelope) const {
  if (agree(envelope.description, description_)) return;
  const std::string own = to_string(description_);
  const std::string other = to_string(envelope.description);
  // This is how a tensor reaches another mesh.
  const bool differ_in_shape = description_.kind == CollectiveKind::all_to_all &&
                               envelope.description.kind == description_.kind &&
                               envelope.description.extents != description_.extents;
  fail(
      "ranks disagree at {}: rank {} is at {}, but rank {} is at {}{}; all members must make the "
      "same calls in the same order{}",
      describe_place(), world_rank(ticket_.rank), own, envelope.source, other,
      own == other ? " with other counts, layouts or seeds" : "",
      differ_in_shape
          ? ". Only the ranks of a mesh know a shape that depends on its values, so give "
            "bincount a minlength that covers them, and from_local the shape"
          : "");
}

bool Operation::accept(const Envelope& envelope, const std::byte* enclosed, Transport& transport) {
  const auto at = std::ranges::partition_point(expected_, [&](const Expected& other) {
    return other.source < envelope.source || (other.source == envelope.source && other.arrived);
  });
  if (at == expected_.end() || at->source != envelope.source) return false;
  const Region& region = at->piece->region;
  if (envelope.piece_bytes != region.numel() * item_ ||
      envelope.shape_digest != shape_digest(*at->piece)) {
    fail(
        "ranks disagree at {}: in {}, rank {} expects {} bytes of shape {} from rank {}, which "
        "sends {} bytes{}",
        describe_place(), description_, world_rank(ticket_.rank), region.numel() * item_,
        region.tensor().shape(), envelope.source, envelope.piece_bytes,
        envelope.piece_bytes == region.numel() * item_ ? " of another shape" : "");
  }
  if (envelope.bytes != part_size(region) * item_) {
    fail("TESSERA_PIECE_BYTES differs between ranks {} and {}; set the same on all",
         world_rank(ticket_.rank), envelope.source);
  }
  at->arrived = true;
  if (envelope.encloses_data()) {
    cpu::copy_bytes(at->into, enclosed, envelope.bytes);
  } else if (const std::byte* lent = transport.borrow(envelope); lent == nullptr) {
    std::copy_n(enclosed, envelope.head_bytes, at->into);
    if (!transport.fetch(envelope, at->into + envelope.head_bytes, *this)) return true;
  } else if (holds_loans()) {
    at->borrowed = lent;
  } else {
    cpu_kernels().unpack(lent, region, first_, part_size(region));
    transport.give_back(lent);
    at->into = nullptr;
  }
  --open_;
  return true;
}

std::string Operation::describe_place() const {
  return text("{} {} of the group {}", description_.is_pairwise() ? "message" : "collective",
              ticket_.sequence + 1, describe_ranks(*ticket_.ranks));
}

std::string Operation::describe() const { return text("{} ({})", description_, describe_place()); }

std::vector<int> Operation::awaited_ranks() const {
  std::vector<int> silent;
  for (const Expected& part : expected_) {
    if (!part.arrived) silent.push_back(part.source);
  }
  if (silent.empty() && !done()) {
    for (const Piece& piece : phases_[phase_].sends) silent.push_back(world_rank(piece.peer));
  }
  std::ranges::sort(silent);
  silent.erase(std::unique(silent.begin(), silent.end()), silent.end());
  return silent;
}

}  // namespace tessera::detail
