#pragma once

#include <functional>
#include <string>

namespace tessera {

/// While it lives, an op on this rank that would have to communicate is an error. Explicit calls
/// such as `redistribute` and `item` still may. Since a pending sum cannot be reduced here, it
/// passes through every linear op, and an in-place op may leave its target pending.
class StrictMode {
 public:
  explicit StrictMode(bool enabled = true);
  StrictMode(const StrictMode&) = delete;
  StrictMode& operator=(const StrictMode&) = delete;
  ~StrictMode();

 private:
  bool before_;
};

/// Runs `calls`, and lists for each op in it the rule and the candidates with their costs, the
/// chosen one first.
std::string explain(const std::function<void()>& calls);

}  // namespace tessera
