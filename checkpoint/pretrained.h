#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tessera/checkpoint/partial_load.h"
#include "tessera/checkpoint/safetensors.h"
#include "tessera/nn/module.h"

namespace tessera {

struct PretrainedOptions {
  /// A stored tensor, and the indices of a parameter that it gives. It has their shape, but may
  /// lack leading dims of extent 1.
  struct Part {
    std::string name;
    Selection place;
  };

  /// A start of the model's names that the files may lack, such as "model.".
  std::string optional_prefix = {};
  /// Patterns, as for `nn::matches`, of stored tensors that the model has no use for. Any other
  /// that it lacks is an error, since the files are then for another model.
  std::vector<std::string> ignored = {};
  /// What the weights are converted to.
  DType dtype = DType::float32;
  /// Is asked about each parameter that the files lack under its own name. It gives the parts in
  /// which they may hold it, such as one for each expert, or none. These must not overlap.
  std::function<std::vector<Part>(const nn::NamedParameter&)> parts_of = {};
};

/// Gives each parameter the stored tensor of its name, or of any of its names if it is tied, which
/// must then agree. Each rank reads only its own shard. Parameters that no plan has placed are
/// replicated on `mesh`. Names, shapes and dtypes are all checked before any parameter changes.
void load_pretrained(const nn::Module& module, const DeviceMesh& mesh,
                     const SafetensorsReader& files, const PretrainedOptions& options = {});
/// The same for a part, such as the backbone of a model with a new head.
SkippedNames load_pretrained(const nn::Module& module, const DeviceMesh& mesh,
                             const SafetensorsReader& files, const PretrainedOptions& options,
                             const PartialLoadOptions& part);

}  // namespace tessera
