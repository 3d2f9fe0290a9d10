#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>

#include "tessera/checkpoint/checkpoint.h"
#include "tessera/checkpoint/detail/agreement.h"
#include "tessera/dtensor/distribute.h"

#include "tests/support/files.h"
#include "tests/support/testing.h"

namespace tessera::testing {

/// A temporary folder that is the same on all ranks.
class SharedFolder {
 public:
  explicit SharedFolder(const World& world) : world_(world) {
    if (world.rank() == 0) own_.emplace();
    path = detail::broadcast_text(world, own_ ? own_->path().string() : "", 0);
  }

  /// Runs `change` on one rank, while the others wait.
  void alone(const std::function<void()>& change) const {
    world_.communicator().barrier().wait();
    detail::on_every_rank(
        world_, own_ ? change : [] {});
  }

  /// All files and folders in it. Collective.
  std::set<std::string> listing() const {
    world_.communicator().barrier().wait();
    std::set<std::string> names;
    detail::on_every_rank(world_, [&] {
      for (const auto& entry : std::filesystem::recursive_directory_iterator(path)) {
        names.insert(entry.path().lexically_relative(path).string());
      }
    });
    return names;
  }

  std::string path;

 private:
  World world_;
  std::optional<TemporaryFolder> own_;
};

inline DTensor spread(const Tensor& whole, const DeviceMesh& mesh, const Placements& placements) {
  return distribute_tensor(whole, mesh, placements, {.from_own_copy = true});
}

inline bool holds(const DTensor& x, const Tensor& whole) {
  return !x.mesh().is_member() || identical(x.local(), whole.select(x.local_indices()));
}

inline CheckpointState only(const DTensor& x, const std::string& name = "x") {
  CheckpointState state;
  state.add(name, x);
  return state;
}

}  // namespace tessera::testing
