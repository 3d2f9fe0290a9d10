// A captured graph as text and for Graphviz.

#include "tessera/autograd/capture.h"
#include "tessera/base/detail/format.h"

namespace tessera::graph {
namespace {

using detail::join;
using detail::text;

std::string type_text(const Type& type) { return text("{}{}", type.dtype, type.shape); }

/// A string of the DOT language, in which a line break stays one.
std::string quoted(std::string_view label) {
  std::string escaped = "\"";
  for (const char letter : label) {
    if (letter == '"' || letter == '\\') escaped += '\\';
    escaped += letter == '\n' ? "\\n" : letter == '&' ? "&amp;" : std::string(1, letter);
  }
  return escaped + "\"";
}

}  // namespace

std::string to_string(const Graph& graph) {
  const std::vector<Node> nodes = graph.nodes();
  std::string lines;
  int number = 0;
  for (const Node& node : nodes) {
    std::vector<std::string> operands;
    operands.reserve(node.operands.size());
    for (const auto [from, result] : node.operands) {
      operands.push_back(nodes[from].results.size() > 1 ? text("%{}.{}", from, result)
                                                        : text("%{}", from));
    }
    std::vector<std::string> types;
    types.reserve(node.results.size());
    for (const Type& type : node.results) types.push_back(type_text(type));
    if (!types.empty()) lines += text("%{} = ", number);
    lines += text("{}({})", node.op, join(operands));
    if (!node.attributes.empty()) lines += text(" {{{}}}", node.attributes);
    if (!types.empty()) lines += text(": {}", join(types));
    if (!node.module.empty()) lines += text(" in {}", node.module);
    lines += node.in_backward ? " (backward)\n" : "\n";
    ++number;
  }
  return lines;
}

std::string to_graphviz(const Graph& graph) {
  const std::vector<Node> nodes = graph.nodes();
  std::string lines = "digraph {\n  node [shape=box];\n";
  int number = 0;
  for (const Node& node : nodes) {
    std::string label = node.op;
    for (const std::string& detail : {node.attributes, node.module}) {
      if (!detail.empty()) label += "\n" + detail;
    }
    lines += text("  {} [label={}{}];\n", number, quoted(label),
                  node.in_backward ? ", style=dashed" : "");
    for (const auto [from, result] : node.operands) {
      lines += text("  {} -> {} [label={}];\n", from, number,
                    quoted(type_text(nodes[from].results[result])));
    }
    ++number;
  }
  return lines + "}\n";
}

}  // namespace tessera::graph
