// A plan as JSON, with a line for each entry.

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/names.h"
#include "tessera/checkpoint/detail/atomic_file.h"
#include "tessera/checkpoint/detail/json.h"
#include "tessera/inspect/dry_run.h"
#include "tessera/search/detail/name_ranges.h"
#include "tessera/search/detail/plan_data.h"

namespace tessera {
namespace {

using namespace detail;
using Json = nlohmann::json;
using OrderedJson = nlohmann::ordered_json;

constexpr int kPlanVersion = 1;
constexpr std::array<std::string_view, 3> kRecomputationNames = {"none", "cheap ops", "all"};

std::string one_line(const OrderedJson& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

OrderedJson json_of(const Shape& shape) { return std::vector(shape.begin(), shape.end()); }

OrderedJson json_of(const std::vector<PlanData::Redistributions>& entries) {
  OrderedJson list = OrderedJson::array();
  for (const PlanData::Redistributions& entry : entries) {
    OrderedJson& object = list.emplace_back();
    for (const Shape& shape : entry.shapes) object["shapes"].push_back(json_of(shape));
    for (const auto& [i, placements] : entry.operands)
      object["operands"][std::to_string(i)] = to_string(placements);
    for (const auto& [i, placements] : entry.results)
      object["results"][std::to_string(i)] = to_string(placements);
  }
  return list;
}

template <class Map, class Convert>
std::string section(const Map& entries, const Convert& convert) {
  NamedTexts texts;
  for (const auto& [name, entry] : entries) texts.emplace_back(name, one_line(convert(entry)));
  std::vector<std::string> lines;
  for (const auto& [name, value] : with_ranges(std::move(texts)))
    lines.push_back(text("\n    {}: {}", one_line(name), value));
  return text("{{{}{}}}", join(lines, ","), lines.empty() ? "" : "\n  ");
}

/// Its errors say what is wrong, and `within` adds where.
class PlanReader {
 public:
  PlanData read(const Json& file) {
    if (file.value("version", Json()) != kPlanVersion) {
      fail("\"version\" is {}, and this Tessera reads plans of version {}",
           file.contains("version") ? excerpt(file["version"]) : "missing", kPlanVersion);
    }
    check_keys(file, {"version", "mesh", "parameters"},
               {"inputs", "activations", "recompute", "estimate", "why"});
    within("mesh", [&] { read_mesh(file["mesh"]); });
    read_section(file, "inputs", plan_.inputs, &PlanReader::placements_in);
    read_section(file, "parameters", plan_.parameters, &PlanReader::parameter_in);
    read_section(file, "activations", plan_.activations, &PlanReader::redistributions_in);
    read_section(file, "recompute", plan_.recomputed, &PlanReader::recomputation_in);
    for (const auto& [name, entries] : plan_.activations) {
      if (name.find('/') == std::string::npos)
        fail("activations: {} names no op; write it as \"up.weight/matmul\"", excerpt(name));
    }
    within("estimate", [&] { read_estimate(file.value("estimate", Json::object())); });
    within("why", [&] {
      for (const Json& line : list_in(file.value("why", Json::array())))
        plan_.reasons.push_back(string_in(line));
    });
    return plan_;
  }

  static void within(const std::string& place, const std::function<void()>& read) {
    try {
      read();
    } catch (const Error& error) {
      fail("{}: {}", place, error.what());
    }
  }

 private:
  static void check_keys(const Json& object, const std::vector<std::string>& needed,
                         std::vector<std::string> others) {
    others.insert(others.begin(), needed.begin(), needed.end());
    for (const auto& [key, value] : object_in(object).items()) {
      if (std::ranges::count(others, key) == 0)
        fail("there is no key {}; the keys are {}", excerpt(key), join(others));
    }
    for (const std::string& key : needed) {
      if (!object.contains(key)) fail("\"{}\" is missing", key);
    }
  }

  static const Json& object_in(const Json& value) {
    if (!value.is_object()) fail("{} is not an object", excerpt(value));
    return value;
  }

  static std::vector<Json> list_in(const Json& value) {
    if (!value.is_array()) fail("{} is not a list", excerpt(value));
    return value;
  }

  static std::string string_in(const Json& value) {
    if (!value.is_string()) fail("{} is not a string", excerpt(value));
    return value;
  }

  static double amount_in(const Json& value) {
    if (!value.is_number() || value < 0 || value > 9e18)
      fail("{} is not a number from 0 to 9e18", excerpt(value));
    return value;
  }

  static Shape shape_in(const Json& value) {
    Shape shape;
    for (const Json& extent : list_in(value)) {
      if (!extent.is_number_unsigned() || extent > 9e18) fail("{} is not a shape", excerpt(value));
      shape.push_back(extent);
    }
    check_shape("shape", shape);
    return shape;
  }

  void read_mesh(const Json& value) {
    plan_.mesh = parse_mesh_dims(string_in(value));
    double ranks = 1;
    for (const MeshDim& dim : plan_.mesh) {
      ranks *= static_cast<double>(dim.size);
      if (dim.size < 1 || ranks > kMaxDryRunRanks || std::ssize(plan_.mesh) > kMaxMeshDims ||
          std::ranges::count(plan_.mesh, dim.name, &MeshDim::name) > 1 || dim.name.empty()) {
        fail("{} needs a name of its own and a size for each of up to {} dims, and up to {} ranks",
             excerpt(value), kMaxMeshDims, kMaxDryRunRanks);
      }
    }
  }

  void read_estimate(const Json& value) {
    check_keys(value, {}, {"hardware", "step_seconds", "peak_bytes"});
    plan_.hardware = string_in(value.value("hardware", Json("")));
    plan_.step_seconds = amount_in(value.value("step_seconds", Json(0)));
    plan_.peak_bytes = static_cast<int64_t>(amount_in(value.value("peak_bytes", Json(0))));
  }

  template <class Entry>
  void read_section(const Json& file, const std::string& key, std::map<std::string, Entry>& entries,
                    Entry (PlanReader::*entry_in)(const Json&) const) {
    if (!file.contains(key)) return;
    within(key, [&] {
      for (const auto& item : object_in(file[key]).items()) {
        within(excerpt(item.key()), [&] {
          const Entry entry = (this->*entry_in)(item.value());
          for (const std::string& name : without_ranges(item.key(), names_left_)) {
            if (!entries.emplace(name, entry).second)
              fail("{} has another entry too; keep one", excerpt(name));
            --names_left_;
          }
        });
      }
    });
  }

  Placements placements_in(const Json& value) const {
    Placements placements = parse_placements(string_in(value));
    if (placements.size() != plan_.mesh.size())
      fail("{} needs a placement for each dim of {}", excerpt(value), plan_.mesh_text());
    return placements;
  }

  MeshDimSet replicated_dims_in(const Json& value, const Placements& placements) const {
    MeshDimSet dims;
    for (const Json& name : list_in(value)) {
      const auto dim =
          std::ranges::find(plan_.mesh, string_in(name), &MeshDim::name) - plan_.mesh.begin();
      if (dim == std::ssize(plan_.mesh) || !placements[dim].is_replicate())
        fail("{} is no dim of {} along which it is replicated", excerpt(name), plan_.mesh_text());
      if (plan_.mesh[dim].size > 1) dims |= MeshDimSet::of(static_cast<int>(dim));
    }
    return dims;
  }

  PlanData::Parameter parameter_in(const Json& value) const {
    check_keys(value, {"shape", "placements"}, {"fully_shard", "shard_optimizer"});
    PlanData::Parameter parameter{shape_in(value["shape"]), placements_in(value["placements"])};
    if (!Layout(parameter.shape, plan_.mesh_shape(), parameter.placements, "placements")
             .pending()
             .empty())
      fail("a parameter cannot be Partial");
    for (Placement& placement : parameter.placements) {
      if (!placement.shard()) continue;
      Shard shard = *placement.shard();
      shard.dim = wrap_dim("placements", shard.dim, parameter.shape.size());
      placement = shard;
    }
    parameter.fully_sharded =
        replicated_dims_in(value.value("fully_shard", Json::array()), parameter.placements);
    parameter.optimizer_sharded =
        replicated_dims_in(value.value("shard_optimizer", Json::array()), parameter.placements);
    if (!(parameter.fully_sharded & parameter.optimizer_sharded).empty())
      fail("fully_shard and shard_optimizer have a dim in common; keep it in one");
    return parameter;
  }

  std::map<int, Placements> by_position_in(const Json& value) const {
    std::map<int, Placements> placements;
    for (const auto& [key, entry] : object_in(value).items()) {
      if (!is_number_part(key) || key.size() > 6)
        fail("{} is no position, such as \"0\"", excerpt(key));
      placements[std::stoi(key)] = placements_in(entry);
    }
    return placements;
  }

  std::vector<PlanData::Redistributions> redistributions_in(const Json& value) const {
    std::vector<PlanData::Redistributions> entries;
    for (const Json& object : list_in(value)) {
      check_keys(object, {"shapes"}, {"operands", "results"});
      PlanData::Redistributions& entry = entries.emplace_back();
      for (const Json& shape : list_in(object["shapes"])) entry.shapes.push_back(shape_in(shape));
      entry.operands = by_position_in(object.value("operands", Json::object()));
      entry.results = by_position_in(object.value("results", Json::object()));
      for (const auto& [i, placements] : entry.operands) {
        if (i >= std::ssize(entry.shapes)) fail("there is no operand {} among its shapes", i);
        (void)Layout(entry.shapes[i], plan_.mesh_shape(), placements, text("operand {}", i));
      }
    }
    return entries;
  }

  // NOLINTNEXTLINE(readability-convert-member-functions-to-static): read_section takes a member.
  Recomputation recomputation_in(const Json& value) const {
    return parse_name<Recomputation>("recomputation", string_in(value), kRecomputationNames);
  }

  PlanData plan_;
  int64_t names_left_ = kMostPlanNames;
};

PlanData plan_in(const Json& file, const std::string& source) {
  PlanData plan;
  PlanReader::within(source, [&] { plan = PlanReader().read(file); });
  plan.source = source;
  return plan;
}

}  // namespace

std::string_view detail::to_string(Recomputation recomputation) {
  return kRecomputationNames.at(static_cast<size_t>(recomputation));
}

PlanData detail::parse_plan(std::string_view json, const std::string& source) {
  return plan_in(parse_json_object(json, source, "the plan", RepeatedKeys::refuse), source);
}

std::string search::to_json(const Plan& plan) {
  const PlanData& data = PlanData::of(plan);
  const auto parameter = [&](const PlanData::Parameter& own) {
    OrderedJson object = {{"shape", json_of(own.shape)},
                          {"placements", tessera::to_string(own.placements)}};
    if (!own.fully_sharded.empty()) object["fully_shard"] = data.names_of(own.fully_sharded);
    if (!own.optimizer_sharded.empty())
      object["shard_optimizer"] = data.names_of(own.optimizer_sharded);
    return object;
  };
  std::vector<std::string> reasons;
  reasons.reserve(data.reasons.size());
  for (const std::string& reason : data.reasons) reasons.push_back("\n    " + one_line(reason));
  return text(
      "{{\n  \"version\": {},\n  \"mesh\": {},\n  \"inputs\": {},\n  \"parameters\": {},\n  "
      "\"activations\": {},\n  \"recompute\": {},\n  \"estimate\": {},\n  \"why\": [{}\n  ]\n}}\n",
      kPlanVersion, one_line(data.mesh_text()),
      section(data.inputs, [](const Placements& own) { return tessera::to_string(own); }),
      section(data.parameters, parameter),
      section(data.activations, [](const auto& entries) { return json_of(entries); }),
      section(data.recomputed, [](Recomputation own) { return detail::to_string(own); }),
      one_line({{"hardware", data.hardware},
                {"step_seconds", data.step_seconds},
                {"peak_bytes", data.peak_bytes}}),
      join(reasons, ","));
}

void search::save_plan(const Plan& plan, const std::string& path) {
  write_atomically(path, to_json(plan));
}

search::Plan search::load_plan(const std::string& path) {
  return PlanData::wrap(plan_in(read_json_object(path, RepeatedKeys::refuse), path));
}

}  // namespace tessera
