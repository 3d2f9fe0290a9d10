#include "tessera/search/detail/parameter_strategies.h"

#include "tessera/nn/detail/sharded_storage.h"
#include "tessera/search/detail/op_strategies.h"

namespace tessera::detail {
namespace {

/// Gradients that are not sharded travel in buckets of about this size.
constexpr double kBytesOfBucket = 16 << 20;
constexpr double kLatencyShareOfVector = 0.25;
/// AdamW reads a weight, its gradient and two moments, and writes three of them.
constexpr double kPassesOfUpdate = 7;

Strategy::Storage price_storage(const ParameterUse& use, const Prices::Known& value,
                                MeshDimSet summed, MeshDimSet fully, MeshDimSet optimizer,
                                Prices& prices) {
  using enum CollectiveKind;
  const Shape& mesh = value.layout.mesh_shape();
  const DType wide = compute_type(use.dtype);
  const auto wide_size = static_cast<double>(item_size(wide));
  const auto size = static_cast<double>(item_size(use.dtype));
  const MeshDimSet sharded = fully | optimizer;
  const auto used = static_cast<double>(value.local_elements);
  const auto part_along = [&](MeshDimSet dims) {
    if (dims.empty() || used == 0) return used;
    const int64_t rows = value.layout.dims()[cut_of_rows(use.named, {}).dim].size(origin(mesh));
    return used / static_cast<double>(rows) *
           static_cast<double>(ceil_div(rows, group_size(mesh, dims)));
  };
  const double stored = part_along(sharded);
  const double share = sharded.empty() && !use.comes_first
                           ? std::clamp(used * wide_size / kBytesOfBucket, 1e-9, 1.0)
                           : use.share_of_block;
  // A small parameter that is sharded unlike the matrices around it has collectives of its own.
  const double own_latency =
      sharded.empty()
          ? 0
          : std::max((use.named.parameter.shape().size() > 1 ? 0 : kLatencyShareOfVector) - share,
                     0.0);
  const auto bucketed = [&](CollectiveKind kind, MeshDimSet dims, double bytes, DType dtype) {
    return share * prices.collective(kind, dims, bytes / share, dtype) +
           own_latency * prices.collective(kind, dims, 0, dtype);
  };

  Strategy::Storage storage{fully, optimizer};
  double& overlapped = use.comes_first ? storage.seconds : storage.overlapped_seconds;
  storage.resident_bytes = stored * wide_size;
  const int gathers = fully.empty() ? 1 : (use.is_saved ? 2 : 1) * use.micro_batches;
  if (!sharded.empty() || use.dtype != wide)
    storage.seconds += gathers * prices.kernel(stored * (wide_size + size));
  if (fully.empty()) {
    overlapped += bucketed(all_gather, optimizer, used * size, use.dtype);
    if (!optimizer.empty() || (use.dtype != wide && use.is_saved))
      storage.resident_bytes += used * size;
  } else {
    storage.seconds +=
        prices.collective(all_gather, optimizer, part_along(fully) * size, use.dtype);
    overlapped += bucketed(all_gather, fully, used * size, use.dtype) * gathers;
    if (!optimizer.empty()) storage.resident_bytes += part_along(fully) * size;
    // The next block is on its way while this one runs.
    storage.gathered_bytes = 2 * used * size;
  }
  // An optimizer for such a table keeps a number for each row.
  if (use.has_row_gradient)
    storage.resident_bytes +=
        wide_size * static_cast<double>(value.layout.dims()[0].size(origin(mesh)));
  if (!use.has_gradient || use.has_row_gradient) return storage;

  storage.resident_bytes += 2 * stored * wide_size;
  storage.seconds += prices.pass_over(kPassesOfUpdate * stored * wide_size);
  if (!summed.empty() && use.dtype == wide && share < 1)
    storage.seconds += prices.kernel(2 * used * wide_size);
  // Only a gradient that is pending along all the sharded dims fits a bucket.
  (summed.contains(sharded) ? overlapped : storage.seconds) +=
      (bucketed(reduce_scatter, summed & sharded, used * wide_size, wide) +
       bucketed(all_reduce, summed - sharded, part_along(summed & sharded) * wide_size, wide)) *
      (fully.empty() ? 1 : use.micro_batches);
  const bool stays_unreduced = use.micro_batches > 1 && fully.empty();
  storage.gradient_bytes = (stays_unreduced ? used : stored) * wide_size;
  if (!sharded.empty() && !stays_unreduced) storage.gathered_bytes += used * (size + wide_size);
  return storage;
}

}  // namespace

Strategies parameter_strategies(const ParameterUse& use, const std::vector<Layout>& layouts,
                                Prices& prices) {
  const bool is_dense = use.has_gradient && !use.has_row_gradient;
  Strategies all;
  for (const Layout& layout : layouts) {
    const Prices::Known& value = prices.know(layout);
    const std::vector<Layout> sums = with_any_sums(layout);
    // Their pending dims are all the sets of mesh dims that hold replicas.
    const std::vector<Layout> only_none = {layout};
    const std::vector<Layout>& shardings =
        use.may_shard && !use.has_row_gradient ? sums : only_none;
    for (const Layout& gradient : is_dense ? sums : only_none) {
      for (const Layout& of_fully : shardings) {
        for (const Layout& of_optimizer : is_dense ? shardings : only_none) {
          const MeshDimSet summed = gradient.pending().dims;
          const MeshDimSet fully = of_fully.pending().dims;
          const MeshDimSet optimizer = of_optimizer.pending().dims;
          if (!(fully & optimizer).empty()) continue;
          all.push_back({.results = {{&value, is_dense ? &prices.know(gradient) : nullptr}},
                         .storage = price_storage(use, value, summed, fully, optimizer, prices)});
        }
      }
    }
  }
  return all;
}

}  // namespace tessera::detail
