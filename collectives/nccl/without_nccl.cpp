#include "tessera/collectives/nccl/transport.h"

namespace tessera::detail {

std::unique_ptr<NcclTransport> make_nccl_transport(Backend& /*host*/,
                                                   const NcclSettings& /*settings*/) {
  return nullptr;
}

}  // namespace tessera::detail
