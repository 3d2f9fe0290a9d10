#include "tessera/tensor/cuda/library.h"

#include <dlfcn.h>

#include "tessera/base/detail/format.h"

namespace tessera::detail::cuda {

Library::Library(const std::string& file, const std::string& folder, const char* sign)
    : file_(file) {
  if (dlsym(RTLD_DEFAULT, sign) != nullptr) {
    handle_ = RTLD_DEFAULT;
    return;
  }
  handle_ = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle_ != nullptr) return;
  const std::string reason = dlerror();
  if (!folder.empty()) handle_ = dlopen((folder + "/" + file).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle_ == nullptr) why_not_ = reason;
}

void* Library::address_if_present(const char* name) const {
  return loaded() ? dlsym(handle_, name) : nullptr;
}

void* Library::address_of(const char* name) const {
  if (!loaded()) {
    fail("cuda: {} cannot be loaded ({}); put its folder in LD_LIBRARY_PATH", file_, why_not_);
  }
  void* address = address_if_present(name);
  if (address == nullptr) fail("cuda: {} has no {}; install a newer one", file_, name);
  return address;
}

}  // namespace tessera::detail::cuda
