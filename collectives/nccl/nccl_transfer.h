#pragma once

#include <optional>
#include <vector>

#include "tessera/collectives/detail/collective.h"
#include "tessera/tensor/cuda/cuda_kernels.h"

namespace tessera::detail {

/// One call of NCCL. All but the reductions move plain bytes.
struct NcclCall {
  enum class Kind : uint8_t { send, receive, broadcast, all_gather, all_reduce, reduce_scatter };

  Kind kind;
  const std::byte* from;
  std::byte* to;
  /// In elements, as NCCL counts them for that kind; never zero.
  int64_t count;
  /// Or the root.
  int peer = 0;
  /// For a reduction, the type in which the terms travel.
  DType dtype = DType::uint8;
};

/// A collective as NCCL calls on dense buffers: `calls`, then perhaps a reduction by our own
/// kernel, and then `later_calls`. All members choose alike, from the description and the sizes.
///
/// NCCL's own collectives pass data round rings and trees, so little of it crosses between hosts.
/// They take equal shares, and uneven ones are padded. But NCCL drops NaN under max and min. For
/// those, and for sums whose bits must repeat, each member gets all terms of its share directly.
///
/// A send or receive is a broadcast from member 0 to member 1 of a communicator of its own.
class NcclTransfer {
 public:
  /// Queues the packing on the rank's stream. With `any_order`, NCCL may add floats.
  NcclTransfer(Collective collective, int member, int size, bool any_order);

  const Description& description() const { return collective_.description; }
  /// Queues the unpacking on the rank's stream, which must be waiting for the calls.
  void unpack() const;

  struct Reduction {
    /// [members, count]
    Tensor terms;
    std::byte* out;
  };

  std::vector<NcclCall> calls;
  std::optional<Reduction> reduction;
  std::vector<NcclCall> later_calls;

 private:
  bool nccl_may_reduce(bool any_order) const;
  DType travelling_type() const;
  std::byte* place_for_totals(int64_t count, DType dtype);
  void plan_native_all_reduce();
  void plan_direct_all_reduce();
  void plan_reduce(const std::vector<Piece>& terms, const Region& target);
  bool plan_native_reduce_scatter();
  bool plan_native_all_gather();
  void plan_message();
  void plan_exchange();

  Tensor scratch(int64_t count);
  std::vector<const std::byte*> dense(const std::vector<Piece>& pieces);
  bool pads_little(int64_t share, int64_t total) const;
  bool lie_in_order(const std::vector<Piece>& pieces, int64_t share, const std::byte* first) const;

  Collective collective_;
  int member_;
  int size_;
  int64_t item_;
  std::vector<Tensor> buffers_;
  /// What arrives in `arriving_` for regions that are not dense.
  Tensor arriving_;
  std::vector<cuda::PackedRegion> to_unpack_;
  /// Where NCCL leaves sums that are padded, wider than the result or still to be averaged.
  Tensor totals_;
};

}  // namespace tessera::detail
