#include <cstdio>

#include "tessera/collectives/nccl/transport.h"

namespace tessera::detail {

std::unique_ptr<NcclTransport> make_nccl_transport(Backend& /*host*/,
                                                   const NcclSettings& /*settings*/) {
  std::fputs(
      "tessera: warning: this build has no NCCL, so data between GPUs passes through the host; "
      "build it "
      "with NCCL, or set TESSERA_USE_NCCL=0 if that is meant\n",
      stderr);
  return nullptr;
}

}  // namespace tessera::detail
