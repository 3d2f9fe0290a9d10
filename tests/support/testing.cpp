#include "tests/support/testing.h"

#include <cmath>
#include <limits>
#include <numeric>

namespace tessera::testing {

std::string missing_words(Callback<> call, std::initializer_list<std::string_view> words) {
  try {
    call();
  } catch (const Error& error) {
    const std::string message = error.what();
    for (const std::string_view word : words) {
      if (message.find(word) == std::string::npos) {
        return "\"" + std::string(word) + "\" is not in: " + message;
      }
    }
    return {};
  }
  return "no error was thrown";
}

double distance(const Tensor& a, const Tensor& b) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (a.shape() != b.shape()) return kInfinity;
  const std::vector<double> left = a.to_vector<double>();
  const std::vector<double> right = b.to_vector<double>();
  double largest = 0;
  for (size_t i = 0; i < left.size(); ++i) {
    if (std::isnan(left[i]) != std::isnan(right[i])) return kInfinity;
    if (left[i] != right[i] && !std::isnan(left[i])) {
      largest = std::max(largest, std::abs(left[i] - right[i]));
    }
  }
  return largest;
}

Tensor iota(const Shape& shape, DType dtype) {
  std::vector<int64_t> values(numel(shape));
  std::iota(values.begin(), values.end(), 0);
  return Tensor::from(values, shape).to(dtype);
}

}  // namespace tessera::testing
