// A program with everyday names of its own beside `using namespace tessera`. It stops compiling
// if the library takes one of them, or prints a type that the program already prints.

#include <sstream>

#include "expect.h"

using namespace tessera;

struct Slice {
  int64_t first;
  int64_t count;
};

struct Stage {
  DTensor operator()(const DTensor& x) const { return narrow(x, 0, rows.first, rows.count) * gain; }

  Slice rows;
  double gain;
};

struct Graph {
  DTensor run(DTensor x) const {
    for (const Stage& stage : stages) x = stage(x);
    return x;
  }

  std::vector<Stage> stages;
};

std::ostream& operator<<(std::ostream& out, const Slice& slice) {
  return out << slice.first << '+' << slice.count;
}

std::ostream& operator<<(std::ostream& out, const Graph& graph) {
  for (const Stage& stage : graph.stages) out << stage.rows << ';';
  return out;
}

// The release printed none of these three.
std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  return out << "dims:" << shape.size();
}

std::ostream& operator<<(std::ostream& out, DType dtype) {
  return out << "bytes:" << item_size(dtype);
}

std::ostream& operator<<(std::ostream& out, const Runs& runs) {
  return out << "indices:" << runs.size();
}

int main(int argc, char** argv) {
  const auto program = [](World& world) {
    const DeviceMesh mesh(world, {-1});
    const Graph graph{{Stage{Slice{1, 5}, 2}, Stage{Slice{2, 3}, 0.25}}};
    const DTensor y = graph.run(to(arange(7, mesh, {Shard(0)}), DType::float32));
    expect_values(y, {1.5, 2, 2.5}, "the graph's output");
    std::ostringstream text;
    text << graph << ' ' << y.shape() << ' ' << y.dtype() << ' ' << Runs::range(2, 5);
    expect(text.str() == "1+5;2+3; dims:1 bytes:4 indices:3", "the text " + text.str());
  };
  return launch(argc, argv, program, {.simulated_ranks = 3});
}
