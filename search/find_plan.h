#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tessera/placements/hardware.h"
#include "tessera/search/plan.h"

namespace tessera::search {

/// Gets its inputs from `input`, runs the model and returns the loss. If it has run backward
/// itself, the search adds none. The search calls it in dry runs, so it reads no value and keeps no
/// tensor.
using Step = std::function<DTensor()>;

/// Fixes the placements of the parameters, inputs or activations whose names fit `pattern`.
struct Pin {
  std::string pattern;
  Placements placements;
};

struct Options {
  /// The most that a rank may hold; by default the hardware's memory.
  std::optional<double> memory_bytes = {};
  std::vector<Pin> pins = {};
  /// By default that of the dry run around the call, or what `TESSERA_HARDWARE` names, or the
  /// preset for the mesh's device.
  std::optional<Hardware> hardware = {};
  /// Of the mesh, if the search is to choose that.
  Device device = Device::cpu;
  /// Makes the optimizers once the parameters have values, and returns the function that ends a
  /// step with them and clears the gradients. By default it is AdamW.
  std::function<std::function<void()>()> optimizer = {};
};

/// The search grows with the power of the number of mesh dims that have several ranks.
constexpr int kMaxSearchedDims = 4;

/// The plan that makes `step` fastest on `mesh` within the memory. The model stays as it is. All
/// ranks of the world call it, and all get the plan or the error of the first.
Plan find_plan(const nn::Module& model, const Step& step, const DeviceMesh& mesh,
               const Options& options = {});

/// The same with a mesh of its own choice over all of `world`; see `Plan::mesh_dims`.
Plan find_plan(const nn::Module& model, const Step& step, const World& world,
               const Options& options = {});

}  // namespace tessera::search
