#pragma once

#include <utility>

#include "tessera/base/rank_context.h"

namespace tessera {

inline bool is_grad_enabled() { return RankContext::current().grad_enabled; }

/// Turns the recording of gradients on or off for this rank, until the end of the scope.
class GradMode {
 public:
  explicit GradMode(bool enabled)
      : before_(std::exchange(RankContext::current().grad_enabled, enabled)) {}
  GradMode(const GradMode&) = delete;
  GradMode& operator=(const GradMode&) = delete;
  ~GradMode() { RankContext::current().grad_enabled = before_; }

 private:
  bool before_;
};

class NoGrad : public GradMode {
 public:
  NoGrad() : GradMode(false) {}
};

}  // namespace tessera
