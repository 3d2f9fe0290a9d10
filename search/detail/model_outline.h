#pragma once

#include <string>
#include <vector>

#include "tessera/nn/module.h"

namespace tessera::detail {

/// A model's distinct parameters, grouped into blocks by the form of their names. A block is
/// gathered, and recomputed, as one.
///
/// A parameter's block is the innermost module around it that has a number for its name and two
/// matrices or more, such as "layers.3". Failing that it is the innermost with a number, or else
/// the parameter's own module.
struct ModelOutline {
  explicit ModelOutline(const nn::Module& model);

  struct Parameter : nn::NamedParameter {
    int block;
    /// The same for the parameters that take its place in repeated blocks.
    std::string pattern;
  };
  struct Block {
    std::string name;
    int64_t elements = 0;
  };

  std::vector<Parameter> parameters;
  std::vector<Block> blocks;
};

}  // namespace tessera::detail
