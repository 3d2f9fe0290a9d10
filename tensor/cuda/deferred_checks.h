#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "tessera/tensor/cuda/runtime.h"
#include "tessera/tensor/tensor.h"

namespace tessera::detail::cuda {

/// The first fault that a kernel has found since the last wait. It lies on the GPU.
struct Fault {
  /// Zero while there is none.
  int check;
  int64_t index;
  int64_t extent;
};

/// What a kernel needs to `report` a fault.
struct Check {
  Fault* fault;
  int number;
};

/// Checks of values that lie on the GPU. The kernel that finds a fault notes it and goes on
/// harmlessly, so the GPU stays usable; the rank's next wait throws.
class DeferredChecks {
 public:
  /// For the indices of `op`.
  Check of_indices(std::string_view op) { return add(op, true); }
  Check with_message(std::string_view message) { return add(message, false); }

  /// Waits for `stream` if any check is open, and throws for the first that failed.
  void resolve(cudaStream_t stream);

 private:
  struct Open {
    std::string words;
    bool of_indices;
  };

  Check add(std::string_view words, bool of_indices);

  std::vector<Open> open_;
  Tensor fault_;
};

}  // namespace tessera::detail::cuda
