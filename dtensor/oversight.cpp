#include "tessera/dtensor/oversight.h"

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/scoped.h"
#include "tessera/base/rank_context.h"
#include "tessera/dtensor/detail/composition.h"
#include "tessera/dtensor/detail/engine_mode.h"

namespace tessera {
namespace {

detail::EngineMode& engine_mode() { return RankContext::current().state<detail::EngineMode>(); }

std::string placements_of(const std::vector<Layout>& layouts) {
  std::vector<Placements> all;
  all.reserve(layouts.size());
  for (const Layout& layout : layouts) all.push_back(layout.placements());
  return detail::join(all);
}

}  // namespace

StrictMode::StrictMode(bool enabled) : before_(std::exchange(engine_mode().strict, enabled)) {}

StrictMode::~StrictMode() { engine_mode().strict = before_; }

std::string explain(const std::function<void()>& calls) {
  std::string lines;
  const detail::Scoped<std::string*> listening(engine_mode().explanation, &lines);
  calls();
  return lines;
}

namespace detail {

bool is_strict() { return engine_mode().strict; }

Composition::Composition(std::string_view op) : before_(engine_mode().composition) {
  if (before_.empty()) engine_mode().composition = op;
}
Composition::~Composition() { engine_mode().composition = before_; }

void refuse_communication(std::string_view op,
                          std::span<const std::shared_ptr<const Route>> routes) {
  for (size_t i = 0; i < routes.size(); ++i) {
    if (!routes[i] || !routes[i]->communicates) continue;
    const std::string_view called =
        engine_mode().composition.empty() ? op : engine_mode().composition;
    fail(
        "{}: in strict mode operand {}{}, of shape {}, may not move from {} to {}, {:.0f} bytes a "
        "rank; redistribute it first",
        called, i, called == op ? "" : text(" of its step {}", op), routes[i]->source.shape(),
        routes[i]->source.placements(), routes[i]->target.placements(), routes[i]->bytes);
  }
}

std::string describe_choice(std::string_view op, const Rule& rule,
                            const std::vector<Layout>& sources, const Candidate& chosen,
                            std::vector<Candidate> candidates) {
  std::ranges::stable_sort(candidates, {}, [&](const Candidate& candidate) {
    const bool is_chosen =
        candidate.operands == chosen.operands && candidate.results == chosen.results;
    return std::tuple(!is_chosen, candidate.communicates, candidate.seconds);
  });
  std::string lines = text("{}: {}\n  given {}\n", op, rule, placements_of(sources));
  for (const Candidate& candidate : candidates) {
    lines += text("  {} {} -> {}: {:.3g} s, {}\n", &candidate == candidates.data() ? '*' : ' ',
                  placements_of(candidate.operands), placements_of(candidate.results),
                  candidate.seconds, candidate.communicates ? "communicates" : "local");
  }
  return lines;
}

}  // namespace detail
}  // namespace tessera
