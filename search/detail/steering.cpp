#include "tessera/search/detail/steering.h"

#include "tessera/base/detail/format.h"
#include "tessera/dtensor/detail/recipe.h"
#include "tessera/nn/detail/parameter_state.h"

namespace tessera::detail {
namespace {

using Counts = std::vector<std::pair<std::string_view, int>>;

int& count_of(Counts& counts, std::string_view op) {
  const auto found = std::ranges::find(counts, op, &Counts::value_type::first);
  return found != counts.end() ? found->second : counts.emplace_back(op, 0).second;
}

/// Later ops of one kind share a name, so that a long loop is planned as one of its turns.
constexpr int kMostNumbered = 64;

}  // namespace

class Steering::OwnSite final : public Site {
 public:
  OwnSite(std::shared_ptr<Steering> steering, Position position)
      : steering(std::move(steering)), position(std::move(position)) {}

  std::vector<DTensor> steer(const OpCall& call) const override {
    const Scoped<bool> inside(RankContext::current().state<Recording>().is_in_steered_op, true);
    return steering->run(call, steering->position_for(call));
  }

  void follow(const DTensor& x, const DTensor& moved) const override {
    if (RankContext::current().state<Recording>().steers()) steering->follow(x, moved, position);
  }

  std::shared_ptr<Steering> steering;
  Position position;
};

Steering::Steering(const ModelOutline& outline, DeviceMesh mesh)
    : mesh_(std::move(mesh)), first_input_(outline.parameters.size()) {
  for (const ModelOutline::Parameter& named : outline.parameters)
    anchors_.push_back({named.name, named.block});
}

void Steering::attach(const nn::Module& model, const ModelOutline& outline) {
  for (int i = 0; i < std::ssize(outline.parameters); ++i) {
    ParameterState::of(outline.parameters[i].parameter)->site = std::make_shared<const OwnSite>(
        shared_from_this(), Position{.anchor = i, .is_weight = true});
  }
  of(model) = shared_from_this();
}

DTensor Steering::input(std::string_view name, const Tensor& whole) {
  if (!whole.defined())
    fail("input: \"{}\" is undefined; every rank passes the whole tensor", name);
  const auto inputs = anchors_.begin() + static_cast<int64_t>(first_input_);
  const auto anchor = static_cast<int>(
      std::ranges::find(inputs, anchors_.end(), name, &Anchor::name) - anchors_.begin());
  if (anchor == std::ssize(anchors_)) {
    if (name.empty() || name.find_first_of("/{") != name.npos ||
        std::ranges::count(anchors_, name, &Anchor::name) > 0) {
      fail("input: the name \"{}\" is empty, has a / or a {{, or is a parameter's; give another",
           name);
    }
    anchors_.push_back({std::string(name)});
  }
  return place(whole, {.anchor = anchor});
}

const Steering::Position* Steering::position_of(const DTensor& x) const {
  const auto* site = static_cast<const OwnSite*>(state_of(x).site.get());
  return site != nullptr && site->steering.get() == this ? &site->position : nullptr;
}

void Steering::set_position(const DTensor& x, Position position) {
  state_of(x).site = std::make_shared<const OwnSite>(shared_from_this(), std::move(position));
}

std::string Steering::name_of(const Position& position, std::string_view op) const {
  const int number = std::ranges::find(position.counts, op, &Counts::value_type::first)->second;
  return text("{}/{}{}", anchors_[position.anchor].name, op, number > 1 ? text("#{}", number) : "");
}

Steering::Position Steering::position_for(const OpCall& call) const {
  std::vector<const Position*> known;
  const Position* weight = nullptr;
  const Position* latest = nullptr;
  bool has_activation = false;
  for (const DTensor* x : call.operands) {
    const Position* own = position_of(*x);
    has_activation = has_activation || (own ? !own->is_weight : x->numel() > 1);
    if (own == nullptr) continue;
    known.push_back(own);
    if (own->is_weight && weight == nullptr) weight = own;
    if (!own->is_weight && (latest == nullptr || own->level > latest->level)) latest = own;
  }
  Position position{.anchor = (weight ? weight : latest)->anchor,
                    .level = (latest ? latest->level : 0) + (weight && has_activation ? 1 : 0),
                    .is_weight = !has_activation};
  for (const Position* own : known) {
    if (anchors_[own->anchor].block == anchors_[position.anchor].block)
      position.depth_in_block = std::max(position.depth_in_block, own->depth_in_block + 1);
    // An activation that passed the same parameter earlier does not count.
    if (own->anchor != position.anchor || (weight && !own->is_weight)) continue;
    for (const auto& [op, count] : own->counts) {
      int& most = count_of(position.counts, op);
      most = std::max(most, count);
    }
  }
  int& number = count_of(position.counts, call.op.parts().name);
  number = std::min(number + 1, kMostNumbered);
  return position;
}

}  // namespace tessera::detail
