#pragma once

#include <memory>
#include <utility>

namespace tessera::detail {

[[noreturn]] void refuse_empty_handle(const char* type);

/// The shared state of an object of the class called `type`. Using an empty one is an error, so
/// that an object that was moved from cannot crash a job.
template <class T, const char* type>
class Handle : public std::shared_ptr<T> {
 public:
  Handle() = default;
  template <class U>
  Handle(std::shared_ptr<U> pointer) : std::shared_ptr<T>(std::move(pointer)) {}

  T* operator->() const {
    if (this->get() == nullptr) [[unlikely]] {
      refuse_empty_handle(type);
    }
    return this->get();
  }
  T& operator*() const { return *operator->(); }
};

/// For a `static_assert` that fails only when its template is used.
template <class>
constexpr bool kNever = false;

}  // namespace tessera::detail
