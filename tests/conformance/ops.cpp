// The protocol's ops as calls of the public API.

#include "tests/conformance/step.h"

namespace tessera::conformance {
namespace {

using S = const Step&;

const std::map<std::string, DTensor (*)(const DTensor&)> kUnary = {
    {"neg", neg},     {"abs", abs},
    {"exp", exp},     {"log", log},
    {"sqrt", sqrt},   {"rsqrt", rsqrt},
    {"sin", sin},     {"cos", cos},
    {"tanh", tanh},   {"sigmoid", sigmoid},
    {"relu", relu},   {"silu", silu},
    {"erf", erf},     {"floor", floor},
    {"sign", sign},   {"reciprocal", reciprocal},
    {"isnan", isnan}, {"logical_not", logical_not}};

const std::map<std::string, DTensor (*)(const TensorOrScalar&, const TensorOrScalar&)> kBinary = {
    {"add", add},
    {"sub", sub},
    {"mul", mul},
    {"div", div},
    {"pow", pow},
    {"maximum", maximum},
    {"minimum", minimum},
    {"eq", eq},
    {"ne", ne},
    {"lt", lt},
    {"le", le},
    {"gt", gt},
    {"ge", ge},
    {"logical_and", logical_and},
    {"logical_or", logical_or}};

const std::map<std::string, DTensor& (*)(DTensor&, const TensorOrScalar&)> kInPlace = {
    {"add_", add_}, {"sub_", sub_},   {"mul_", mul_},
    {"div_", div_}, {"copy_", copy_}, {"fill_", fill_}};

const std::map<std::string, DTensor (*)(const DTensor&, const DimList&, const ReduceOptions&)>
    kReductions = {
        {"sum", sum}, {"mean", mean}, {"amax", amax}, {"amin", amin}, {"logsumexp", logsumexp},
        {"any", any}, {"all", all},   {"prod", prod}};

const std::map<std::string, DTensor (*)(const DTensor&, int)> kAlongDim = {
    {"softmax", softmax},
    {"log_softmax", log_softmax},
    {"cumsum", cumsum},
    {"unsqueeze", unsqueeze}};

DTensor run_attention(S s) {
  AttentionOptions options{.causal = s("causal"),
                           .window = s.integer("window"),
                           .documents = s[3],
                           .key_mask = s[4],
                           .method = parse_attention_method(s("method").get<std::string>())};
  if (!s("scale").is_null()) options.scale = s.real("scale");
  return attention(s[0], s[1], s[2], options);
}

DTensor run_attention_with(S s) {
  AttentionOptions options{.causal = s("causal"),
                           .method = parse_attention_method(s("method").get<std::string>()),
                           .bias = s[3],
                           .mask = s[4],
                           .alibi_slopes = s[5],
                           .sinks = s[6]};
  if (!s("softcap").is_null()) options.softcap = s.real("softcap");
  return attention(s[0], s[1], s[2], options);
}

const std::map<std::string, DTensor (*)(S)> kOneResult = {
    {"gelu", [](S s) { return gelu(s[0], {.approximate = s("approximate") == "tanh"}); }},
    {"clamp",
     [](S s) {
       return clamp(s[0], {s.scalar("min"), s.scalar("max")});
     }},
    {"clamp_",
     [](S s) {
       return clamp_(s[0], {s.scalar("min"), s.scalar("max")});
     }},
    {"to", [](S s) { return to(s[0], parse_dtype(s("dtype").get<std::string>())); }},
    {"where", [](S s) { return where(s[0], s.value(1), s.value(2)); }},
    {"masked_fill", [](S s) { return masked_fill(s[0], s[1], to_scalar(s("value"))); }},
    {"var",
     [](S s) {
       return var(s[0], s.dims(), {s.real("correction"), s("keepdim")});
     }},
    {"std",
     [](S s) {
       return stddev(s[0], s.dims(), {s.real("correction"), s("keepdim")});
     }},
    {"vector_norm",
     [](S s) {
       return vector_norm(s[0], s.dims(), {s.real("ord"), s("keepdim")});
     }},
    {"argmax", [](S s) { return argmax(s[0], s.integer("dim"), {s("keepdim")}); }},
    {"argmin", [](S s) { return argmin(s[0], s.integer("dim"), {s("keepdim")}); }},
    {"squeeze", [](S s) { return squeeze(s[0], s.dims()); }},
    {"flip", [](S s) { return flip(s[0], s.dims()); }},
    {"matmul", [](S s) { return matmul(s[0], s[1]); }},
    {"linear", [](S s) { return linear(s[0], s[1], s[2]); }},
    {"einsum", [](S s) { return einsum(s("equation").get<std::string>(), s.all()); }},
    {"reshape", [](S s) { return reshape(s[0], s.shape()); }},
    {"expand", [](S s) { return expand(s[0], s.shape()); }},
    {"permute", [](S s) { return permute(s[0], s.dims("dims").dims); }},
    {"transpose", [](S s) { return transpose(s[0], s("dim0"), s("dim1")); }},
    {"slice",
     [](S s) { return slice(s[0], s.dim(), s.integer("start"), s.integer("end"), s("step")); }},
    {"select", [](S s) { return select(s[0], s.dim(), s("index")); }},
    {"cat", [](S s) { return cat(s.all(), s.dim()); }},
    {"stack", [](S s) { return stack(s.all(), s.dim()); }},
    {"roll", [](S s) { return roll(s[0], s("shift"), s.dim()); }},
    {"pad", [](S s) { return pad(s[0], s.dim(), s("before"), s("after"), to_scalar(s("value"))); }},
    {"repeat_interleave", [](S s) { return repeat_interleave(s[0], s("repeats"), s.dim()); }},
    {"tril", [](S s) { return tril(s[0], s("diagonal")); }},
    {"triu", [](S s) { return triu(s[0], s("diagonal")); }},
    {"one_hot", [](S s) { return one_hot(s[0], s("num_classes")); }},
    {"index_select", [](S s) { return index_select(s[0], s.dim(), s[1]); }},
    {"gather", [](S s) { return gather(s[0], s.dim(), s[1]); }},
    {"index_add", [](S s) { return index_add(s[0], s.dim(), s[1], s[2]); }},
    {"scatter_add", [](S s) { return scatter_add(s[0], s.dim(), s[1], s[2]); }},
    {"embedding", [](S s) { return embedding(s[0], s[1], {s.integer("padding_idx")}); }},
    {"layer_norm", [](S s) { return layer_norm(s[0], s[1], s[2], {s.real("eps")}); }},
    {"rms_norm", [](S s) { return rms_norm(s[0], s[1], {s.real("eps")}); }},
    {"cross_entropy",
     [](S s) {
       return cross_entropy(s[0], s[1],
                            {s[2], s("ignore_index"), s.real("label_smoothing"), s.reduction()});
     }},
    {"mse_loss", [](S s) { return mse_loss(s[0], s[1], {s.reduction()}); }},
    {"write_slice_", [](S s) { return write_slice_(s[0], s[1], s.dim(), s("start")); }},
    {"redistribute", [](S s) { return s[0].redistribute(to_placements(s("placements"))); }},
    {"rand_like", [](S s) { return rand_like(s[0]); }},
    {"randn_like", [](S s) { return randn_like(s[0]); }},
    {"randint_like", [](S s) { return randint_like(s[0], s("low"), s("high")); }},
    {"dropout", [](S s) { return dropout(s[0], s.real("p")); }},
    {"grad", [](S s) { return s[0].grad(); }},
    {"gradient", [](S s) { return grad(s[0], {s[1]}, {.create_graph = true})[0]; }},
    {"attention", run_attention},
    {"attention_with", run_attention_with},
    {"clip_grad_norm_",
     [](S s) {
       return full({}, nn::clip_grad_norm_(s.all(), s.real("max_norm"), {s.real("ord")}),
                   s[0].mesh(), {}, {s[0].dtype()});
     }},
};

std::unique_ptr<nn::Optimizer> make_optimizer(const std::string& op, S s) {
  if (op == "sgd_step") {
    return std::make_unique<nn::SGD>(s.all(), nn::SGDOptions{s.real("lr"), s.real("momentum")});
  }
  return std::make_unique<nn::AdamW>(
      s.all(), nn::AdamWOptions{s.real("lr"), s.real("beta1"), s.real("beta2"), s.real("eps"),
                                s.real("weight_decay")});
}

std::vector<DTensor> both(const ValuesAndIndices& result) {
  return {result.values, result.indices};
}

std::vector<DTensor> results_of(const std::string& op, S s) {
  if (kUnary.contains(op)) return {kUnary.at(op)(s[0])};
  if (kBinary.contains(op)) return {kBinary.at(op)(s.value(0), s.value(1))};
  if (kInPlace.contains(op)) return {kInPlace.at(op)(s[0], s.value(1))};
  if (kReductions.contains(op)) return {kReductions.at(op)(s[0], s.dims(), {s("keepdim")})};
  if (kAlongDim.contains(op)) return {kAlongDim.at(op)(s[0], s.dim())};
  if (kOneResult.contains(op)) return {kOneResult.at(op)(s)};
  if (std::vector<DTensor> results = math_results(op, s); !results.empty()) return results;
  if (op == "split") return split(s[0], s("sizes").get<std::vector<int64_t>>(), s.dim());
  if (op == "topk") return both(topk(s[0], s("k"), s.dim(), {.largest = s("largest")}));
  if (op == "sort") return both(sort(s[0], s.dim(), {.descending = s("descending")}));
  if (std::vector<DTensor> results = indexing_results(op, s); !results.empty()) return results;
  if (std::vector<DTensor> results = field_results(op, s); !results.empty()) return results;
  if (op == "manual_seed") {
    manual_seed(s("seed"));
  } else if (op == "backward") {
    backward(s[0]);
  } else if (op == "adamw_step" || op == "sgd_step") {
    if (!s.optimizer()) s.optimizer() = make_optimizer(op, s);
    s.optimizer()->step();
  } else if (op == "zero_grad") {
    for (const DTensor& leaf : s.all()) leaf.zero_grad();
  } else {
    throw Error(op + ": the runner does not have this op");
  }
  return {};
}

}  // namespace

void run_step(const Json& step, Tensors& tensors) {
  const std::vector<DTensor> results = results_of(step["op"], Step(step, tensors));
  for (size_t i = 0; i < step["out"].size(); ++i) tensors[step["out"][i]] = results.at(i);
}

}  // namespace tessera::conformance
