#include "tessera/models/plan_search.h"

namespace tessera::models {
namespace {

template <class Where>
search::Plan find_for_trainer(const Decoder& model, const Batch& batch, const Where& where,
                              const TrainerOptions& training, search::Options options) {
  // Each dry run has its own, which ends with it.
  std::weak_ptr<Trainer> current;
  options.optimizer = [&] {
    const auto trainer = std::make_shared<Trainer>(model, training);
    current = trainer;
    return [trainer] { trainer->update(); };
  };
  return search::find_plan(
      model, [&] { return current.lock()->take_gradients(batch); }, where, options);
}

}  // namespace

search::Plan find_plan(const Decoder& model, const Batch& batch, const DeviceMesh& mesh,
                       const TrainerOptions& training, search::Options options) {
  return find_for_trainer(model, batch, mesh, training, std::move(options));
}

search::Plan find_plan(const Decoder& model, const Batch& batch, const World& world,
                       const TrainerOptions& training, search::Options options) {
  return find_for_trainer(model, batch, world, training, std::move(options));
}

}  // namespace tessera::models
