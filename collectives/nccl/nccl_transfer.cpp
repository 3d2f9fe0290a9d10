#include "tessera/collectives/nccl/nccl_transfer.h"

#include <algorithm>

#include "tessera/collectives/detail/gradient_sums.h"
#include "tessera/tensor/cuda/gpu.h"
#include "tessera/tensor/detail/kernels.h"

namespace tessera::detail {
namespace {

using Kind = NcclCall::Kind;

/// Up to this much for all members together, one round in which each gets everything is quicker.
constexpr int64_t kSmallBytes = int64_t{1} << 20;

/// Of so many elements, in whole units of 16 bytes, which NCCL copies fastest.
int64_t aligned(int64_t count) { return round_up(count, 16); }

int64_t largest_of(const std::vector<Piece>& pieces) {
  int64_t largest = 0;
  for (const Piece& piece : pieces) largest = std::max(largest, piece.region.numel());
  return largest;
}

/// The pieces by member, `share` elements apart.
std::vector<cuda::PackedRegion> by_member(const std::vector<Piece>& pieces, int64_t share) {
  std::vector<cuda::PackedRegion> placed;
  placed.reserve(pieces.size());
  for (const Piece& piece : pieces) placed.push_back({piece.region, piece.peer * share});
  return placed;
}

}  // namespace

NcclTransfer::NcclTransfer(Collective collective, int member, int size, bool any_order)
    : collective_(std::move(collective)),
      member_(member),
      size_(size),
      item_(item_size(description().dtype)) {
  // NCCL drops an empty collective but not an empty send, so both sides leave those out.
  const auto is_empty = [](const Piece& piece) { return piece.region.numel() == 0; };
  std::erase_if(collective_.sends, is_empty);
  std::erase_if(collective_.receives, is_empty);
  const Tensor& result = collective_.result;
  std::byte* out = cuda::on_gpu(result);
  switch (description().kind) {
    case CollectiveKind::all_reduce:
      if (result.numel() == 0) break;
      nccl_may_reduce(any_order) ? plan_native_all_reduce() : plan_direct_all_reduce();
      break;
    case CollectiveKind::broadcast:
      if (result.numel() > 0)
        calls = {{Kind::broadcast, out, out, result.numel(), description().root}};
      break;
    case CollectiveKind::reduce_scatter:
      if (nccl_may_reduce(any_order) && plan_native_reduce_scatter()) break;
      [[fallthrough]];
    case CollectiveKind::reduce:
      plan_reduce(collective_.sends, result.defined() ? Region(result) : Region());
      break;
    case CollectiveKind::send:
    case CollectiveKind::receive:
      plan_message();
      break;
    case CollectiveKind::all_gather:
      if (plan_native_all_gather()) break;
      [[fallthrough]];
    default:
      plan_exchange();
  }
}

void NcclTransfer::unpack() const {
  cuda::move_regions(to_unpack_, cuda::on_gpu(arriving_), false);
  const Tensor& result = collective_.result;
  if (!totals_.defined() || result.numel() == 0) return;
  const Tensor totals = totals_.narrow(0, 0, result.numel()).reshape(result.shape());
  if (description().op != ReduceOp::avg) return cuda_kernels().copy(totals, result);
  const Tensor members = Tensor::full({}, size_, DType::int64);
  const Tensor* operands[] = {&totals, &members};
  cuda_kernels().map(MapOp::div, totals.dtype(), operands, result);
}

bool NcclTransfer::nccl_may_reduce(bool any_order) const {
  const Description& call = description();
  // NCCL has no complex types.
  if (!is_floating(call.dtype)) return !is_complex(call.dtype);
  // Two terms have one order, and their sum is rounded once.
  return (call.op == ReduceOp::sum || call.op == ReduceOp::avg) && (any_order || size_ == 2);
}

DType NcclTransfer::travelling_type() const {
  const DType dtype = description().dtype;
  // The sum under an average may be too large for a half type.
  const bool widens = description().op == ReduceOp::avg || size_ > most_members_for_halves();
  return is_half(dtype) && widens ? DType::float32 : dtype;
}

std::byte* NcclTransfer::place_for_totals(int64_t count, DType dtype) {
  const Tensor& result = collective_.result;
  const bool fits = count == result.numel() && dtype == result.dtype();
  if (fits && description().op != ReduceOp::avg) return output_bytes(result);
  totals_ = fits ? result.reshape({count}) : Tensor::empty({count}, dtype, Device::cuda);
  return output_bytes(totals_);
}

void NcclTransfer::plan_native_all_reduce() {
  const DType dtype = travelling_type();
  const Tensor terms = buffers_.emplace_back(collective_.input.to(dtype).contiguous());
  calls = {{Kind::all_reduce, cuda::on_gpu(terms), place_for_totals(terms.numel(), dtype),
            terms.numel(), 0, dtype}};
}

void NcclTransfer::plan_direct_all_reduce() {
  const Tensor input = buffers_.emplace_back(collective_.input.contiguous());
  const Tensor& result = collective_.result;
  const int64_t count = result.numel();
  std::byte* out = output_bytes(result);
  if (result.nbytes() * size_ <= kSmallBytes) {
    reduction = {Tensor::empty({size_, count}, result.dtype(), Device::cuda), out};
    calls = {{Kind::all_gather, cuda::on_gpu(input), output_bytes(reduction->terms), count}};
    return;
  }
  const int64_t each = aligned(ceil_div(count, size_));
  const auto share = [&](const Tensor& x, int member) {
    const int64_t first = std::min(count, member * each);
    return Region(x, first, std::min(each, count - first));
  };
  std::vector<Piece> terms;
  for (int member = 0; member < size_ && member * each < count; ++member) {
    terms.push_back({member, share(input, member)});
  }
  const Region own = share(result, member_);
  plan_reduce(terms, own);
  if (each * size_ == count) {
    later_calls = {{Kind::all_gather, own.base(), out, each}};
    return;
  }
  for (int member = 0; member < size_; ++member) {
    if (member == member_) continue;
    const Region other = share(result, member);
    if (own.numel() > 0)
      later_calls.push_back({Kind::send, own.base(), nullptr, own.numel(), member});
    if (other.numel() > 0)
      later_calls.push_back({Kind::receive, nullptr, other.base(), other.numel(), member});
  }
}

void NcclTransfer::plan_reduce(const std::vector<Piece>& terms, const Region& target) {
  const int64_t count = target.numel();
  if (count > 0)
    reduction = {Tensor::empty({size_, count}, description().dtype, Device::cuda), target.base()};
  const auto row = [&](int member) {
    return output_bytes(reduction->terms) + member * count * item_;
  };
  std::vector<Piece> leaving = terms;
  std::erase_if(leaving, [this](const Piece& term) { return term.peer == member_; });
  const std::vector<const std::byte*> from = dense(leaving);
  for (size_t i = 0; i < leaving.size(); ++i)
    calls.push_back({Kind::send, from[i], nullptr, leaving[i].region.numel(), leaving[i].peer});
  for (const Piece& term : terms) {
    if (term.peer == member_) cuda_kernels().pack(term.region, 0, count, row(member_));
  }
  for (int member = 0; count > 0 && member < size_; ++member) {
    if (member != member_) calls.push_back({Kind::receive, nullptr, row(member), count, member});
  }
}

bool NcclTransfer::plan_native_reduce_scatter() {
  const std::vector<Piece>& terms = collective_.sends;
  const int64_t share = largest_of(terms);
  int64_t total = 0;
  for (const Piece& term : terms) total += term.region.numel();
  if (total == 0) return true;
  if (!pads_little(share, total)) return false;
  const DType dtype = travelling_type();
  cuda::on_gpu(terms[0].region.tensor());
  const std::byte* from = terms[0].region.base();
  if (dtype != description().dtype || total != size_ * share || !lie_in_order(terms, share, from)) {
    // The padding is summed too, whatever it holds, and then dropped.
    const Tensor packed = Tensor::empty({size_ * share}, description().dtype, Device::cuda);
    cuda::move_regions(by_member(terms, share), output_bytes(packed), true);
    from = buffers_.emplace_back(packed.to(dtype)).bytes();
  }
  calls = {{Kind::reduce_scatter, from, place_for_totals(share, dtype), share, 0, dtype}};
  return true;
}

bool NcclTransfer::plan_native_all_gather() {
  const std::vector<Piece>& pieces = collective_.receives;
  const Region own = collective_.sends.empty() ? Region() : collective_.sends[0].region;
  const int64_t share = std::max(largest_of(pieces), own.numel());
  int64_t total = own.numel();
  for (const Piece& piece : pieces) total += piece.region.numel();
  if (total == 0) return true;
  if (!pads_little(share, total)) return false;
  std::byte* to = output_bytes(collective_.result);
  const bool in_place = total == size_ * share && collective_.result.numel() == total &&
                        lie_in_order(pieces, share, to);
  if (!in_place) {
    arriving_ = scratch(size_ * share);
    to = output_bytes(arriving_);
    to_unpack_ = by_member(pieces, share);
  }
  std::byte* from = to + member_ * share * item_;
  if (!in_place && own.is_dense() && own.numel() == share) {
    cuda::on_gpu(own.tensor());
    from = own.base();
  } else if (!in_place) {
    cuda_kernels().pack(own, 0, own.numel(), from);
  }
  calls = {{Kind::all_gather, from, to, share}};
  return true;
}

void NcclTransfer::plan_message() {
  plan_exchange();
  for (NcclCall& call : calls) {
    std::byte* data = call.kind == Kind::send ? const_cast<std::byte*>(call.from) : call.to;
    call = {Kind::broadcast, data, data, call.count, 0};
  }
}

void NcclTransfer::plan_exchange() {
  const std::vector<Piece>& sends = collective_.sends;
  const bool repeats = description().kind == CollectiveKind::all_gather && !sends.empty();
  const std::vector<const std::byte*> from = dense(repeats ? std::vector{sends[0]} : sends);
  for (size_t i = 0; i < sends.size(); ++i) {
    calls.push_back(
        {Kind::send, from[repeats ? 0 : i], nullptr, sends[i].region.numel(), sends[i].peer});
  }
  int64_t count = 0;
  for (const auto& [peer, region] : collective_.receives) {
    if (!region.is_dense())
      to_unpack_.push_back({region, std::exchange(count, count + aligned(region.numel()))});
  }
  if (count > 0) arriving_ = scratch(count);
  auto packed = to_unpack_.begin();
  for (const auto& [peer, region] : collective_.receives) {
    std::byte* to =
        region.is_dense() ? region.base() : output_bytes(arriving_) + packed++->first * item_;
    calls.push_back({Kind::receive, nullptr, to, region.numel(), peer});
  }
}

Tensor NcclTransfer::scratch(int64_t count) {
  return buffers_.emplace_back(Tensor::empty({count}, description().dtype, Device::cuda));
}

/// Where each piece is to be read, after one launch has packed those that need it.
std::vector<const std::byte*> NcclTransfer::dense(const std::vector<Piece>& pieces) {
  std::vector<cuda::PackedRegion> to_pack;
  int64_t count = 0;
  for (const auto& [peer, region] : pieces) {
    cuda::on_gpu(region.tensor());
    if (!region.is_dense())
      to_pack.push_back({region, std::exchange(count, count + aligned(region.numel()))});
  }
  std::byte* first = count > 0 ? output_bytes(scratch(count)) : nullptr;
  cuda::move_regions(to_pack, first, true);
  std::vector<const std::byte*> places;
  places.reserve(pieces.size());
  auto packed = to_pack.begin();
  for (const auto& [peer, region] : pieces)
    places.push_back(region.is_dense() ? region.base() : first + packed++->first * item_);
  return places;
}

/// Shares so uneven that padding would more than double them go directly.
bool NcclTransfer::pads_little(int64_t share, int64_t total) const {
  return size_ * share * item_ <= std::max(2 * total * item_, kSmallBytes);
}

/// Whether the pieces lie as NCCL's own collectives have them: by member, from `first` on.
bool NcclTransfer::lie_in_order(const std::vector<Piece>& pieces, int64_t share,
                                const std::byte* first) const {
  return std::ranges::all_of(pieces, [&](const Piece& piece) {
    return piece.region.is_dense() && piece.region.base() - first == piece.peer * share * item_;
  });
}

}  // namespace tessera::detail
