#pragma once

#include <string>

namespace tessera::detail::cuda {

/// One of NVIDIA's shared libraries, loaded on first use and never unloaded. cuBLAS and NCCL take
/// 150 MB at start-up if they are linked, which a run on the CPU should not pay.
class Library {
 public:
  /// Takes the copy that the process already has, known by the function `sign`. Else it loads
  /// `file` from the loader's path or, failing that, from the `folder` in which the build found it.
  Library(const std::string& file, const std::string& folder, const char* sign);

  bool loaded() const { return why_not_.empty(); }

  template <class Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(address_of(name));
  }

  /// Null where `find` would throw.
  template <class Function>
  Function* find_if_present(const char* name) const {
    return reinterpret_cast<Function*>(address_if_present(name));
  }

 private:
  void* address_of(const char* name) const;
  void* address_if_present(const char* name) const;

  std::string file_;
  void* handle_ = nullptr;
  std::string why_not_;
};

/// A member that points to `function` in `library`, with the type that NVIDIA's header declares.
// NOLINTBEGIN(bugprone-macro-parentheses): it declares a name.
#define TESSERA_IMPORT(member, function) \
  decltype(function)* member = library.find<decltype(function)>(#function)
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace tessera::detail::cuda
