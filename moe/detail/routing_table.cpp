#include "tessera/moe/detail/routing_table.h"

#include <cmath>
#include <numeric>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/scoped.h"
#include "tessera/dtensor/local_collectives.h"
#include "tessera/mesh/detail/mesh_state.h"
#include "tessera/tensor/detail/local_bags.h"
#include "tessera/tensor/detail/local_groups.h"

namespace tessera::detail {
namespace {

/// Where an expert is, for the ranks between which tokens travel.
struct ExpertPlace {
  /// -1 if none of them has it.
  int member = -1;
  int32_t position = -1;
};

/// By expert, after an entry for the choice -1.
std::vector<ExpertPlace> places_of_experts(const DeviceMesh& mesh, const ExpertLayouts& layouts) {
  std::vector<ExpertPlace> places(layouts.experts.extent() + 1);
  int member = 0;
  for_each_along(mesh.shape(), layouts.travel_dims(), mesh.coordinate(), [&](const Coordinate& at) {
    int32_t position = 0;
    for (const int64_t expert : layouts.experts.indices(at).to_vector())
      places[expert + 1] = {member, position++};
    ++member;
  });
  return places;
}

/// Where each of `counts` begins, if they lie one after another.
std::vector<int64_t> starts_of(const std::vector<int64_t>& counts) {
  std::vector<int64_t> starts(counts.size());
  std::exclusive_scan(counts.begin(), counts.end(), starts.begin(), int64_t{0});
  return starts;
}

int64_t total_of(const std::vector<int64_t>& counts) {
  return std::accumulate(counts.begin(), counts.end(), int64_t{0});
}

Tensor pick_rows(const Tensor& x, const Tensor& positions) {
  return local::gather(x, 0, positions.reshape({positions.numel(), 1}));
}

/// For each row of `positions`, [count, k], the sum of those rows of `x`.
Tensor sum_rows(const Tensor& x, const Tensor& positions, const Tensor& weights) {
  const int64_t k = positions.size(1);
  const Tensor starts = local::map(MapOp::mul, local::iota(positions.size(0), x.device()), k);
  const auto flat = [](const Tensor& y) { return y.defined() ? y.reshape({y.numel()}) : y; };
  return local::reduce_bags({Bags::Mode::sum, x, flat(positions), starts,
                             local::map(MapOp::add, starts, k), flat(weights)})
      .to(x.dtype());
}

/// How likely it is that `k` different picks, drawn evenly from `all`, include any of `some`.
double chance_of_any(int64_t some, int64_t all, int64_t k) {
  double none = 1;
  for (int64_t i = 0; i < std::min(k, all); ++i)
    none *=
        static_cast<double>(std::max<int64_t>(all - some - i, 0)) / static_cast<double>(all - i);
  return 1 - none;
}

}  // namespace

RoutingTable::RoutingTable(std::string_view op, const Tensor& chosen, const DeviceMesh& mesh,
                           const ExpertLayouts& layouts)
    : op_(op),
      tokens_(numel(chosen.shape().slice(0, chosen.ndim() - 1))),
      k_(chosen.size(-1)),
      sizes_(layouts.experts.size(grid_of(mesh).at)) {
  if (mesh.is_member() && !layouts.travel_dims().empty())
    group_ = mesh.communicator(layouts.travel_dims());
  if (chosen.device() == Device::meta) {
    assume_even_load(mesh, layouts);
    return;
  }
  const std::vector<int64_t> picks = chosen.to_vector<int64_t>();
  for (const int64_t expert : picks) {
    if (expert >= -1 && expert < layouts.experts.extent()) continue;
    fail("{}: a token chooses the expert {}; it must be at least 0 and below {}, or -1 for none",
         op, expert, layouts.experts.extent());
  }
  sort_picks(exchange_picks(picks, mesh, layouts), chosen.device());
}

std::vector<int32_t> RoutingTable::exchange_picks(const std::vector<int64_t>& chosen,
                                                  const DeviceMesh& mesh,
                                                  const ExpertLayouts& layouts) {
  const std::vector<ExpertPlace> places = places_of_experts(mesh, layouts);
  if (!group_) {
    std::vector<int32_t> own(chosen.size());
    std::ranges::transform(chosen, own.begin(),
                           [&](int64_t expert) { return places[expert + 1].position; });
    return own;
  }
  // Calls `visit(pick, place, is_first)`, which tells a token's first pick at a member.
  const auto for_each_pick = [&](const auto& visit) {
    std::vector<int64_t> last_token(group_->size(), -1);
    for (int64_t pick = 0; pick < std::ssize(chosen); ++pick) {
      const ExpertPlace place = places[chosen[pick] + 1];
      if (place.member < 0) continue;
      visit(pick, place, std::exchange(last_token[place.member], pick / k_) != pick / k_);
    }
  };
  sent_.resize(group_->size());
  for_each_pick(
      [&](int64_t, ExpertPlace place, bool is_first) { sent_[place.member] += is_first ? 1 : 0; });

  const int64_t sent = total_of(sent_);
  std::vector<int64_t> next = starts_of(sent_);
  std::vector<int64_t> token_of_sent(sent);
  std::vector<int64_t> sent_of_token(chosen.size(), -1);
  std::vector<int32_t> sent_picks(sent * k_, -1);
  for_each_pick([&](int64_t pick, ExpertPlace place, bool is_first) {
    if (is_first) token_of_sent[sent_of_token[pick] = next[place.member]++] = pick / k_;
    sent_picks[(next[place.member] - 1) * k_ + pick % k_] = place.position;
  });
  token_of_sent_ = Tensor::from(token_of_sent).to(mesh.device());
  sent_of_token_ = Tensor::from(sent_of_token, {tokens_, k_}).to(mesh.device());

  // Both exchanges are between the hosts, so the device is not waited for again.
  const Scoped<std::string_view> serving(RankContext::current().current_op, op_);
  received_ = differentiable::exchange_counts(*group_, sent_);
  return exchange(Tensor::from(sent_picks, {sent, k_}), sent_, received_)
      .wait()
      .to_vector<int32_t>();
}

void RoutingTable::sort_picks(const std::vector<int32_t>& arrived, Device device) {
  for (const int32_t expert : arrived) {
    if (expert >= std::ssize(sizes_))
      fail("{}: the ranks differ in how the experts lie; pass the same weights on all", op_);
    if (expert >= 0) ++sizes_[expert];
  }
  std::vector<int64_t> next = starts_of(sizes_);
  std::vector<int64_t> pick_of_row(total_of(sizes_));
  std::vector<int64_t> row_of_pick(arrived.size(), -1);
  for (int64_t pick = 0; pick < std::ssize(arrived); ++pick) {
    if (arrived[pick] >= 0) pick_of_row[row_of_pick[pick] = next[arrived[pick]]++] = pick;
  }
  pick_of_row_ = Tensor::from(pick_of_row).to(device);
  for (int64_t& pick : pick_of_row) pick /= k_;
  arrival_of_row_ = Tensor::from(pick_of_row).to(device);
  row_of_pick_ = Tensor::from(row_of_pick, {group_ ? total_of(received_) : tokens_, k_}).to(device);
}

void RoutingTable::assume_even_load(const DeviceMesh& mesh, const ExpertLayouts& layouts) {
  const int64_t experts = layouts.experts.extent();
  const int64_t own = std::ssize(sizes_);
  const auto sent_to = [&](int64_t tokens, int64_t held) {
    return std::llround(static_cast<double>(tokens) * chance_of_any(held, experts, k_));
  };
  int64_t all_tokens = group_ ? 0 : tokens_;
  if (group_) {
    const Layout tokens = layouts.of_tokens(1);
    for_each_along(mesh.shape(), layouts.travel_dims(), mesh.coordinate(),
                   [&](const Coordinate& at) {
                     const int64_t theirs = numel(tokens.local_shape(at));
                     all_tokens += theirs;
                     sent_.push_back(sent_to(tokens_, layouts.experts.size(at)));
                     received_.push_back(sent_to(theirs, own));
                   });
  }
  const auto indices = [](const Shape& shape, DType dtype = DType::int64) {
    return Tensor::empty(shape, dtype, Device::meta);
  };
  if (group_) {
    const Scoped<std::string_view> serving(RankContext::current().current_op, op_);
    group_->all_to_all(indices({group_->size()})).wait();
    exchange(indices({total_of(sent_), k_}, DType::int32), sent_, received_).wait();
    token_of_sent_ = indices({total_of(sent_)});
    sent_of_token_ = indices({tokens_, k_});
  }
  const int64_t rows = ceil_div(all_tokens * k_ * own, std::max<int64_t>(experts, 1));
  sizes_ = local::assume_even_load(rows, own);
  pick_of_row_ = indices({rows});
  arrival_of_row_ = indices({rows});
  row_of_pick_ = indices({group_ ? total_of(received_) : tokens_, k_});
}

Work RoutingTable::exchange(const Tensor& x, const Communicator::Rows& out,
                            const Communicator::Rows& in) const {
  const Scoped<std::string_view> serving(RankContext::current().current_op, op_);
  return group_.value().all_to_all(x, out, in);
}

Work RoutingTable::send(const Tensor& of_tokens) const {
  const Tensor flat = of_tokens.reshape({tokens_, of_tokens.size(-1)});
  return group_ ? exchange(pick_rows(flat, token_of_sent_), sent_, received_) : Work(flat);
}

Tensor RoutingTable::send_back(const Tensor& of_arrivals) const {
  if (!group_) return of_arrivals;
  return sum_rows(exchange(of_arrivals, received_, sent_).wait(), sent_of_token_, {});
}

Tensor RoutingTable::spread(const Tensor& of_arrivals) const {
  return pick_rows(of_arrivals, arrival_of_row_);
}

Tensor RoutingTable::sum(const Tensor& of_rows, const Tensor& weights) const {
  return sum_rows(of_rows, row_of_pick_, weights);
}

Tensor RoutingTable::picks_to_rows(const Tensor& of_picks) const {
  return pick_rows(of_picks.reshape({of_picks.numel(), 1}), pick_of_row_);
}

Tensor RoutingTable::rows_to_picks(const Tensor& of_rows) const {
  return pick_rows(of_rows, row_of_pick_).reshape(row_of_pick_.shape());
}

}  // namespace tessera::detail
