#include "tessera/context_parallel/detail/local_attention.h"

#include <limits>

#include "tessera/base/detail/scoped.h"
#include "tessera/dtensor/detail/op_plan.h"
#include "tessera/mesh/detail/mesh_state.h"
#include "tessera/ops/detail/generator.h"
#include "tessera/tensor/detail/local_ops.h"

namespace tessera::detail {
namespace {

constexpr std::string_view kName = "attention";

/// In the type that the device's kernel takes, with rows that a matrix product can read.
Tensor as_rows(const Tensor& shard) {
  const Kernels* run = kernels_of(shard.device());
  const Tensor wide =
      shard.to(run ? run->operand_type(shard.dtype()) : compute_type(shard.dtype()));
  const bool readable =
      wide.strides()[3] == 1 && (wide.shape()[2] == 1 || wide.strides()[2] >= wide.shape()[3]);
  return readable ? wide : wide.clone();
}

/// A [batch, heads, length, depth] whose heads lie side by side, so that merging them copies
/// nothing.
Tensor empty_by_token(const Shape& shape, const Tensor& like) {
  return Tensor::empty({shape[0], shape[2], shape[1], shape[3]}, like.dtype(), like.device())
      .transpose(1, 2);
}

/// The slopes or the sinks of the rank's heads, in the compute type of the call.
Tensor of_heads(Extra extra, const Call& call, const AttentionSettings& settings) {
  const Tensor given = settings.find(extra, call);
  return given.defined() ? given.to(compute_type(call[0].dtype())).contiguous() : given;
}

/// A shift that gives a row without scores weights of zero in place of NaN.
Tensor finite_shift(const Tensor& lse) {
  const Tensor lowest =
      Tensor::full({},
                   lse.dtype() == DType::float64 ? std::numeric_limits<double>::lowest()
                                                 : std::numeric_limits<float>::lowest(),
                   lse.dtype(), lse.device());
  return local::map(MapOp::maximum, lse.dtype(), {&lse, &lowest});
}

}  // namespace

LocalAttention::LocalAttention(const Call& call, const AttentionSettings& settings)
    : schedule_(*static_cast<const AttentionSchedule*>(call.plan().chosen.schedule.get())),
      visibility_(schedule_, settings, call),
      ring_(is_on_gpus(schedule_.mesh) ? relay_ring(schedule_, visibility_)
                                       : direct_ring(schedule_, visibility_)),
      query_positions_(
          visibility_.positions(schedule_.working.queries.indices(grid_of(schedule_.mesh).at))),
      scale_(settings.scale),
      changes_{.softcap = settings.softcap,
               .bias = settings.find(Extra::bias, call),
               .slopes = of_heads(Extra::slopes, call, settings),
               .mask = settings.find(Extra::mask, call),
               .has_all_columns = schedule_.working.has_all_columns()},
      sinks_(of_heads(Extra::sinks, call, settings)),
      wants_sinks_gradient_(settings.gradients.has(Extra::sinks)) {
  if (sinks_.defined()) sinks_ = sinks_.reshape({1, sinks_.size(0), 1});
  if (settings.gradients.has(Extra::bias)) {
    changes_.grad_bias =
        Tensor::zeros(changes_.bias.shape(), compute_type(call[0].dtype()), call[0].device());
  }
  if (settings.dropout == 0) return;
  const Selection held = schedule_.computed.indices(grid_of(schedule_.mesh).at);
  batch_indices_ = held[0].to_vector();
  head_indices_ = held[1].to_vector();
  const Shape& shape = schedule_.computed.shape();
  const Tensor draw = settings.find(Extra::draw, call);
  const int64_t first = first_index_in_batch(draw, shape[0]);
  for (int64_t& index : batch_indices_) index += first;
  dropout_ = {settings.dropout, state_in(draw), shape[1], shape[2], batch_indices_, head_indices_};
}

AttentionProblem LocalAttention::problem(const Tensor& q, const KeysAndValues& block,
                                         const std::vector<int64_t>& key_positions,
                                         bool alone) const {
  return {q,
          as_rows(block.k),
          as_rows(block.v),
          query_positions_,
          key_positions,
          scale_,
          visibility_.mask(),
          dropout_,
          alone,
          changes_};
}

Tensor LocalAttention::first_lse(const Shape& shape, DType dtype, Device device) const {
  // Of the ranks whose results are merged, only the first has the sink.
  const bool has_sink =
      sinks_.defined() && position_along(schedule_.mesh.shape(), schedule_.working.merged_dims(),
                                         grid_of(schedule_.mesh).at) == 0;
  return has_sink ? sinks_.expand(shape).clone()
                  : Tensor::full(shape, -std::numeric_limits<double>::infinity(), dtype, device);
}

// As for any score, it is the weight times the weight's gradient less its expectation. A sink has
// no value, so its weight's gradient is zero.
Tensor LocalAttention::sinks_gradient(const Result& result, const Tensor& grad) const {
  const DType wide = sinks_.dtype();
  const Tensor expected =
      local::reduce(ReduceOp::sum, local::map(MapOp::mul, wide, {&result.out, &grad}), {3}, wide)
          .reshape(result.lse.shape());
  const Tensor shift = finite_shift(result.lse);
  const Tensor total = local::reduce(
      ReduceOp::sum, local::map(MapOp::scaled_exp_difference, wide, {&sinks_, &shift, &expected}),
      {0, 2}, wide);
  return local::map(MapOp::neg, wide, {&total}).reshape({sinks_.size(1)});
}

bool LocalAttention::is_alone(const Tensor& q, const KeysAndValues& own) const {
  return is_half(q.dtype()) && q.numel() > 0 && own.v.numel() > 0 &&
         schedule_.working.keys.mesh_dims().empty();
}

LocalAttention::Result LocalAttention::forward(const Tensor& q, const KeysAndValues& own) const {
  const Scoped<std::string_view> serving(RankContext::current().current_op, kName);
  const Tensor queries = as_rows(q);
  Shape shape = q.shape();
  shape[3] = own.v.shape()[3];
  const DType wide = compute_type(q.dtype());
  const bool alone = is_alone(queries, own) && !sinks_.defined();
  const Result result =
      alone ? Result{empty_by_token(shape, q), Tensor::empty(shape.slice(0, 3), wide, q.device())}
            : Result{Tensor::zeros(shape, wide, q.device()),
                     first_lse(shape.slice(0, 3), wide, q.device())};
  ring_->forward(own, [&](const KeysAndValues& block, const Runs& keys) {
    if (const auto* run = kernels(result.out)) {
      run->fused().attention(problem(queries, block, keys.to_vector(), alone), result.out,
                             result.lse);
    }
    return KeysAndValues();
  });
  return schedule_.working.merged_dims().empty() || !schedule_.mesh.is_member()
             ? result
             : merge_across_ranks(result);
}

LocalAttention::Result LocalAttention::merge_across_ranks(const Result& own) const {
  using enum MapOp;
  const Communicator group = schedule_.mesh.communicator(schedule_.working.merged_dims());
  const DType dtype = own.out.dtype();
  const auto map = [dtype](MapOp op, const Tensor& a, const Tensor& b) {
    return local::map(op, dtype, {&a, &b});
  };
  Shape column = own.lse.shape();
  column.push_back(1);
  const Tensor lse = own.lse.reshape(column);
  const Tensor shift = finite_shift(group.all_reduce(lse, ReduceOp::max).wait());
  const Tensor gap = map(sub, lse, shift);
  const Tensor weight = map(exp, gap, gap);
  Work weights = group.all_reduce(weight);
  const Tensor weighted = group.all_reduce(map(mul, own.out, weight)).wait();
  // The highest rank's weight is 1, so a total below that is zero.
  const Tensor total = weights.wait();
  return {map(div, weighted, map(maximum, total, Tensor::ones({}, dtype, total.device()))),
          map(add, map(log, total, total), shift).reshape(own.lse.shape())};
}

std::vector<Tensor> LocalAttention::backward(const Tensor& q, const KeysAndValues& own,
                                             const Result& result, const Tensor& grad) const {
  const Scoped<std::string_view> serving(RankContext::current().current_op, kName);
  const Tensor queries = as_rows(q);
  const Tensor grad_rows = as_rows(grad);
  const Tensor out =
      is_half(queries.dtype()) ? result.out : result.out.to(queries.dtype()).contiguous();
  const bool alone = is_alone(queries, own);
  const auto gradient_of = [alone](const Tensor& x) {
    return alone ? empty_by_token(x.shape(), x)
                 : Tensor::zeros(x.shape(), compute_type(x.dtype()), x.device());
  };
  const Tensor grad_q = gradient_of(q);
  const KeysAndValues grads =
      ring_->backward(own, [&](const KeysAndValues& block, const Runs& keys) {
        KeysAndValues terms{gradient_of(block.k), gradient_of(block.v)};
        if (const auto* run = kernels(result.out)) {
          run->fused().attention_backward(problem(queries, block, keys.to_vector(), alone), out,
                                          result.lse, grad_rows, grad_q, terms.k, terms.v);
        }
        return terms;
      });
  std::vector<Tensor> all = {grad_q, grads.k, grads.v};
  if (changes_.grad_bias.defined()) all.push_back(changes_.grad_bias);
  if (wants_sinks_gradient_) all.push_back(sinks_gradient(result, grad));
  return all;
}

}  // namespace tessera::detail
