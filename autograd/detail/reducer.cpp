#include "tessera/autograd/detail/reducer.h"

#include "tessera/autograd/detail/conform.h"
#include "tessera/base/detail/scoped.h"
#include "tessera/base/rank_context.h"
#include "tessera/collectives/detail/control.h"
#include "tessera/collectives/detail/gradient_sums.h"
#include "tessera/dtensor/detail/row_gradient.h"
#include "tessera/dtensor/detail/tensor_state.h"
#include "tessera/dtensor/detail/uses.h"
#include "tessera/ops/detail/support.h"

namespace tessera::detail {
namespace {

/// Counted as a rank holds them on average, so that all ranks fill their buckets alike.
constexpr int64_t kBucketBytes = int64_t{16} << 20;

void store(Node& leaf, const DTensor& grad) {
  const Node::Result& value = leaf.results[0];
  make_gradient_dense(leaf);
  accumulate(leaf.grad, laid_out(value, grad, true));
  if (!is_laid_out(value, leaf.grad, true)) leaf.grad = laid_out(value, leaf.grad, true);
  state_of(leaf.grad).given = leaf.given;
  note_use(UseEvent::Use::gradient, leaf.grad, &leaf);
}

}  // namespace

void Reducer::add(Node& leaf, DTensor grad, bool reduces) {
  const Scoped<bool> summing(sums_gradients(), true);
  make_gradient_dense(leaf);
  if (leaf.put_off && leaf.grad.defined()) accumulate_unreduced(grad, std::exchange(leaf.grad, {}));
  leaf.put_off = !reduces;
  if (!reduces) {
    accumulate_unreduced(leaf.grad, grad.detach());
    note_use(UseEvent::Use::gradient, leaf.grad, &leaf);
    return;
  }
  const Node::Result& value = leaf.results[0];
  const Layout& layout = grad.layout();
  const MeshDimSet pending = layout.pending().dims;
  const Kind kind{value.mesh, value.dtype, pending & value.layout.cut_dims(),
                  pending - value.layout.cut_dims(), leaf.unit.get()};
  if (grad.mesh() != value.mesh || pending.empty() || layout.pending().op != ReduceOp::sum ||
      !value.layout.pending().empty() || grad.numel() == 0 ||
      !FlatBucket::fits(layout, value.layout, kind.scattered)) {
    store(leaf, as_type(grad, value.dtype));
    // A slice would keep its whole source alive. The parts of a bucket go together, and stay views.
    Tensor& shard = state_of(leaf.grad).shard;
    shard = shard.compact();
    note_use(UseEvent::Use::gradient, leaf.grad, &leaf);
    return;
  }
  auto bucket =
      std::ranges::find_if(filling_, [&](const Bucket& other) { return other.kind == kind; });
  if (bucket == filling_.end()) {
    bucket = filling_.insert(bucket, {kind, FlatBucket(value.mesh, kind.scattered)});
  }
  bucket->flat.add(layout, value.layout);
  note_use(UseEvent::Use::gradient, grad, &leaf);
  bucket->leaves.push_back(&leaf);
  bucket->digest += state_of(grad).provenance.reduced_layouts;
  bucket->shards.push_back(state_of(grad).shard);
  bucket->bytes +=
      grad.numel() * item_size(value.dtype) / group_size(value.mesh.shape(), layout.cut_dims());
  grad = {};
  // Half way is time enough for the last bucket, and waiting for it bounds the memory.
  if (in_flight_ && 2 * bucket->bytes >= in_flight_->bytes) finish_bucket();

  if (kind.unit == nullptr && bucket->bytes >= kBucketBytes)
    start_bucket(bucket - filling_.begin());
}

void Reducer::close(const GradientUnit& unit) {
  unit.on_complete();
  for (size_t i = 0; i < filling_.size();)
    filling_[i].kind.unit == &unit ? start_bucket(i) : void(++i);
}

void Reducer::start_bucket(size_t index) {
  const Scoped<bool> summing(sums_gradients(), true);
  finish_bucket();
  const Scoped<std::string_view> serving(RankContext::current().current_op, "backward");
  Bucket& bucket = in_flight_.emplace(std::move(filling_[index]));
  filling_.erase(filling_.begin() + static_cast<int64_t>(index));
  const Kind& kind = bucket.kind;
  const Tensor buffer = FlatBucket::pack(std::move(bucket.shards), kind.dtype);
  if (is_watched()) {
    const std::vector<Tensor> parts = bucket.flat.coarse_shards(buffer);
    for (size_t i = 0; i < parts.size(); ++i) {
      note_use(UseEvent::Use::gradient, parts[i], bucket.leaves[i]);
    }
  }
  bucket.work = !kind.scattered.empty() ? bucket.flat.reduce_scatter(buffer, bucket.digest)
                : kind.mesh.is_member()
                    ? checked_all_reduce(kind.mesh.communicator(kind.all_reduced), buffer,
                                         ReduceOp::sum, bucket.digest)
                    : Work(buffer);
}

void Reducer::finish_bucket() {
  if (!in_flight_) return;
  const Scoped<std::string_view> serving(RankContext::current().current_op, "backward");
  Bucket bucket = std::move(*in_flight_);
  in_flight_.reset();
  const Kind& kind = bucket.kind;
  finish_second();
  const Tensor buffer = bucket.work.wait();
  if (kind.scattered.empty() || kind.all_reduced.empty()) return store_bucket(bucket, buffer);
  if (kind.mesh.is_member()) {
    bucket.work = kind.mesh.communicator(kind.all_reduced).all_reduce(buffer);
  }
  in_second_ = std::move(bucket);
}

void Reducer::finish_second() {
  if (!in_second_) return;
  const Scoped<std::string_view> serving(RankContext::current().current_op, "backward");
  Bucket bucket = std::move(*in_second_);
  in_second_.reset();
  store_bucket(bucket, bucket.work.wait());
}

void Reducer::store_bucket(const Bucket& bucket, const Tensor& buffer) {
  const std::vector<Tensor> shards = bucket.flat.fine_shards(buffer);
  for (size_t i = 0; i < shards.size(); ++i) {
    Node& leaf = *bucket.leaves[i];
    // The meshes of a bucket's leaves are equal, but may be those of different stages.
    store(leaf, wrap(shards[i], leaf.results[0].mesh, leaf.results[0].layout));
  }
}

void Reducer::finish() {
  const Scoped<bool> summing(sums_gradients(), true);
  while (!filling_.empty()) start_bucket(0);
  finish_bucket();
  finish_second();
}

}  // namespace tessera::detail
