#include "tessera/context_parallel/detail/pricing.h"

namespace tessera::detail {
namespace {

template <class Measure>
double most(const DimLayout& dim, const Shape& mesh, const Measure& measure) {
  double largest = 0;
  for_each_along(mesh, dim.mesh_dims(), origin(mesh), [&](const Coordinate& at) {
    largest = std::max(largest, static_cast<double>(measure(at)));
  });
  return largest;
}

double largest_piece(const DimLayout& dim, const Shape& mesh) {
  return most(dim, mesh, [&](const Coordinate& at) { return dim.size(at); });
}

/// The scores of one head that the queries before `position` see.
double scores_before(const AttentionCall& call, double keys, double position) {
  if (!call.causal) return position * keys;
  const double passed = std::max(position, 0.0);
  const double growing =
      call.window > 0 ? std::min(passed, static_cast<double>(call.window)) : passed;
  return growing * (growing + 1) / 2 + (passed - growing) * growing;
}

double busiest_scores(const AttentionCall& call, const Arrangement& working, const Shape& mesh) {
  const auto keys = static_cast<double>(working.keys.extent());
  const double shift = keys - static_cast<double>(working.queries.extent());
  const double by_queries = most(working.queries, mesh, [&](const Coordinate& at) {
    double scores = 0;
    for (const Run run : working.queries.indices(at)) {
      scores += scores_before(call, keys, static_cast<double>(run.end) + shift) -
                scores_before(call, keys, static_cast<double>(run.begin) + shift);
    }
    return scores;
  });
  // Under a causal mask the rank with the first keys serves all queries, not its share of them.
  const auto parts = static_cast<double>(group_size(mesh, working.merged_dims()));
  const double all_queries = largest_piece(working.queries, mesh) * keys / parts;
  return std::min(by_queries, all_queries) * static_cast<double>(most_heads(working, mesh)) *
         largest_piece(working.batch, mesh);
}

std::vector<Layout> operand_layouts(const AttentionCall& call, const Arrangement& arrangement) {
  const Shape& mesh = call.sources[0].mesh_shape();
  return {arrangement.query_layout(mesh, call.sources[0].shape()[3]),
          arrangement.key_layout(mesh, call.sources[1].shape()[3]),
          arrangement.key_layout(mesh, call.sources[2].shape()[3])};
}

/// On the rank that has most.
double held_bytes(DType dtype, const Layout& layout) {
  auto bytes = static_cast<double>(item_size(dtype));
  for (const DimLayout& dim : layout.dims()) bytes *= largest_piece(dim, layout.mesh_shape());
  return bytes;
}

}  // namespace

int64_t most_heads(const Arrangement& arrangement, const Shape& mesh_shape) {
  return static_cast<int64_t>(largest_piece(arrangement.key_heads, mesh_shape) *
                              largest_piece(arrangement.group, mesh_shape));
}

double attention_seconds(const AttentionCall& call, const Arrangement& working,
                         const Arrangement& home) {
  const Shape& mesh = call.sources[0].mesh_shape();
  const int64_t depth = call.sources[0].shape()[3];
  const int64_t value_depth = call.sources[2].shape()[3];
  const std::vector<Layout> targets = operand_layouts(call, working);
  const Layout out = working.query_layout(mesh, value_depth);
  double seconds =
      direct_plan(out, home.query_layout(mesh, value_depth), call.dtype, call.links).seconds();
  for (size_t i = 0; i < targets.size(); ++i) {
    seconds += direct_plan(call.sources[i], targets[i], call.dtype, call.links).seconds();
  }
  for (const auto& [source, dtype] : call.matrices) {
    seconds += direct_plan(source, working.matrix_layout(mesh, source.shape()), dtype, call.links)
                   .seconds();
  }

  // In a ring the bytes travel while the rank computes, but each block costs two messages.
  const auto visitors = static_cast<double>(group_size(mesh, working.ring_dims()) - 1);
  const double latency = transfer_seconds(call.links, working.ring_dims(), 0);
  const double travel = transfer_seconds(
      call.links, working.ring_dims(),
      visitors * (held_bytes(call.dtype, targets[1]) + held_bytes(call.dtype, targets[2])));
  const double compute = 2 * static_cast<double>(depth + value_depth) *
                         busiest_scores(call, working, mesh) /
                         work_rate(cost_model(call.device), kProductWork, {&call.dtype, 1});
  seconds +=
      2 * visitors * latency + std::max(compute, compute / (visitors + 1) + travel - latency);

  const MeshDimSet merged = working.merged_dims();
  if (merged.empty()) return seconds;
  return seconds + 2 * transfer_seconds(call.links, merged, 0) +
         direct_plan(out.with_pending({merged}), out, compute_type(call.dtype), call.links)
             .seconds();
}

double gathered_bytes(const AttentionCall& call, const Arrangement& working,
                      const Arrangement& home) {
  double bytes = 0;
  for (const Layout& layout : operand_layouts(call, working))
    bytes += held_bytes(call.dtype, layout);
  for (const Layout& layout : operand_layouts(call, home)) bytes -= held_bytes(call.dtype, layout);
  for (const auto& [source, dtype] : call.matrices) {
    bytes += held_bytes(dtype, working.matrix_layout(source.mesh_shape(), source.shape())) -
             held_bytes(dtype, home.matrix_layout(source.mesh_shape(), source.shape()));
  }
  return bytes;
}

}  // namespace tessera::detail
