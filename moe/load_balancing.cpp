#include "tessera/moe/load_balancing.h"

#include <cmath>
#include <list>
#include <numeric>
#include <unordered_set>

#include "tessera/collectives/detail/trial_world.h"
#include "tessera/moe/detail/load_counter.h"
#include "tessera/ops/detail/support.h"
#include "tessera/ops/ops.h"

namespace tessera::moe {
namespace {

using detail::fail;

DTensor plus(const DTensor& total, const DTensor& term) {
  return total.defined() ? total + term : term;
}

/// Each once.
std::vector<const Mixture*> mixtures_in(std::string_view op, const nn::Module& model) {
  std::vector<const Mixture*> layers;
  std::unordered_set<const Mixture*> seen;
  for (const auto& [name, module] : model.named_modules()) {
    const auto* layer = dynamic_cast<const Mixture*>(module);
    if (layer == nullptr || !seen.insert(layer).second) continue;
    if (!layer->router.has_value())
      fail("{}: the layer \"{}\" has no weights yet; initialize or load the model", op, name);
    layers.push_back(layer);
  }
  return layers;
}

}  // namespace

Loads take_loads(const nn::Module& model) {
  Loads loads;
  for (const Mixture* layer : mixtures_in("take_loads", model)) {
    detail::LoadCounter& counter = layer->counter();
    // The dry runs of a search leave the counters alone.
    const bool was_counted = counter.has_picks() || detail::trial_world();
    loads.push_back({layer, counter.take(layer->experts(), layer->router.mesh()), was_counted});
  }
  return loads;
}

Loads count_loads(const nn::Module& model, const std::function<void()>& forward) {
  const NoGrad unrecorded;
  GeneratorState& generator = RankContext::current().generator;
  const detail::Scoped<GeneratorState> same_draws(generator, generator);
  std::list<detail::Scoped<detail::LoadCounter>> apart;
  for (const Mixture* layer : mixtures_in("count_loads", model))
    apart.emplace_back(layer->counter(), detail::LoadCounter(true));
  forward();
  return take_loads(model);
}

double imbalance(const Loads& loads) {
  double worst = 1;
  for (const LayerLoad& load : loads) {
    const std::vector<double> picks = load.picks.to_vector<double>();
    const double total = std::accumulate(picks.begin(), picks.end(), 0.0);
    if (total == 0) continue;
    worst = std::max(worst, std::ranges::max(picks) * static_cast<double>(picks.size()) / total);
  }
  return worst;
}

void update_biases(const Loads& loads, double rate) {
  if (!std::isfinite(rate) || rate < 0)
    fail("update_biases: the rate is {}; it must be finite and 0 or more", rate);
  if (std::ranges::none_of(loads, [](const LayerLoad& load) { return load.layer->bias.defined(); }))
    fail("update_biases: none of the {} layers has a bias; set balancing_bias", loads.size());
  const NoGrad unrecorded;
  for (const auto& [layer, picks, was_counted] : loads) {
    if (!layer->bias.defined()) continue;
    DTensor bias = layer->bias.stored();
    if (compute_type(bias.dtype()) != bias.dtype()) {
      fail(
          "update_biases: the bias is {}, in which steps of {} are rounded away; load the model in "
          "float32, and train with mixed_precision",
          bias.dtype(), rate);
    }
    bias += to(sign(sum(picks) - picks * layer->experts()), bias.dtype()) * rate;
  }
}

void RouterLog::add(const Entry& entry) {
  if (was_read_) {
    fail(
        "RouterLog: a loss was taken from it before this layer ran; take the losses in a statement "
        "after the forward pass, and make a new log for the next");
  }
  const auto earlier = std::ranges::find(entries_, entry.layer, &Entry::layer);
  if (earlier == entries_.end()) return entries_.push_back(entry);
  *earlier = {entry.layer, earlier->picks + entry.picks,
              earlier->probabilities + entry.probabilities,
              earlier->squared_sizes + entry.squared_sizes};
}

std::vector<std::pair<DTensor, DTensor>> RouterLog::totals(std::string_view op) const {
  if (entries_.empty()) {
    fail(
        "{}: the log is empty; make it outside recompute, pass it to the layers as {{.log = "
        "&log}}, and take its losses in a later statement",
        op);
  }
  was_read_ = true;
  std::vector<std::pair<DTensor, DTensor>> all;
  for (const Entry& entry : entries_) {
    const auto whole = std::ranges::find(whole_, entry.layer, &LayerLoad::layer);
    if (!whole_.empty() && whole == whole_.end()) {
      fail("{}: the loads have none for the layer \"{}\"; take them from the model that it is in",
           op, entry.layer->path());
    }
    if (!whole_.empty() && !whole->was_counted && entry.picks.mesh().is_member()) {
      fail(
          "{}: the layer \"{}\" had not run when its load was taken; get the loads from "
          "count_loads, with a forward pass over the whole batch",
          op, entry.layer->path());
    }
    const DTensor picks =
        to(detail::with_nothing_pending(whole_.empty() ? entry.picks : whole->picks),
           entry.probabilities.dtype());
    all.emplace_back(picks, sum(picks) / entry.layer->options().top_k);
  }
  return all;
}

DTensor RouterLog::balance_loss(const BalanceOptions& options) const {
  std::vector<std::pair<DTensor, DTensor>> counts = totals("balance_loss");
  if (options.pools_layers) {
    DTensor picks;
    DTensor tokens;
    for (const auto& [own_picks, own_tokens] : counts) {
      if (own_picks.shape() != counts[0].first.shape()) {
        fail("balance_loss: layers of {} and {} experts cannot be pooled; leave pools_layers unset",
             counts[0].first.numel(), own_picks.numel());
      }
      picks = plus(picks, own_picks);
      tokens = plus(tokens, own_tokens);
    }
    std::ranges::fill(counts, std::pair(picks, tokens));
  }
  DTensor loss;
  for (size_t i = 0; i < entries_.size(); ++i) {
    const DTensor tokens = maximum(counts[i].second, 1);
    const DTensor factors = counts[i].first / tokens * entries_[i].layer->experts() / tokens;
    loss = plus(loss, sum(factors * entries_[i].probabilities));
  }
  return options.pools_layers ? loss : loss / std::ssize(entries_);
}

DTensor RouterLog::z_loss() const {
  DTensor squares;
  DTensor tokens;
  for (const auto& [picks, own_tokens] : totals("z_loss")) tokens = plus(tokens, own_tokens);
  for (const Entry& entry : entries_) squares = plus(squares, entry.squared_sizes);
  return squares / maximum(tokens, 1);
}

}  // namespace tessera::moe
