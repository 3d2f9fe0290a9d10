#include "tessera/dtensor/detail/flat_bucket.h"

#include "tessera/base/detail/bounded_cache.h"
#include "tessera/dtensor/detail/tensor_state.h"
#include "tessera/tensor/cuda/device.h"
#include "tessera/tensor/detail/kernels.h"

namespace tessera::detail {

namespace {

/// Each slice before the cut dim gives every member a stretch, and many short ones copy slowly.
constexpr int64_t kMostSlices = 4096;

/// The first dim that `fine` cuts along any of `dims`, or else 0.
int finer_dim(const Layout& fine, MeshDimSet dims) {
  for (int dim = 0; dim < fine.ndim(); ++dim) {
    if (!(fine.cut_dims(dim) & dims).empty()) return dim;
  }
  return 0;
}

}  // namespace

bool FlatBucket::fits(const Layout& coarse, const Layout& fine, MeshDimSet dims) {
  if (dims.empty()) return coarse.dims() == fine.dims();
  if (coarse.ndim() == 0) return false;
  const int cut = finer_dim(fine, dims);
  std::vector<DimLayout> expected = coarse.dims();
  expected[cut] = fine.dims()[cut];
  return fine.dims() == expected && numel(fine.shape().slice(0, cut)) <= kMostSlices &&
         fine.cut_dims(cut) == (coarse.cut_dims(cut) | dims) &&
         (coarse.cut_dims() & dims).empty() && coarse.dims()[cut].contains(fine.dims()[cut]);
}

void FlatBucket::add(const Layout& coarse, const Layout& fine) {
  entries_.push_back({coarse, fine});
}

Tensor FlatBucket::pack(std::vector<Tensor> shards, DType dtype) {
  if (shards.size() == 1) return shards[0].to(dtype).contiguous().reshape({shards[0].numel()});
  int64_t total = 0;
  for (const Tensor& shard : shards) total += shard.numel();
  Tensor buffer = Tensor::empty({total}, dtype, shards[0].device());
  const auto is_floats = [](const Tensor& shard) { return is_floating(shard.dtype()); };
  if (buffer.device() == Device::cuda && is_floating(dtype) &&
      std::ranges::all_of(shards, is_floats)) {
    for (Tensor& shard : shards) shard = shard.contiguous();
    cuda::concatenate(shards, buffer);
    return buffer;
  }
  int64_t first = 0;
  for (Tensor& shard : shards) {
    const Tensor place = buffer.narrow(0, first, shard.numel()).reshape(shard.shape());
    if (const auto* run = kernels(place)) run->copy(shard, place);
    first += shard.numel();
    shard = {};
  }
  return buffer;
}

std::vector<Tensor> FlatBucket::views(const Tensor& buffer, Layout Entry::*layout) const {
  std::vector<Tensor> shards;
  int64_t first = 0;
  for (const Entry& entry : entries_) {
    const Shape shape = shard_shape(mesh_, entry.*layout);
    shards.push_back(buffer.narrow(0, first, numel(shape)).reshape(shape));
    first += numel(shape);
  }
  return shards;
}

std::vector<Tensor> FlatBucket::coarse_shards(const Tensor& buffer) const {
  return views(buffer, &Entry::coarse);
}

std::vector<Tensor> FlatBucket::fine_shards(const Tensor& buffer) const {
  return views(buffer, &Entry::fine);
}

int64_t FlatBucket::count(Layout Entry::*layout) const {
  int64_t total = 0;
  for (const Entry& entry : entries_) total += numel(shard_shape(mesh_, entry.*layout));
  return total;
}

std::vector<Runs> FlatBucket::stretches() const {
  std::vector<Runs> stretches(group_size(mesh_.shape(), dims_));
  int64_t first = 0;
  for (const Entry& entry : entries_) {
    const Shape shape = shard_shape(mesh_, entry.coarse);
    const int cut = finer_dim(entry.fine, dims_);
    const int64_t slices = numel(shape.slice(0, cut));
    const int64_t row = numel(shape.slice(cut + 1, shape.size()));
    const Runs rows = entry.coarse.dims()[cut].indices(mesh_.coordinate());
    size_t member = 0;
    for_each_along(mesh_.shape(), dims_, mesh_.coordinate(), [&](const Coordinate& at) {
      const Runs own = rows.positions_of(entry.fine.dims()[cut].indices(at));
      for (int64_t slice = 0; slice < slices; ++slice) {
        const int64_t start = first + slice * rows.size() * row;
        for (const Run run : own)
          stretches[member].append({start + run.begin * row, start + run.end * row});
      }
      ++member;
    });
    first += numel(shape);
  }
  return stretches;
}

std::vector<Piece> FlatBucket::pieces(const Tensor& coarse) const {
  // A model's blocks are alike, and in a large group this is most of a collective's cost.
  struct Known {
    FlatBucket keeps_key_alive;
    std::vector<Runs> stretches;
  };
  CacheKey key = {key_of(&MeshState::of(mesh_)), dims_.bits()};
  for (const Entry& entry : entries_) {
    key.append(CacheKey{key_of(entry.coarse.identity()), key_of(entry.fine.identity())});
  }
  const auto known = RankContext::current().state<BoundedCache<Known>>().get(key, [this] {
    return Known{*this, stretches()};
  });
  std::vector<Piece> all;
  all.reserve(known->stretches.size());
  for (int member = 0; member < std::ssize(known->stretches); ++member) {
    all.push_back({member, Region(coarse, {known->stretches[member]})});
  }
  return all;
}

Collective FlatBucket::begin(CollectiveKind kind, const Tensor& from, int64_t result) const {
  uint64_t digest = 0;
  for (const Entry& entry : entries_) digest = mix(digest, entry.fine.hash());
  return {.description = {kind, from.dtype(), {count(&Entry::coarse)}, digest},
          .result = Tensor::empty({result}, from.dtype(), from.device())};
}

Work FlatBucket::all_gather(const Tensor& fine) const {
  if (dims_.empty()) return Work(fine);
  Collective collective = begin(CollectiveKind::all_gather, fine, count(&Entry::coarse));
  if (!mesh_.is_member()) return Work(collective.result);
  collective.receives = pieces(collective.result);
  for (const Piece& piece : collective.receives) {
    collective.sends.push_back({piece.peer, Region(fine)});
  }
  return mesh_.communicator(dims_).start(std::move(collective));
}

Work FlatBucket::reduce_scatter(const Tensor& coarse, uint64_t details) const {
  Collective collective = begin(CollectiveKind::reduce_scatter, coarse, count(&Entry::fine));
  if (!mesh_.is_member()) return Work(collective.result);
  collective.description.digest += details;
  collective.sends = pieces(coarse);
  return mesh_.communicator(dims_).start(std::move(collective));
}

}  // namespace tessera::detail
