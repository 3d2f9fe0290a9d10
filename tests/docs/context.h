#pragma once

// What the manual's fragments take for granted. They are compiled, and never linked.

#include <cmath>
#include <fstream>
#include <iostream>

#include <Eigen/Core>
#include <doctest/doctest.h>

#include "tessera/interop/mpi.h"
#include "tessera/models/models.h"
#include "tessera/tessera.h"

using namespace tessera;

struct Model : nn::Module {
  DTensor operator()(const DTensor& x) const;
};

extern World world;
extern MPI_Comm comm;
extern Communicator group;
extern DeviceMesh mesh, other_mesh;
extern DTensor a, b, x, w, q, k, v, hidden, loss;
extern Tensor data, tokens, labels, ids, matrix;
extern Eigen::MatrixXf weights;
extern PlacedBatch batch;
extern Model model;
extern nn::Plan plan;
extern nn::AdamW optimizer;
extern std::vector<DTensor> matrices, norms;
extern int64_t step, steps;
extern bool resuming;

void program(World& world);
void train_one_step(int64_t step);
void compute_something_else();
