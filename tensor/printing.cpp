#include "tessera/tensor/detail/printing.h"

#include <cmath>
#include <limits>
#include <ostream>

#include "tessera/base/detail/format.h"

namespace tessera {
namespace {

constexpr int64_t kMostPrinted = 1000;
constexpr int64_t kEdge = 3;
constexpr size_t kLineWidth = 80;

/// All in one notation, which is chosen as PyTorch does: "3.", "0.5000" or "5.0000e-05".
std::vector<std::string> float_texts(const std::vector<double>& values) {
  double least = std::numeric_limits<double>::infinity();
  double most = 0;
  bool are_whole = true;
  for (const double value : values) {
    if (value == 0 || !std::isfinite(value)) continue;
    least = std::min(least, std::abs(value));
    most = std::max(most, std::abs(value));
    are_whole = are_whole && value == std::floor(value);
  }
  const bool is_scientific = most / least > 1000 || most > 1e8 || least < 1e-4;
  std::vector<std::string> texts;
  texts.reserve(values.size());
  for (const double value : values) {
    texts.push_back(std::isnan(value)   ? "nan"
                    : std::isinf(value) ? detail::text("{}", value)
                    : is_scientific     ? detail::text("{:.4e}", value)
                    : are_whole         ? detail::text("{:.0f}.", value)
                                        : detail::text("{:.4f}", value));
  }
  return texts;
}

std::vector<std::string> element_texts(const Tensor& tensor) {
  if (is_floating(tensor.dtype())) return float_texts(tensor.to_vector<double>());
  std::vector<std::string> texts;
  if (is_complex(tensor.dtype())) {
    const std::vector<std::string> parts = element_texts(tensor.view_as_real());
    for (size_t i = 0; i < parts.size(); i += 2)
      texts.push_back(
          detail::text("{}{}{}j", parts[i], parts[i + 1][0] == '-' ? "" : "+", parts[i + 1]));
    return texts;
  }
  for (const int64_t value : tensor.to_vector<int64_t>()) {
    texts.push_back(tensor.dtype() == DType::boolean ? detail::text("{}", value != 0)
                                                     : std::to_string(value));
  }
  return texts;
}

/// Writes the printed elements as nested lists, with their columns aligned.
class NestedRows {
 public:
  NestedRows(const Tensor& printed, const Shape& shape)
      : printed_(printed.shape()), shape_(shape), elements_(element_texts(printed)) {
    for (const std::string& element : elements_) width_ = std::max(width_, element.size());
  }

  /// The next list of `dim`.
  std::string take(int dim) {
    if (dim == shape_.size()) return detail::text("{:>{}}", elements_[next_++], width_);
    std::vector<std::string> items;
    for (int64_t i = 0; i < printed_[dim]; ++i) {
      if (i == kEdge && printed_[dim] < shape_[dim]) items.emplace_back("...");
      items.push_back(take(dim + 1));
    }
    // A row fills its lines. Each dim above it adds a line break between its items.
    const int breaks = shape_.size() - 1 - dim;
    const size_t indent = dim + 1;
    const size_t in_line =
        breaks > 0
            ? 1
            : std::max<size_t>((kLineWidth - std::min(indent, kLineWidth)) / (width_ + 2), 1);
    const std::string new_line =
        "," + std::string(std::max(breaks, 1), '\n') + std::string(indent, ' ');
    std::string list = "[" + items[0];
    for (size_t i = 1; i < items.size(); ++i)
      list += (i % in_line == 0 ? new_line : ", ") + items[i];
    return list + "]";
  }

 private:
  Shape printed_;
  Shape shape_;
  std::vector<std::string> elements_;
  size_t width_ = 0;
  size_t next_ = 0;
};

}  // namespace

Selection detail::printed_indices(const Shape& shape) {
  Selection printed = select_all(shape);
  if (numel(shape) <= kMostPrinted) return printed;
  for (int dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] > 2 * kEdge) printed[dim] = {{0, kEdge}, {shape[dim] - kEdge, shape[dim]}};
  }
  return printed;
}

std::string detail::tensor_text(const Tensor& printed, const Shape& shape) {
  const std::string values = printed.numel() == 0 ? "[]" : NestedRows(printed, shape).take(0);
  const bool is_one_line = values.find('\n') == std::string::npos;
  return text("{}{}{}{}", printed.dtype(), shape, is_one_line ? ' ' : '\n', values);
}

std::string to_string(const Tensor& tensor) {
  if (!tensor.defined()) return "undefined";
  if (tensor.device() == Device::meta)
    return detail::text("{}{} on meta", tensor.dtype(), tensor.shape());
  return detail::tensor_text(tensor.select(detail::printed_indices(tensor.shape())),
                             tensor.shape());
}

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  return out << to_string(tensor);
}

}  // namespace tessera
