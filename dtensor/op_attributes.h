#pragma once

#include <string>
#include <string_view>
#include <type_traits>

#include "tessera/base/scalar.h"
#include "tessera/dtensor/rule.h"

namespace tessera {

/// Is told an op's attributes, which are a struct with a member `describe(AttributeWriter&)`. That
/// one function gives the rule its input, the plan cache its key, and a captured graph its text.
class AttributeWriter {
 public:
  /// `text` may be null.
  AttributeWriter(Attributes& of_rule, std::string* text) : of_rule_(of_rule), text_(text) {}

  /// One that the rule sees: an integer, a bool, an enum or a list of integers. They come one after
  /// another in `Signature::attributes`.
  template <class T>
  void for_rule(std::string_view name, const T& value) {
    if constexpr (requires { value.size(); }) {
      of_rule_.append(value);
    } else {
      of_rule_.push_back(static_cast<int64_t>(value));
    }
    for_kernel(name, value);
  }

  /// One that the rule does not see: a number, a string or anything with a `to_string`.
  template <class T>
  void for_kernel(std::string_view name, const T& value) {
    if (text_ == nullptr) return;
    if constexpr (requires { to_string(value); }) {
      write(name, std::string_view(to_string(value)));
    } else if constexpr (std::is_enum_v<T>) {
      write(name, Scalar(static_cast<int64_t>(value)));
    } else {
      write(name, value);
    }
  }

 private:
  void write(std::string_view name, std::string_view value);
  void write(std::string_view name, Scalar value);

  Attributes& of_rule_;
  std::string* text_;
};

/// The attributes of an op that has none.
struct NoAttributes {
  void describe(AttributeWriter& /*writer*/) const {}
};

}  // namespace tessera
