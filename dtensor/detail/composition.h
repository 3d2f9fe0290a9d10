#pragma once

#include <string_view>

namespace tessera::detail {

/// While it lives, ops are steps of `op`, the one that the user called, and strict mode says so.
/// The outermost counts.
class Composition {
 public:
  explicit Composition(std::string_view op);
  Composition(const Composition&) = delete;
  Composition& operator=(const Composition&) = delete;
  ~Composition();

 private:
  std::string_view before_;
};

}  // namespace tessera::detail
