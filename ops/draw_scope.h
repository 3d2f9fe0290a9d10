#pragma once

#include "tessera/mesh/device_mesh.h"

namespace tessera {

/// Each draw on a mesh makes a small all-reduce on the host, in case its ranks' generators have
/// drifted apart. This scope makes one when it is entered, and the draws inside it make none. They
/// give the same numbers as without it.
///
/// All ranks of `mesh` must enter it and make the same draws. Inside, seeding and drawing on a mesh
/// of other ranks are errors. Ranks that have made different numbers of draws get an error at the
/// next check: the next scope, or the next draw outside one.
class SynchronizedDraws {
 public:
  explicit SynchronizedDraws(const DeviceMesh& mesh);
  SynchronizedDraws(const SynchronizedDraws&) = delete;
  SynchronizedDraws& operator=(const SynchronizedDraws&) = delete;
  ~SynchronizedDraws();
};

}  // namespace tessera
