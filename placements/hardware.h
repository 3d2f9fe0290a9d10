#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tessera/placements/cost_model.h"
#include "tessera/tensor/device.h"

namespace tessera {

/// A cluster, as the engine prices plans and a dry run estimates times. All figures are for one
/// rank, in bytes and seconds.
struct Hardware {
  std::string name;
  Device device = Device::cpu;
  int ranks_per_host = 1;
  int64_t memory_bytes = 0;
  double memory_bandwidth = 0;
  /// Of matrix products, at the peak.
  double half_flops = 0;
  double float32_flops = 0;
  double float64_flops = 0;
  /// The share of every peak rate that is reached.
  double efficiency = 1;
  /// The least that a kernel takes.
  double kernel_latency = 0;
  /// A latency here is that of one hop.
  Link within_host = {};
  Link between_hosts = {};
  /// Factors on the efficiency: the first for matrix products, and both for attention.
  double product_rate = 1;
  double attention_rate = 1;
};

/// "h100", "h200", "a100" and "cpu".
std::vector<std::string> hardware_presets();
/// A preset, or the JSON file at that path.
Hardware load_hardware(const std::string& preset_or_path);
/// As the file that `load_hardware` reads.
std::string to_json(const Hardware& hardware);

/// The prices that follow from `hardware`.
CostModel cost_model_of(const Hardware& hardware);

namespace detail {
/// What `TESSERA_HARDWARE` names, if it is set.
std::optional<Hardware> hardware_setting();
/// A number by which ranks compare that hardware. It is 0 if there is none, or none that can be
/// read.
uint64_t hardware_setting_hash();
/// Makes the calling rank plan for `hardware`, unless it has been given a cost model.
void set_own_hardware(const Hardware& hardware);
/// That hardware, or else what `TESSERA_HARDWARE` names, if anything.
const std::optional<Hardware>& own_hardware();
/// Errors start with `source`.
void check_hardware(const Hardware& hardware, const std::string& source);
}  // namespace detail

}  // namespace tessera
