#include "tessera/collectives/nccl/nccl_transfer.h"

#include <algorithm>

#include "tessera/tensor/cuda/gpu.h"
#include "tessera/tensor/detail/kernels.h"

namespace tessera::detail {
namespace {

using Kind = NcclCall::Kind;

/// Up to this much for all members together, one round in which each gets everything is quicker.
constexpr int64_t kSmallBytes = int64_t{1} << 20;

bool all_have(const std::vector<Piece>& pieces, int64_t count) {
  return std::ranges::all_of(pieces,
                             [count](const Piece& piece) { return piece.region.numel() == count; });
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
      if (result.numel() > 0) plan_all_reduce(nccl_may_reduce(any_order));
      break;
    case CollectiveKind::broadcast:
      if (result.numel() > 0)
        calls = {{Kind::broadcast, out, out, result.numel(), description().root}};
      break;
    case CollectiveKind::reduce_scatter:
      if (nccl_may_reduce(any_order) && plan_even_reduce_scatter()) break;
      [[fallthrough]];
    case CollectiveKind::reduce:
      plan_reduce(collective_.sends, result.defined() ? Region(result) : Region());
      break;
    case CollectiveKind::all_gather:
      if (plan_even_all_gather()) break;
      [[fallthrough]];
    default:
      plan_exchange();
  }
}

void NcclTransfer::unpack() const {
  for (const auto& [packed, region] : to_unpack_)
    cuda_kernels().unpack(packed, region, 0, region.numel());
}

bool NcclTransfer::nccl_may_reduce(bool any_order) const {
  const DType dtype = description().dtype;
  if (!is_floating(dtype)) return true;
  // Two terms have one order, and their sum is rounded once.
  return description().op == ReduceOp::sum && (size_ == 2 || (any_order && item_ >= 4));
}

void NcclTransfer::plan_all_reduce(bool natively) {
  const Tensor input = buffers_.emplace_back(collective_.input.contiguous());
  const Tensor& result = collective_.result;
  const int64_t count = result.numel();
  std::byte* out = output_bytes(result);
  if (natively) {
    calls = {{Kind::all_reduce, cuda::on_gpu(input), out, count}};
    return;
  }
  if (result.nbytes() * size_ <= kSmallBytes) {
    reduction = {Tensor::empty({size_, count}, result.dtype(), Device::cuda), out};
    calls = {{Kind::all_gather, cuda::on_gpu(input), output_bytes(reduction->terms), count}};
    return;
  }
  // Shares start at multiples of 16 bytes, which NCCL copies fastest.
  const int64_t each = ceil_div(count, int64_t{16} * size_) * 16;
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
  for (const Piece& term : terms) {
    if (term.peer == member_) {
      cuda_kernels().pack(term.region, 0, count, row(member_));
    } else {
      calls.push_back({Kind::send, dense(term.region), nullptr, term.region.numel(), term.peer});
    }
  }
  for (int member = 0; count > 0 && member < size_; ++member) {
    if (member != member_) calls.push_back({Kind::receive, nullptr, row(member), count, member});
  }
}

bool NcclTransfer::plan_even_reduce_scatter() {
  const std::vector<Piece>& terms = collective_.sends;
  const int64_t count = collective_.result.numel();
  if (std::ssize(terms) != size_ || !all_have(terms, count)) return false;
  cuda::on_gpu(terms[0].region.tensor());
  std::byte* from = terms[0].region.base();
  if (!lie_in_order(terms, from)) {
    from = scratch(size_ * count);
    for (const Piece& term : terms)
      cuda_kernels().pack(term.region, 0, count, from + term.peer * count * item_);
  }
  calls = {{Kind::reduce_scatter, from, output_bytes(collective_.result), count}};
  return true;
}

bool NcclTransfer::plan_even_all_gather() {
  const std::vector<Piece>& pieces = collective_.receives;
  if (collective_.sends.empty() || std::ssize(pieces) != size_ - 1) return false;
  const Region& own = collective_.sends[0].region;
  const int64_t count = own.numel();
  if (!all_have(pieces, count)) return false;
  std::byte* to = output_bytes(collective_.result);
  const bool in_place = collective_.result.numel() == size_ * count && lie_in_order(pieces, to);
  if (!in_place) {
    to = scratch(size_ * count);
    cuda_kernels().pack(own, 0, count, to + member_ * count * item_);
    for (const Piece& piece : pieces)
      to_unpack_.emplace_back(to + piece.peer * count * item_, piece.region);
  }
  calls = {{Kind::all_gather, to + member_ * count * item_, to, count}};
  return true;
}

void NcclTransfer::plan_exchange() {
  for (const Piece& piece : collective_.sends) {
    const bool repeats = description().kind == CollectiveKind::all_gather && !calls.empty();
    calls.push_back({Kind::send, repeats ? calls[0].from : dense(piece.region), nullptr,
                     piece.region.numel(), piece.peer});
  }
  for (const auto& [peer, region] : collective_.receives) {
    std::byte* to = region.is_dense() ? region.base() : scratch(region.numel());
    if (!region.is_dense()) to_unpack_.emplace_back(to, region);
    calls.push_back({Kind::receive, nullptr, to, region.numel(), peer});
  }
}

std::byte* NcclTransfer::scratch(int64_t count) {
  return output_bytes(
      buffers_.emplace_back(Tensor::empty({count}, description().dtype, Device::cuda)));
}

const std::byte* NcclTransfer::dense(const Region& region) {
  cuda::on_gpu(region.tensor());
  if (region.is_dense()) return region.base();
  std::byte* packed = scratch(region.numel());
  cuda_kernels().pack(region, 0, region.numel(), packed);
  return packed;
}

/// Whether pieces of one size lie as NCCL's own collectives have them: by member, from `first` on.
bool NcclTransfer::lie_in_order(const std::vector<Piece>& pieces, const std::byte* first) const {
  return std::ranges::all_of(pieces, [&](const Piece& piece) {
    return piece.region.is_dense() &&
           piece.region.base() - first == piece.peer * piece.region.numel() * item_;
  });
}

}  // namespace tessera::detail
