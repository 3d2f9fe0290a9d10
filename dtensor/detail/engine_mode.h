#pragma once

#include <span>
#include <string>

#include "tessera/dtensor/detail/propagation.h"
#include "tessera/dtensor/detail/route.h"

namespace tessera::detail {

/// What a rank has asked to be told of the engine's choices.
struct EngineMode {
  bool strict = false;
  /// Pending sums pass as in strict mode, but ops may still communicate.
  bool passes_all_sums = false;
  std::string* explanation = nullptr;
  /// The name of the outermost `Composition`, if any.
  std::string_view composition;
};

bool is_strict();

/// Throws if one of an op's routes, which may be null, communicates.
void refuse_communication(std::string_view op,
                          std::span<const std::shared_ptr<const Route>> routes);

std::string describe_choice(std::string_view op, const Rule& rule,
                            const std::vector<Layout>& sources, const Candidate& chosen,
                            std::vector<Candidate> candidates);

}  // namespace tessera::detail
