#include "tessera/collectives/nccl/nccl_library.h"

#include <cstdlib>
#include <string_view>

namespace tessera::detail {
namespace {

constexpr const char* kLaunchOrder = "NCCL_LAUNCH_ORDER_IMPLICIT";

bool can_keep_launch_order(const Nccl& functions) {
  int version = 0;
  int driver = 0;
  // With an older driver each kernel would wait for the end of the one before.
  return functions.version(&version) == ncclSuccess && version >= NCCL_VERSION(2, 26, 0) &&
         cudaDriverGetVersion(&driver) == cudaSuccess && driver >= 12030;
}

}  // namespace

const Nccl& nccl() {
  // The variables are set here, before NCCL has a thread that could be reading them.
  static const Nccl& functions = []() -> const Nccl& {
    static const Nccl loaded{{"libnccl.so.2", TESSERA_NCCL_FOLDER, "ncclGetUniqueId"}};
    // Else the first message of a communicator would block its rank until the peer has called too.
    setenv("NCCL_RUNTIME_CONNECT", "0", 0);
    if (can_keep_launch_order(loaded)) setenv(kLaunchOrder, "1", 0);
    return loaded;
  }();
  return functions;
}

bool nccl_keeps_launch_order() {
  return can_keep_launch_order(nccl()) && std::string_view(std::getenv(kLaunchOrder)) != "0";
}

}  // namespace tessera::detail
