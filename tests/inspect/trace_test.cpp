#include <set>

#include <nlohmann/json.hpp>

#include "tessera/tessera.h"

#include "tests/support/files.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

struct Mlp : nn::Layer {
  Mlp() {
    add("up", up);
    add("down", down);
  }
  DTensor forward(const DTensor& x) const override { return relu(down(relu(up(x)))); }

  nn::Linear up{4, 6, {.bias = false}};
  nn::Linear down{6, 4, {.bias = false}};
};

struct Model : nn::Module {
  explicit Model(const DeviceMesh& mesh) {
    add("layers", layers);
    layers.emplace_back();
    layers.emplace_back();
    nn::parallelize(*this, mesh,
                    {{"layers.*.up", nn::ColumnWise{}}, {"layers.*.down", nn::RowWise{}}});
    nn::initialize(*this, mesh);
  }
  DTensor operator()(const DTensor& x) const { return layers[1](layers[0](x)); }

  nn::ModuleList<Mlp> layers;
};

RANKS_TEST("a trace has each op with its module, its redistributions and their bytes") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {{"tp", 2}});
    const Model model(mesh);
    const DTensor x = ones({5, 4}, mesh);
    Trace trace;
    const DTensor y = model(x);
    CHECK(trace.count("all_reduce") == 2);
    CHECK(trace.count("all_reduce", "layers.1") == 1);
    CHECK(trace.count("relu", "layers.*") == 4);
    CHECK(trace.count("relu", "layers.*.up") == 0);
    CHECK(trace.received_bytes("layers.0") == 80);
    CHECK_ERROR(trace.count("relu", "layer.0"), "count", "\"layer.0\"");
    REQUIRE(trace.redistributions().size() == 2);
    const Trace::Redistribution& first = trace.redistributions()[0];
    CHECK(trace.ops().at(first.op.value()).name == "relu");
    CHECK(first.from + " " + first.to == "[5, 4] (Partial(sum)) (Replicate)");
    CHECK(first.received_bytes == 80);
    CHECK(to_string(trace).find("relu in layers.0\n  [5, 4] (Partial(sum)) -> (Replicate): "
                                "all_reduce(tp), 80 B\n") != std::string::npos);
    CHECK(trace.table().find("\nlayers.*       2 all_reduce(tp)") != std::string::npos);

    trace.clear();
    backward(sum(y));
    CHECK(trace.count("all_reduce") == 1);
    CHECK(trace.collectives().at(0).module == "layers.0");
  });
}

TEST_CASE("traces nest, and an op that throws leaves them sound") {
  simulate(2, [](World& world) {
    const DTensor x = ones({4}, DeviceMesh(world, {2}), {Shard(0)});
    const Trace outer;
    CHECK_ERROR(matmul(x, ones({3}, x.mesh())), "matmul");
    {
      const nn::ModuleScope scope("loss");
      const Trace inner;
      exp(x).redistribute({Replicate()});
      CHECK(inner.op_names() == std::vector<std::string>{"exp"});
      CHECK(!inner.redistributions().at(0).op);
    }
    exp(x);
    CHECK(outer.count("exp") == 2);
    CHECK(outer.count("exp", "loss") == 1);
  });
}

RANKS_TEST("a Chrome trace has a track for each rank, and users' text stays text") {
  on_ranks({3}, [](World& world) {
    const TemporaryFolder folder;
    const DeviceMesh mesh(world, {{"t\"p", 3}});
    const Model model(mesh);
    const Trace trace;
    const nn::ModuleScope scope("\\\n\xff</script>");
    backward(sum(model(ones({5, 4}, mesh))));
    const size_t collectives = trace.collectives().size();
    save_chrome_trace(world, folder / "trace.json", trace);
    CHECK(trace.collectives().size() == collectives);
    CHECK_ERROR(save_chrome_trace(world, folder / "no/such.json", trace), "cannot write",
                "no/such");
    if (world.rank() != 0) return;

    const auto file = nlohmann::json::parse(read_file(folder / "trace.json"));
    std::set<std::string> tracks;
    std::map<std::string, size_t> phases;
    for (const nlohmann::json& event : file.at("traceEvents")) {
      if (event["name"] == "process_name") tracks.insert(event["args"]["name"]);
      if (event["ph"] == "X") CHECK((event["ts"] >= 0 && event["dur"] >= 0));
      if (event["ph"] == "b") CHECK(event["args"]["mesh_dims"] == "t\"p");
      ++phases[event["ph"]];
    }
    CHECK(tracks == std::set<std::string>{"rank 0, track", "rank 1, track", "rank 2, track"});
    CHECK((phases["b"] == 3 * collectives && phases["e"] == 3 * collectives));
    CHECK(phases["X"] == 3 * (trace.ops().size() + collectives));
  });
}

}  // namespace
}  // namespace tessera::testing
