#pragma once

#include <functional>
#include <initializer_list>
#include <ostream>
#include <string>
#include <string_view>
#include <vector>

#include <doctest/doctest.h>

#include "tessera/collectives/simulate.h"

/// A test case that runs simulated, and again under mpirun wherever `on_ranks` names that size.
#define RANKS_TEST(name) TEST_CASE((name)*doctest::test_suite("ranks"))

/// Checks that `expression` throws an error whose message has each of the words.
#define CHECK_ERROR(expression, ...)                                                    \
  CHECK_EQ(tessera::testing::missing_words([&] { (void)(expression); }, {__VA_ARGS__}), \
           std::string())

namespace tessera::testing {

/// Refers to a lambda for the length of a call. The tests have over a thousand, and a std::function
/// would instantiate some thirty functions for each. Use it only as a parameter.
template <class... Args>
class Callback {
 public:
  template <class Lambda>
  Callback(const Lambda& lambda)
      : lambda_(&lambda), call_([](const void* erased, Args... args) {
          (*static_cast<const Lambda*>(erased))(args...);
        }) {}

  void operator()(Args... args) const { call_(lambda_, args...); }

 private:
  const void* lambda_;
  void (*call_)(const void*, Args...);
};

/// Runs `body` on a simulated world of each size. Under mpirun, on the real world if it has one.
void on_ranks(std::initializer_list<int> sizes, Callback<World&> body);

/// Empty if `call` throws an Error with all the words; otherwise what went wrong.
std::string missing_words(Callback<> call, std::initializer_list<std::string_view> words);

/// The largest difference between elements; infinite for other shapes or where only one is NaN.
double distance(const Tensor& a, const Tensor& b);

/// 0, 1, 2, ... in row-major order.
Tensor iota(const Shape& shape, DType dtype = DType::float32);

}  // namespace tessera::testing

template <std::integral T, int N>
struct doctest::StringMaker<tessera::SmallVector<T, N>> {
  static String convert(const tessera::SmallVector<T, N>& values) {
    return to_string(values).c_str();
  }
};

template <class T>
struct doctest::StringMaker<std::vector<T>> {
  static String convert(const std::vector<T>& values) {
    String text = "[";
    for (const T& value : values) text += String(text.size() > 1 ? ", " : "") + toString(value);
    return text + "]";
  }
};
