#pragma once

#include <nccl.h>

#include "tessera/tensor/cuda/library.h"

namespace tessera::detail {

struct Nccl {
  cuda::Library library;
  TESSERA_IMPORT(version, ncclGetVersion);
  TESSERA_IMPORT(unique_id, ncclGetUniqueId);
  TESSERA_IMPORT(init, ncclCommInitRankConfig);
  TESSERA_IMPORT(finalize, ncclCommFinalize);
  TESSERA_IMPORT(destroy, ncclCommDestroy);
  TESSERA_IMPORT(abort, ncclCommAbort);
  TESSERA_IMPORT(state, ncclCommGetAsyncError);
  TESSERA_IMPORT(error_text, ncclGetErrorString);
  TESSERA_IMPORT(last_error, ncclGetLastError);
  TESSERA_IMPORT(group_start, ncclGroupStart);
  TESSERA_IMPORT(group_end, ncclGroupEnd);
  TESSERA_IMPORT(send, ncclSend);
  TESSERA_IMPORT(receive, ncclRecv);
  TESSERA_IMPORT(broadcast, ncclBroadcast);
  TESSERA_IMPORT(all_gather, ncclAllGather);
  TESSERA_IMPORT(all_reduce, ncclAllReduce);
  TESSERA_IMPORT(reduce_scatter, ncclReduceScatter);
};

/// Throws if it cannot be loaded.
const Nccl& nccl();

/// Whether NCCL launches the kernels of all communicators in the order of the calls, which is its
/// condition for running them side by side.
bool nccl_keeps_launch_order();

}  // namespace tessera::detail
