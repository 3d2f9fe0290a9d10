#pragma once

// The tensors that the manual's idioms speak of, as idioms.py makes them for PyTorch.

#include <cmath>
#include <iostream>

#include "tessera/tessera.h"

using namespace tessera;
using namespace tessera::indexing;
using tessera::tensor_literals::tensor;

struct Idioms {
  Idioms(const DeviceMesh& on, const Placements& of_matrices, const Placements& of_vectors)
      : mesh(on),
        x(((arange(24, mesh).reshape({4, 6}) * 7 % 11 - 5) / 4).redistribute(of_matrices)),
        t(x.reshape({2, 3, 4})),
        v(x[1].redistribute(of_vectors)),
        i(distribute_tensor(Tensor::from<int64_t>({3, 0, -2}), mesh, of_vectors)),
        j(distribute_tensor(Tensor::from<int64_t>({1, 1, 2}), mesh, of_vectors)),
        mask(x > 0) {}

  void check_all();

  void check(const std::string& python, const std::function<DTensor()>& idiom,
             std::string_view dtype, const Shape& shape, const std::vector<double>& values) {
    w = x.clone().requires_grad();
    y = x.clone();
    const DTensor found = idiom().detach();
    const DTensor wanted =
        distribute_tensor(Tensor::from(values, shape), mesh, Placements(mesh.ndim()));
    if (found.dtype() != parse_dtype(dtype) || found.shape() != shape ||
        !allclose(found.to(DType::float64), wanted, {.atol = 1e-6, .equal_nan = true})) {
      throw Error(python + " is " + std::string(dtype) + " " + to_string(wanted) + ", and not " +
                  to_string(found));
    }
  }

  const DeviceMesh mesh;
  const DTensor x, t, v, i, j, mask;
  DTensor w, y;
};

inline int run_idioms(int argc, char** argv) {
  const auto program = [](World& world) {
    const DeviceMesh mesh(world, {2, -1});
    Idioms(mesh, {Replicate(), Replicate()}, {Replicate(), Replicate()}).check_all();
    Idioms(mesh, {Shard(1), Shard(0)}, {Replicate(), Shard(0)}).check_all();
    Idioms(mesh, {Partial(), Shard(1, Split::zigzag())}, {Shard(0), Shard(0)}).check_all();
  };
  return launch(argc, argv, program, {.simulated_ranks = 6});
}
