#include "tessera/autograd/detail/costly_results.h"

#include "tessera/dtensor/detail/tensor_state.h"

namespace tessera::detail {

OpShards CostlyResults::run_first(bool is_costly, const Kernel& kernel) {
  OpShards shards = kernel();
  ++ops_;
  if (!is_costly) return shards;
  Entry& entry = entries_.emplace_back(Entry{ops_, {}});
  for (int i = 0; i < shards.size(); ++i) entry.shards.push_back(shards[i]);
  return shards;
}

void CostlyResults::note_saved(const DTensor& x) {
  // An op saves its operands after its kernel has run, so the latest result may not be among them.
  const auto holds_x = [&](const Tensor& shard) {
    return shard.storage().block() == state_of(x).shard.storage().block();
  };
  const bool spares_latest = !entries_.empty() && entries_.back().op == ops_ &&
                             std::ranges::none_of(entries_.back().shards, holds_x);
  last_needed_op_ = std::max(last_needed_op_, spares_latest ? ops_ - 1 : ops_);
}

void CostlyResults::finish_first() {
  for (Entry& entry : entries_) {
    if (entry.op <= last_needed_op_) continue;
    for (Tensor& shard : entry.shards) {
      shard = Tensor::zeros({}, shard.dtype(), shard.device()).expand(shard.shape());
    }
  }
}

std::optional<OpShards> CostlyResults::run_again(const Call& call, bool is_costly,
                                                 const Kernel& kernel) {
  if (!is_costly) return kernel();
  if (next_ == entries_.size() || entries_[next_].shards[0].shape() != call.shape())
    return std::nullopt;
  return OpShards(std::move(entries_[next_++].shards));
}

}  // namespace tessera::detail
