#include "tessera/ops/detail/transposed_fft.h"

#include <optional>

#include "tessera/dtensor/detail/route.h"

namespace tessera::detail {
namespace {

/// A cut counts as even if the largest piece is at most so many times the mean.
constexpr double kEvenEnough = 1.25;

Tensor resized(Tensor x, int dim, int64_t extent) {
  if (x.size(dim) >= extent) return x.narrow(dim, 0, extent);
  Tensor padded = Tensor::zeros(with_extent(x.shape(), dim, extent), x.dtype(), x.device());
  local::copy_into(padded.narrow(dim, 0, x.size(dim)), x);
  return padded;
}

class TransposedFft {
 public:
  TransposedFft(const DTensor& z, const Transform& transform)
      : transform_(transform),
        mesh_(z.mesh()),
        cuts_(z.layout().dims()),
        left_(transform.dims),
        current_(z) {
    std::ranges::sort(left_);
    if (!transform.inverse) std::ranges::reverse(left_);
  }

  DTensor run() {
    while (!left_.empty()) {
      if (ready().empty()) move_cuts();
      transform_dims(ready());
    }
    return current_;
  }

 private:
  struct Destination {
    int dim;
    /// The largest piece over the mean.
    double waste;
  };

  bool grows(int dim) const {
    return transform_.kept[transform_.dims.find(dim)] > cuts_[dim].extent();
  }

  /// The whole dims. One that grows waits for the last move, unless a cut has nowhere else to go.
  Dims ready() const {
    const bool moves = std::ranges::any_of(left_, [&](int dim) { return cuts_[dim].is_cut(); });
    bool has_room = false;
    for (int dim = 0; dim < std::ssize(cuts_); ++dim) {
      const bool is_done = !left_.contains(dim) || (!cuts_[dim].is_cut() && !grows(dim));
      has_room = has_room || (is_done && cuts_[dim].extent() > 1);
    }
    Dims dims;
    for (const int dim : left_) {
      if (!cuts_[dim].is_cut() && !(grows(dim) && moves && has_room)) dims.push_back(dim);
    }
    return dims;
  }

  /// Where the cut of `from` can go: the first dim that it cuts evenly, or else the most even one.
  std::optional<Destination> destination(int from, bool among_done) const {
    std::optional<Destination> best;
    for (int dim = 0; dim < std::ssize(cuts_); ++dim) {
      const int64_t extent = cuts_[dim].extent();
      if (dim == from || extent < 2 || left_.contains(dim) == among_done) continue;
      if (!among_done && !cuts_[dim].is_cut()) continue;
      const int64_t pieces =
          group_size(mesh_.shape(), cuts_[dim].mesh_dims() | cuts_[from].mesh_dims());
      const double waste =
          static_cast<double>(round_up(extent, pieces)) / static_cast<double>(extent);
      if (waste <= kEvenEnough && !cuts_[dim].is_cut()) return Destination{dim, waste};
      if (!best || waste < best->waste) best = {dim, waste};
    }
    return best;
  }

  /// Frees one dim, and in the same move any others whose cuts find an even place of their own.
  void move_cuts() {
    bool has_freed = false;
    for (const int from : left_) {
      if (!cuts_[from].is_cut()) continue;
      std::optional<Destination> to = destination(from, true);
      if (has_freed && (!to || to->waste > kEvenEnough || cuts_[to->dim].is_cut())) continue;
      if (!to) to = destination(from, false);
      if (to) cuts_[to->dim] = cuts_[to->dim].cut_by(mesh_.shape(), cuts_[from].mesh_dims());
      cuts_[from] = DimLayout(cuts_[from].extent());
      has_freed = true;
    }
  }

  void transform_dims(Dims dims) {
    Tensor shard = operand_shard("fft", current_, Layout(mesh_.shape(), cuts_, {}));
    const Provenance provenance = state_of(std::exchange(current_, {})).provenance;
    std::ranges::stable_sort(dims, {}, [&](int dim) { return grows(dim); });
    for (const int dim : dims) {
      const int i = transform_.dims.find(dim);
      left_.erase(left_.find(dim));
      shard = resized(std::move(shard), dim, transform_.points[i]);
      shard = local::fft(std::move(shard), dim, transform_.inverse,
                         left_.empty() ? transform_.scale : 1);
      shard = resized(std::move(shard), dim, transform_.kept[i]).compact();
      cuts_[dim] = DimLayout(transform_.kept[i]);
    }
    current_ = wrap(std::move(shard), mesh_, Layout(mesh_.shape(), cuts_, {}));
    state_of(current_).provenance.part_since_seeding = provenance.part_since_seeding;
  }

  const Transform& transform_;
  DeviceMesh mesh_;
  /// Those of `current_`, or those that it is to get next.
  std::vector<DimLayout> cuts_;
  /// The dims that are still to be transformed, in the order in which they are freed.
  Dims left_;
  DTensor current_;
};

}  // namespace

DTensor transposed_fft(const DTensor& z, const Transform& transform) {
  const PassingThrough uncounted(z.mesh());
  return TransposedFft(z, transform).run();
}

}  // namespace tessera::detail
