#include <unordered_map>

#include "tessera/autograd/detail/captured_graph.h"
#include "tessera/autograd/detail/reducer.h"
#include "tessera/base/detail/events.h"
#include "tessera/base/detail/format.h"
#include "tessera/dtensor/detail/capturing.h"
#include "tessera/dtensor/grad_mode.h"
#include "tessera/ops/in_place.h"

namespace tessera::detail {
namespace {

using Kind = CapturedNode::Kind;

/// Refuses inputs that the graph was not made for, and returns their mesh.
DeviceMesh check_inputs(const CapturedGraph& graph, const std::vector<DTensor>& inputs) {
  int count = 0;
  while (graph[count].kind == Kind::input) ++count;
  if (std::ssize(inputs) != count) fail("Graph: it takes {} inputs, not {}", count, inputs.size());
  std::unordered_map<const TensorState*, int> uses;
  for (int i = 0; i < count; ++i) {
    const graph::Type& wanted = graph[i].description.results[0];
    const DTensor& x = inputs[i];
    if (!x.defined()) fail("Graph: input {} is undefined", i);
    if (graph::Type{x.shape(), x.dtype()} != wanted) {
      fail("Graph: input {} is {}{}, but it was captured with {}{}; capture it again for those", i,
           x.dtype(), x.shape(), wanted.dtype, wanted.shape);
    }
    if (x.mesh() != inputs[0].mesh()) {
      fail("Graph: input {} is on {}, but input 0 on {}; redistribute them to one mesh", i,
           x.mesh(), inputs[0].mesh());
    }
    ++uses[&state_of(x)];
  }
  const DeviceMesh& mesh = inputs[0].mesh();
  for (int i = count; i < graph.size(); ++i) {
    const CapturedNode& node = graph[i];
    const DTensor& x = inputs[node.input];
    if (node.kind == Kind::add_to_grad && !(x.needs_grad() && x.is_leaf())) {
      fail("Graph: input {} gets a gradient, so it must be a leaf with requires_grad()",
           node.input);
    }
    if (node.kind == Kind::add_to_grad &&
        state_of(x).history.node->results[0].hooks.size() > graph[node.input].hooks) {
      fail("Graph: input {} has a hook that would not run; register it before the capture",
           node.input);
    }
    if (node.kind == Kind::write_back && uses[&state_of(x)] > 1) {
      fail("Graph: input {} is changed in place, and is passed twice; clone it", node.input);
    }
    if (node.kind == Kind::constant && !node.constant.defined() &&
        shard_device(mesh) != Device::meta) {
      fail("Graph: it was captured without values, on meta or outside the mesh; capture it on {}",
           mesh);
    }
  }
  return mesh;
}

DTensor constant_on(const DeviceMesh& mesh, const CapturedNode& node) {
  const auto& [shape, dtype] = node.description.results[0];
  const Device device = shard_device(mesh);
  return wrap(
      device == Device::meta ? Tensor::empty(shape, dtype, device) : node.constant.to(device), mesh,
      Layout::replicated(shape, mesh.shape()));
}

/// For each node, the values whose data it is the last to need. Their layouts may be needed later.
std::vector<std::vector<graph::Value>> last_uses(const CapturedGraph& graph) {
  std::vector<std::vector<int>> last(graph.size());
  for (int i = 0; i < graph.size(); ++i) {
    last[i].assign(graph[i].description.results.size(), i);
    const int layout_operand = graph[i].op ? graph[i].op->parts().traits.layout_operand : -1;
    int position = 0;
    for (const auto [node, result] : graph.operands_of(i)) {
      if (position++ != layout_operand) last[node][result] = i;
    }
  }
  std::vector<std::vector<graph::Value>> ends(graph.size());
  for (int node = 0; node < graph.size(); ++node) {
    for (int result = 0; result < std::ssize(last[node]); ++result) {
      ends[last[node][result]].push_back({node, result});
    }
  }
  return ends;
}

}  // namespace

std::vector<DTensor> replay(const CapturedGraph& graph, const std::vector<DTensor>& inputs) {
  refuse_capture("a Graph", "its replay is hidden from autograd; capture its function instead");
  const DeviceMesh mesh = check_inputs(graph, inputs);
  const NoGrad unrecorded;
  const std::vector<std::vector<graph::Value>> ends = last_uses(graph);
  std::vector<std::vector<DTensor>> values(graph.size());
  Reducer reducer;
  for (int i = 0;; ++i) {
    const CapturedNode& node = graph[i];
    const Scoped<std::string_view> within(
        RankContext::current().current_module,
        is_watched() ? lasting_name(node.description.module) : std::string_view());
    std::vector<DTensor> operands;
    for (const auto [from, result] : graph.operands_of(i)) operands.push_back(values[from][result]);
    switch (node.kind) {
      case Kind::input:
        values[i] = {inputs[i].detach()};
        break;
      case Kind::constant:
        values[i] = {constant_on(mesh, node)};
        break;
      case Kind::op:
        node.op->apply(operands, node.attributes.get(), &values[i]);
        break;
      case Kind::add_to_grad:
        reducer.add(*state_of(inputs[node.input]).history.node, operands[0], node.reduces);
        break;
      case Kind::write_back: {
        DTensor target = inputs[node.input];
        copy_(target, operands[0]);
        break;
      }
      case Kind::output:
        reducer.finish();
        for (DTensor& y : operands) y = y.detach();
        return operands;
    }
    for (const auto [from, result] : ends[i]) {
      values[from][result] = placeholder(Node::result_like(values[from][result]));
    }
  }
}

}  // namespace tessera::detail
