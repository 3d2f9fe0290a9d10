#include "tessera/placements/hardware.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include <nlohmann/json.hpp>

#include "tessera/base/detail/format.h"

namespace tessera {
namespace {

using detail::fail;
using Json = nlohmann::ordered_json;

constexpr int kVersion = 1;
constexpr size_t kMostBytes = 1 << 16;
/// A file may leave these out without naming a preset.
constexpr const char* kProductRate = "product_rate";
constexpr const char* kAttentionRate = "attention_rate";

// The GPUs' peaks are NVIDIA's for the SXM boards, dense, with one InfiniBand port each. The
// efficiency and the two rates of the H100 and the A100 are fitted to published runs, and the H200
// has the H100's. Latencies are guesses, and so is all of the CPU, which stands for one core and
// gives the default figures of CostModel.
// clang-format off
const Hardware kPresets[] = {
    {"h100", Device::cuda, 8, 80'000'000'000, 3.35e12, 989e12, 67e12, 67e12, 0.7, 4e-6,
     {3e-6, 450e9}, {8e-6, 50e9}, 0.85, 0.35},
    {"h200", Device::cuda, 8, 141'000'000'000, 4.8e12, 989e12, 67e12, 67e12, 0.7, 4e-6,
     {3e-6, 450e9}, {8e-6, 50e9}, 0.85, 0.35},
    {"a100", Device::cuda, 8, 80'000'000'000, 2.039e12, 312e12, 19.5e12, 19.5e12, 0.7, 4e-6,
     {3e-6, 300e9}, {8e-6, 25e9}, 1, 0.55},
    {"cpu", Device::cpu, 8, 16'000'000'000, 31.25e9, 62.5e9, 62.5e9, 31.25e9, 0.8, 2e-7,
     {2e-6, 6.25e9}, {2e-5, 1.25e9}},
};
// clang-format on

/// Calls `visit(key, value, lowest, highest)` for each number of the file.
template <class SomeHardware, class Visit>
void for_each_number(SomeHardware& hardware, const Visit& visit) {
  constexpr double kHuge = 1e18;
  visit("ranks_per_host", hardware.ranks_per_host, 1, 1 << 24);
  visit("memory_bytes", hardware.memory_bytes, 1, kHuge);
  visit("memory_bandwidth", hardware.memory_bandwidth, 1, kHuge);
  visit("half_flops", hardware.half_flops, 1, kHuge);
  visit("float32_flops", hardware.float32_flops, 1, kHuge);
  visit("float64_flops", hardware.float64_flops, 1, kHuge);
  visit("efficiency", hardware.efficiency, 0.001, 1);
  visit("kernel_latency", hardware.kernel_latency, 0, 1);
  visit("latency_within_host", hardware.within_host.latency, 0, 1);
  visit("bandwidth_within_host", hardware.within_host.bandwidth, 1, kHuge);
  visit("latency_between_hosts", hardware.between_hosts.latency, 0, 1);
  visit("bandwidth_between_hosts", hardware.between_hosts.bandwidth, 1, kHuge);
  visit(kProductRate, hardware.product_rate, 0.001, 10);
  visit(kAttentionRate, hardware.attention_rate, 0.001, 10);
}

const Hardware* find_preset(std::string_view name) {
  for (const Hardware& preset : kPresets) {
    if (preset.name == name) return &preset;
  }
  return nullptr;
}

Json parse_file(const std::string& path) {
  std::error_code ignored;
  std::ifstream file;
  if (!std::filesystem::is_directory(path, ignored)) file.open(path, std::ios::binary);
  if (!file.is_open()) {
    fail("{}: it is neither a file that can be read nor a preset ({})", path,
         detail::join(hardware_presets()));
  }
  std::string text(kMostBytes + 1, '\0');
  text.resize(file.read(text.data(), std::ssize(text)).gcount());
  if (text.size() > kMostBytes) fail("{}: a hardware file has at most {} bytes", path, kMostBytes);
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    fail("{}: it is saved as UTF-16; save it as UTF-8", path);
  }
  std::vector<std::string> keys;
  const auto check = [&](int depth, Json::parse_event_t event, const Json& parsed) {
    if (depth > 1) fail("{}: a hardware file is one object of numbers and strings", path);
    if (event != Json::parse_event_t::key) return true;
    const auto key = parsed.get<std::string>();
    if (std::ranges::count(keys, key) > 0) {
      fail("{}: {} stands twice; keep one", path, parsed.dump());
    }
    keys.push_back(key);
    return true;
  };
  try {
    Json json = Json::parse(text, check, true, true);
    if (!json.is_object()) fail("{}: a hardware file is one JSON object", path);
    return json;
  } catch (const Json::exception& error) {
    fail("{}: it is not JSON: {}", path, error.what());
  }
}

/// Takes the key out of `json`. Empty if it is absent.
std::string take_text(Json& json, const char* key, const std::string& path) {
  if (!json.contains(key)) return {};
  if (!json[key].is_string()) fail("{}: \"{}\" is {}, not a string", path, key, json[key].dump());
  auto text = json[key].get<std::string>();
  json.erase(key);
  return text;
}

Hardware read_file(const std::string& path) {
  Json json = parse_file(path);
  if (json.value("version", Json()) != kVersion) {
    fail("{}: \"version\" is {}, and this Tessera reads the number {}", path,
         json.contains("version") ? json["version"].dump() : "missing", kVersion);
  }
  json.erase("version");
  const std::string like = take_text(json, "like", path);
  const Hardware* base = find_preset(like);
  if (!like.empty() && base == nullptr) {
    fail("{}: \"like\" is \"{}\"; use one of {}", path, like, detail::join(hardware_presets()));
  }
  Hardware hardware = base ? *base : Hardware();
  hardware.name = take_text(json, "name", path);
  if (hardware.name.empty()) hardware.name = std::filesystem::path(path).stem().string();
  if (const std::string device = take_text(json, "device", path); !device.empty() || !base) {
    if (device != "cpu" && device != "cuda") {
      fail("{}: \"device\" is \"{}\"; it must be cpu or cuda", path, device);
    }
    hardware.device = parse_device(device);
  }
  std::vector<std::string> known = {"version", "like", "name", "device"};
  std::vector<std::string> missing;
  for_each_number(hardware, [&]<class T>(const char* key, T& value, double lowest, double highest) {
    known.emplace_back(key);
    if (!json.contains(key)) {
      if (key != std::string_view(kProductRate) && key != std::string_view(kAttentionRate))
        missing.emplace_back(key);
      return;
    }
    const double given = json[key].is_number() ? json[key].get<double>() : -1;
    if (given < lowest || given > highest || static_cast<double>(static_cast<T>(given)) != given) {
      fail("{}: \"{}\" is {}; it must be a {}number from {} to {}", path, key, json[key].dump(),
           std::is_integral_v<T> ? "whole " : "", lowest, highest);
    }
    value = static_cast<T>(given);
    json.erase(key);
  });
  if (!json.empty()) {
    fail("{}: there is no key {}; the keys are {}", path, Json(json.begin().key()).dump(),
         detail::join(known));
  }
  if (!base && !missing.empty()) {
    fail("{}: it lacks {}; add them, or \"like\" with a preset", path, detail::join(missing));
  }
  return hardware;
}

}  // namespace

std::vector<std::string> hardware_presets() {
  std::vector<std::string> names;
  for (const Hardware& preset : kPresets) names.push_back(preset.name);
  return names;
}

Hardware load_hardware(const std::string& preset_or_path) {
  const Hardware* preset = find_preset(preset_or_path);
  return preset ? *preset : read_file(preset_or_path);
}

std::string to_json(const Hardware& hardware) {
  Json json = {
      {"version", kVersion}, {"name", hardware.name}, {"device", to_string(hardware.device)}};
  for_each_number(hardware,
                  [&](const char* key, auto value, double, double) { json[key] = value; });
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

CostModel cost_model_of(const Hardware& hardware) {
  detail::check_hardware(hardware, "cost_model_of");
  const double share = hardware.efficiency;
  const auto reached = [share](const Link& link) {
    return Link{link.latency, link.bandwidth * share};
  };
  // A plain pass reads and writes one float32 for each element.
  const double elements_a_second = hardware.memory_bandwidth * share / 8;
  return {.within_host = reached(hardware.within_host),
          .between_hosts = reached(hardware.between_hosts),
          .flops = hardware.float32_flops * share * hardware.product_rate,
          .half_flops = hardware.half_flops * share * hardware.product_rate,
          .memory_bound_flops = detail::kPassWork * elements_a_second};
}

std::optional<Hardware> detail::hardware_setting() {
  const char* name = std::getenv("TESSERA_HARDWARE");
  if (name == nullptr || *name == '\0') return std::nullopt;
  try {
    return load_hardware(name);
  } catch (const Error& error) {
    fail("TESSERA_HARDWARE: {}", error.what());
  }
}

uint64_t detail::hardware_setting_hash() {
  try {
    const std::optional<Hardware> hardware = hardware_setting();
    return hardware ? std::hash<std::string>()(to_json(*hardware)) : 0;
  } catch (const Error&) {
    return 0;
  }
}

void detail::check_hardware(const Hardware& hardware, const std::string& source) {
  for_each_number(hardware, [&](const char* key, auto value, double lowest, double highest) {
    if (static_cast<double>(value) >= lowest && static_cast<double>(value) <= highest) return;
    fail("{}: the hardware's {} is {}; it must be from {} to {}", source, key, value, lowest,
         highest);
  });
}

}  // namespace tessera
