#include "tessera/ops/slicing.h"

#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/detail/windows.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/shapes.h"

namespace tessera {

using namespace detail;

Selection detail::window_selection(const Shape& shard, int dim, const Runs& held,
                                   const Window& window) {
  Selection selection = select_all(shard);
  selection[dim] = held.positions_of(window.image(window.positions_in(held)));
  return selection;
}

namespace {

// In these rules factor i is dim i, and the attributes start with the dim.

Rule::Term windowed(Rule::Term term, const Signature& call) {
  const auto dim = static_cast<int>(call.attributes[0]);
  term[dim] = Rule::Dim::window(dim, {call.attributes[1], call.attributes[2], call.attributes[3]});
  return term;
}

Rule slice_rule(const Signature& call) {
  Rule rule;
  const Rule::Term term = rule.free(call.shapes[0]);
  return rule.operand(term).result(windowed(term, call), call.dtypes[0]).rearranges({0}).work(0);
}

Rule slice_backward_rule(const Signature& call) {
  const auto dim = static_cast<int>(call.attributes[0]);
  Rule rule;
  const Rule::Term term = rule.free(with_extent(call.shapes[1], dim, call.shapes[0][0]));
  return rule.operand({dim})
      .pin(0)
      .operand(windowed(term, call))
      .result(term, call.dtypes[1])
      .linear_in({1})
      .allow_complex();
}

Rule split_rule(const Signature& call) {
  const auto dim = static_cast<int>(call.attributes[0]);
  Rule rule;
  Rule::Term term = rule.free(call.shapes[0]);
  rule.operand(term);
  int64_t start = 0;
  for (const int64_t size : call.attributes.slice(1, call.attributes.size())) {
    term[dim] = Rule::Dim::window(dim, {std::exchange(start, start + size), size});
    rule.result(term, call.dtypes[0]);
  }
  return rule.rearranges({0}).work(0);
}

Rule cat_rule(const Signature& call) {
  const auto dim = static_cast<int>(call.attributes[0]);
  Shape shape = with_extent(call.shapes[0], dim, 0);
  for (const Shape& own : call.shapes) {
    if (own.size() != shape.size() || with_extent(own, dim, shape[dim]) != shape) {
      fail("cat: the shapes {} and {} differ in more than dim {}", call.shapes[0], own, dim);
    }
    shape[dim] += own[dim];
    check_shape("cat", shape);
  }
  Rule rule;
  const Rule::Term term = rule.free(shape);
  int64_t start = 0;
  for (const Shape& own : call.shapes) {
    Rule::Term part = term;
    part[dim] = Rule::Dim::window(dim, {std::exchange(start, start + own[dim]), own[dim]});
    rule.operand(part);
  }
  return rule.result(term, attribute_as<DType>(call, 1))
      .rearranges(all_dims(static_cast<int>(call.shapes.size())));
}

Tensor reversed(const Tensor& shard, int dim) {
  return shard.narrow(dim, shard.shape()[dim] - 1, shard.shape()[dim], -1);
}

/// Zeros with its second operand in a window. That dim is as long as the first, and cut like it.
const BuiltIn<Slicing> kSliceBackward({
    .name = "slice_backward",
    .rule = slice_backward_rule,
    .kernel =
        [](const Call& call, const Slicing& a) {
          Tensor out = Tensor::zeros(call.shape(), call.dtype(), call.device());
          out.write(window_selection(out.shape(), a.dim, call.indices(a.dim), a.window),
                    a.window.step < 0 ? reversed(call[1], a.dim) : call[1]);
          return out;
        },
    .gradient = [](const OpBackward& backward, const Slicing& a) -> Gradients {
      return {{}, take_window(backward.grad(), a.dim, a.window)};
    },
    .uses = uses_nothing(),
});

OpShards slice_kernel(const Call& call, const Slicing& a) {
  const auto& [dim, window] = a;
  const Runs held = call.indices(dim);
  if (held.run_count() <= 1) {
    const Runs kept = window.positions_in(held);
    return call[0].narrow(dim, window.start + kept.first() * window.step - held.first(),
                          kept.size(), window.step);
  }
  const Tensor shard = call[0].select(window_selection(call[0].shape(), dim, held, window));
  return window.step < 0 ? reversed(shard, dim) : shard;
}

const BuiltIn<Slicing> kSlice(
    {.name = "slice",
     .rule = slice_rule,
     .kernel = slice_kernel,
     .gradient = [](const OpBackward& backward, const Slicing& a) -> Gradients {
       return {kSliceBackward({like(backward.like(0), a.dim), backward.grad()}, a)};
     },
     .uses = uses_nothing()},
    {.role = Role::view});

// In the next two, shards ascend, so each piece's indices follow those of the piece before.

struct Splitting {
  int dim;
  Shape sizes;

  void describe(AttributeWriter& writer) const {
    writer.for_rule("dim", dim);
    writer.for_rule("sizes", sizes);
  }
};

const BuiltIn<Splitting> kSplit(
    {.name = "split",
     .rule = split_rule,
     .kernel =
         [](const Call& call, const Splitting& a) {
           std::vector<Tensor> pieces;
           int64_t taken = 0;
           for (int i = 0; i < call.results(); taken += call.shape(i++)[a.dim]) {
             pieces.push_back(call[0].narrow(a.dim, taken, call.shape(i)[a.dim]));
           }
           return pieces;
         },
     .gradient = [](const OpBackward& backward, const Splitting& a) -> Gradients {
       return {cat(backward.grads(), a.dim)};
     },
     .uses = uses_nothing()},
    {.role = Role::view});

struct Joining {
  int dim;
  DType dtype;

  void describe(AttributeWriter& writer) const {
    writer.for_rule("dim", dim);
    writer.for_rule("dtype", dtype);
  }
};

const BuiltIn<Joining> kCat({
    .name = "cat",
    .rule = cat_rule,
    .kernel =
        [](const Call& call, const Joining& a) {
          Tensor out = call.empty();
          Selection selection = select_all(out.shape());
          int64_t written = 0;
          for (int i = 0; i < std::ssize(call.signature().shapes);
               written += call[i++].shape()[a.dim]) {
            selection[a.dim] = Runs::range(written, written + call[i].shape()[a.dim]);
            out.write(selection, call[i].to(a.dtype));
          }
          return out;
        },
    .gradient =
        [](const OpBackward& backward, const Joining& a) {
          Splitting parts{a.dim, {}};
          for (int i = 0; i < backward.operands(); ++i)
            parts.sizes.push_back(backward.shape(i)[a.dim]);
          return kSplit.apply({backward.grad()}, parts);
        },
    .uses = uses_nothing(),
});

}  // namespace

Window detail::window_of_slice(std::string_view op, int64_t extent, std::optional<int64_t> start,
                               std::optional<int64_t> end, int64_t step) {
  if (step < 1) fail("{}: the step is {}; it must be 1 or more, and flip reverses a dim", op, step);
  const auto bound = [extent](int64_t index) {
    return std::clamp<int64_t>(index < 0 ? index + extent : index, 0, extent);
  };
  const int64_t first = bound(start.value_or(0));
  const int64_t span = bound(end.value_or(extent)) - first;
  const int64_t count = span <= 0 ? 0 : (span - 1) / step + 1;
  return {first, count, count > 1 ? step : 1};
}

DTensor detail::take_window(const DTensor& x, int dim, const Window& window) {
  return kSlice({x}, {dim, window});
}

DTensor slice(const DTensor& x, int dim, std::optional<int64_t> start, std::optional<int64_t> end,
              int64_t step) {
  dim = wrap_dim("slice", dim, x.ndim());
  return take_window(x, dim, window_of_slice("slice", x.shape()[dim], start, end, step));
}

DTensor narrow(const DTensor& x, int dim, int64_t start, int64_t length) {
  dim = wrap_dim("narrow", dim, x.ndim());
  const int64_t extent = x.shape()[dim];
  const int64_t first = start < 0 ? start + extent : start;
  if (first < 0 || length < 0 || length > extent - first) {
    fail("narrow: {} indices from {} do not fit dim {} of the shape {}", length, start, dim,
         x.shape());
  }
  return take_window(x, dim, {first, length});
}

DTensor select(const DTensor& x, int dim, int64_t index) {
  dim = wrap_dim("select", dim, x.ndim());
  if (index < -x.shape()[dim] || index >= x.shape()[dim]) {
    fail("select: the index {} is out of range for dim {} of the shape {}", index, dim, x.shape());
  }
  return squeeze(narrow(x, dim, index, 1), dim);
}

std::vector<DTensor> split(const DTensor& x, const std::vector<int64_t>& sizes, int dim) {
  dim = wrap_dim("split", dim, x.ndim());
  int64_t left = x.shape()[dim];
  for (const int64_t size : sizes) left = size < 0 || size > left ? -1 : left - size;
  if (left != 0) {
    fail("split: the sizes [{}] do not add up to {}, the extent of dim {}", join(sizes),
         x.shape()[dim], dim);
  }
  if (sizes.empty()) return {};
  return kSplit.apply({x}, {dim, sizes});
}

std::vector<DTensor> detail::split_evenly(const DTensor& x, int64_t size, int dim) {
  const int64_t extent = x.shape()[wrap_dim("split", dim, x.ndim())];
  if (size < std::min<int64_t>(extent, 1)) {
    fail("split: pieces of {} cannot make up the extent {}; give 1 or more", size, extent);
  }
  std::vector<int64_t> sizes(extent == 0 ? 1 : 0);
  for (int64_t left = extent; left > 0; left -= size) sizes.push_back(std::min(size, left));
  return split(x, sizes, dim);
}

std::vector<DTensor> chunk(const DTensor& x, int64_t count, int dim) {
  if (count < 1) fail("chunk: {} chunks; give 1 or more", count);
  const int64_t extent = x.shape()[wrap_dim("chunk", dim, x.ndim())];
  if (extent == 0) return split(x, std::vector<int64_t>(count), dim);
  return split(x, (extent - 1) / count + 1, dim);
}

std::vector<DTensor> unbind(const DTensor& x, int dim) {
  const Composition steps("unbind");
  dim = wrap_dim("unbind", dim, x.ndim());
  std::vector<DTensor> pieces = split(x, std::vector<int64_t>(x.shape()[dim], 1), dim);
  for (DTensor& piece : pieces) piece = squeeze(piece, dim);
  return pieces;
}

DTensor cat(const std::vector<DTensor>& tensors, int dim) {
  if (tensors.empty()) fail("cat: there are no tensors to join");
  dim = wrap_dim("cat", dim, tensors[0].ndim());
  DType dtype = tensors[0].dtype();
  for (const DTensor& x : tensors) dtype = promote_types(dtype, x.dtype());
  return kCat(tensors, {dim, dtype});
}

DTensor stack(const std::vector<DTensor>& tensors, int dim) {
  const Composition steps("stack");
  if (tensors.empty()) fail("stack: there are no tensors to join");
  dim = wrap_dim("stack", dim, tensors[0].ndim() + 1);
  std::vector<DTensor> rows;
  rows.reserve(tensors.size());
  for (const DTensor& x : tensors) {
    if (x.shape() != tensors[0].shape()) {
      fail("stack: the shapes {} and {} differ", tensors[0].shape(), x.shape());
    }
    rows.push_back(unsqueeze(x, dim));
  }
  return cat(rows, dim);
}

DTensor flip(const DTensor& x, const DimList& dims) {
  DTensor y = reshape(x, x.shape());
  for (const int dim : resolve("flip", dims, x.ndim())) {
    y = take_window(y, dim, {x.shape()[dim] - 1, x.shape()[dim], -1});
  }
  return y;
}

DTensor roll(const DTensor& x, int64_t shift, int dim) {
  const Composition steps("roll");
  const int64_t extent = x.shape()[wrap_dim("roll", dim, x.ndim())];
  const int64_t moved = extent == 0 ? 0 : (shift % extent + extent) % extent;
  const std::vector<DTensor> parts = split(x, {extent - moved, moved}, dim);
  return cat({parts[1], parts[0]}, dim);
}

DTensor pad(const DTensor& x, int dim, int64_t before, int64_t after, Scalar value) {
  const Composition steps("pad");
  dim = wrap_dim("pad", dim, x.ndim());
  require_fits("pad", value, x.dtype());
  const int64_t extent = x.shape()[dim];
  const int64_t first = -std::clamp<int64_t>(before, -extent - 1, 0);
  const int64_t kept = extent - first + std::clamp<int64_t>(after, -extent - 1, 0);
  if (kept < 0) {
    fail("pad: {} and {} take more than the {} indices of dim {}", before, after, extent, dim);
  }
  const DTensor element = full({}, value, x.mesh(), {}, {.dtype = x.dtype()});
  const auto border = [&](int64_t count) {
    return expand(element, with_extent(x.shape(), dim, std::max<int64_t>(count, 0)));
  };
  return cat({border(before), narrow(x, dim, first, kept), border(after)}, dim);
}

}  // namespace tessera
