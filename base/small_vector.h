#pragma once

#include <algorithm>
#include <concepts>
#include <cstring>
#include <initializer_list>
#include <string>
#include <type_traits>
#include <vector>

namespace tessera {
namespace detail {
/// What a `position` outside [0, size) stands for. Unless it counts from the end, it is refused.
[[gnu::cold]] int position_from_end(int position, int size);
}  // namespace detail

/// A vector of plain values that needs no allocation for up to `N` of them.
template <class T, int N = 6>
class SmallVector {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  using value_type = T;

  SmallVector() = default;
  SmallVector(std::initializer_list<T> values) { append(values); }
  SmallVector(const std::vector<T>& values) { append(values); }
  SmallVector(const SmallVector& other) { *this = other; }
  SmallVector(SmallVector&& other) noexcept { take(other); }
  ~SmallVector() { release(); }

  SmallVector& operator=(const SmallVector& other) {
    if (this == &other) return *this;
    if (data_ == inline_ && other.data_ == other.inline_) {
      std::memcpy(inline_, other.inline_, sizeof inline_);
      size_ = other.size_;
    } else {
      size_ = 0;
      append(other);
    }
    return *this;
  }

  SmallVector& operator=(SmallVector&& other) noexcept {
    if (this != &other) {
      release();
      take(other);
    }
    return *this;
  }

  static SmallVector filled(int count, T value) {
    SmallVector made;
    made.reserve(count);
    std::fill_n(made.data_, count, value);
    made.size_ = count;
    return made;
  }

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* data() { return data_; }
  const T* data() const { return data_; }
  T* begin() { return data_; }
  T* end() { return data_ + size_; }
  const T* begin() const { return data_; }
  const T* end() const { return data_ + size_; }
  /// A negative position counts from the end, and one that does not exist is an error.
  T& operator[](int i) { return data_[checked(i)]; }
  const T& operator[](int i) const { return data_[checked(i)]; }
  const T& front() const { return (*this)[0]; }
  T& back() { return (*this)[size_ - 1]; }
  const T& back() const { return (*this)[size_ - 1]; }

  /// The position of the first `value`, or -1.
  int find(const T& value) const {
    const T* at = std::find(begin(), end(), value);
    return at == end() ? -1 : static_cast<int>(at - begin());
  }
  bool contains(const T& value) const { return find(value) >= 0; }

  /// The values at positions [first, last).
  SmallVector slice(int first, int last) const {
    SmallVector part;
    for (int i = first; i < last; ++i) part.push_back((*this)[i]);
    return part;
  }

  void push_back(T value) {
    reserve(size_ + 1);
    data_[size_++] = value;
  }
  void pop_back() { --size_; }
  void insert(int position, T value) {
    push_back(value);
    std::rotate(begin() + position, end() - 1, end());
  }
  void erase(int position) {
    std::rotate(begin() + position, begin() + position + 1, end());
    --size_;
  }
  template <class Range>
  void append(const Range& values) {
    reserve(size_ + static_cast<int>(values.size()));
    for (const auto& value : values) data_[size_++] = value;
  }

  friend bool operator==(const SmallVector& a, const SmallVector& b) {
    if (a.size_ != b.size_) return false;
    for (int i = 0; i < a.size_; ++i) {
      if (!(a.data_[i] == b.data_[i])) return false;
    }
    return true;
  }

 private:
  int checked(int i) const {
    if (static_cast<unsigned>(i) < static_cast<unsigned>(size_)) [[likely]] {
      return i;
    }
    return detail::position_from_end(i, size_);
  }

  void reserve(int capacity) {
    if (capacity > capacity_) grow(std::max(capacity, 2 * capacity_));
  }
  [[gnu::noinline]] void grow(int capacity) {
    T* larger = new T[capacity];
    std::copy_n(data_, size_, larger);
    release();
    data_ = larger;
    capacity_ = capacity;
  }
  void release() {
    if (data_ != inline_) delete[] data_;
  }
  void take(SmallVector& other) {
    std::memcpy(inline_, other.inline_, sizeof inline_);
    data_ = other.data_ == other.inline_ ? inline_ : other.data_;
    size_ = other.size_;
    capacity_ = other.capacity_;
    other.data_ = other.inline_;
    other.size_ = 0;
    other.capacity_ = N;
  }

  T inline_[N] = {};
  T* data_ = inline_;
  int size_ = 0;
  int capacity_ = N;
};

/// "[2, 3]"
template <std::integral T, int N>
std::string to_string(const SmallVector<T, N>& values) {
  std::string text = "[";
  for (int i = 0; i < values.size(); ++i) {
    if (i > 0) text += ", ";
    text += std::to_string(values[i]);
  }
  return text + "]";
}

}  // namespace tessera
