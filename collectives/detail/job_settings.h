#pragma once

#include <cstdint>
#include <string>

namespace tessera::detail {

/// The seconds that a wait may take: `TESSERA_TIMEOUT`, or ten minutes.
double timeout_seconds();

struct NcclSettings {
  bool enabled = false;
  /// Members compare each call over the host first.
  bool checks_agreement = false;
  /// NCCL may add floats, in an order of its own.
  bool sums_in_any_order = false;
};

/// The most bytes that one message carries.
struct PartLimits {
  int64_t usual;
  /// On the levels of a tree that join hosts.
  int64_t between_hosts;
};

/// What the environment says about a job.
struct JobSettings {
  /// Refuses a malformed setting, even one that this job has no use for.
  JobSettings();

  int ranks;
  double timeout;
  PartLimits piece_bytes;
  bool shared_memory;
  NcclSettings nccl;
  std::string flight_folder;
};

}  // namespace tessera::detail
