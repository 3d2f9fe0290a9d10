// tessera-conformance [--device DEVICE] REQUESTS DIR: answers the requests of the conformance
// cases, one a line.

#include <algorithm>
#include <cmath>
#include <fstream>

#include "tessera/tensor/cuda/attention.h"

#include "tests/conformance/default_device.h"
#include "tests/conformance/step.h"

namespace {

using namespace tessera;
using namespace tessera::conformance;

Shape to_shape(const Json& list) { return list.get<std::vector<int64_t>>(); }

Tensor to_tensor(const Json& tensor, DType dtype) {
  std::vector<double> reals;
  std::vector<int64_t> integers;
  for (const Json& value : tensor["values"]) {
    const Scalar scalar = to_scalar(value);
    reals.push_back(scalar.real());
    integers.push_back(is_floating(scalar.dtype()) && !is_floating(dtype)
                           ? std::llround(scalar.real())
                           : scalar.integer());
  }
  const Shape shape = to_shape(tensor["shape"]);
  return (is_floating(dtype) ? Tensor::from(reals, shape) : Tensor::from(integers, shape))
      .to(dtype);
}

Json to_json(const Tensor& tensor) {
  Json values = Json::array();
  if (!is_floating(tensor.dtype())) values = tensor.to_vector<int64_t>();
  for (const double value :
       is_floating(tensor.dtype()) ? tensor.to_vector<double>() : std::vector<double>()) {
    values.push_back(std::isnan(value)   ? Json("nan")
                     : std::isinf(value) ? Json(value > 0 ? "inf" : "-inf")
                                         : Json(value));
  }
  return {{"shape", std::vector<int64_t>(tensor.shape().begin(), tensor.shape().end())},
          {"values", values}};
}

/// In the protocol's short forms, where they say all of it.
std::string spelling(const Placement& placement) {
  if (placement.is_replicate()) return "R";
  if (const Partial* partial = placement.partial()) {
    return "P(" + std::string(to_string(partial->op)) + ")";
  }
  const int dim = placement.shard()->dim;
  if (placement == Shard(dim)) return "S" + std::to_string(dim);
  return placement == Shard(dim, Split::zigzag()) ? "Z" + std::to_string(dim)
                                                  : to_string(placement);
}

DTensor make_input(const Json& input, const DeviceMesh& mesh) {
  const DType dtype = parse_dtype(input["dtype"].get<std::string>());
  const Placements placements = to_placements(input["placements"]);
  const DTensor x =
      input.contains("locals")
          ? from_local(to_tensor(input["locals"][mesh.world().rank()], dtype), mesh, placements,
                       {.shape = to_shape(input["shape"])})
          : distribute_tensor(to_tensor(input, dtype), mesh, placements, {.from_own_copy = true});
  return x.requires_grad(input["requires_grad"]);
}

/// One rank's answer.
Json answer(const Json& request, World& world, Device device) {
  CostModel bytes_only;
  bytes_only.within_host.latency = bytes_only.between_hosts.latency = 0;
  set_cost_model(bytes_only);
  manual_seed(0);
  const DeviceMesh mesh(world, to_shape(request["mesh"]), {.device = device});
  Tensors tensors;
  for (const Json& input : request["inputs"]) tensors[input["name"]] = make_input(input, mesh);

  const Trace trace;
  for (const Json& step : request["steps"]) run_step(step, tensors);
  Json own = {{"received", trace.received_bytes()}, {"locals", Json::object()}};
  if (device == Device::cuda) {
    const auto [fused, tiled] = std::exchange(detail::cuda::attention_calls(), {});
    own["attention_calls"] = {{"fused", fused}, {"tiled", tiled}};
  }
  Json reported = Json::object();
  for (const std::string name : request["report"]) {
    const DTensor& x = tensors.at(name);
    own["locals"][name] = to_json(x.local());
    reported[name] = to_json(x.full_tensor().local());
    reported[name]["dtype"] = to_string(x.dtype());
    for (const Placement& placement : x.placements()) {
      reported[name]["placements"].push_back(spelling(placement));
    }
  }
  return {{"tensors", reported}, {"ranks", {{std::to_string(world.rank()), own}}}};
}

Json simulated_answer(const Json& request, Device device) {
  const auto ranks = static_cast<int>(numel(to_shape(request["mesh"])));
  const std::vector<Json> answers =
      simulate(ranks, [&](World& world) { return answer(request, world, device); });
  Json merged = answers[0];
  for (const Json& other : answers) {
    if (other["tensors"] != merged["tensors"]) throw Error("the simulated ranks disagree");
    merged["ranks"].update(other["ranks"]);
  }
  return merged;
}

void answer_all(const std::string& path, const std::string& out_path,
                const std::function<Json(const Json&)>& solve) {
  std::ifstream requests(path);
  std::ofstream out(out_path);
  if (!requests || !out) throw Error("cannot read " + path + " or write " + out_path);
  for (std::string line; std::getline(requests, line);) {
    const Json request = Json::parse(line);
    Json reply;
    try {
      reply = solve(request);
    } catch (const Error& error) {
      reply = {{"error", error.what()}};
    }
    reply["id"] = request["id"];
    out << reply << std::endl;
  }
}

void run(std::vector<std::string> words, World& world) {
  Device device = default_device();
  const auto flag = std::ranges::find(words, "--device");
  if (words.end() - flag >= 2) {
    device = parse_device(flag[1]);
    words.erase(flag, flag + 2);
  }
  if (words.size() != 2) {
    throw Error("give a file of requests and a folder for the answers, and perhaps --device cuda");
  }
  // Without a GPU the run ends here, rather than answering each case with the same error.
  if (device == Device::cuda) cuda::synchronize();
  const bool real = find_launcher().has_value();
  answer_all(words[0], words[1] + "/" + std::to_string(world.rank()) + ".jsonl",
             [&](const Json& request) {
               return real ? answer(request, world, device) : simulated_answer(request, device);
             });
}

}  // namespace

int main(int argc, char** argv) {
  return launch(argc, argv,
                [&](World& world) {
                  run({argv + 1, argv + argc}, world);
                },
                {.simulated_ranks = 1});
}
