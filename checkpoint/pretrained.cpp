#include "tessera/checkpoint/pretrained.h"

#include <algorithm>

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/coverage.h"
#include "tessera/checkpoint/detail/name_matcher.h"
#include "tessera/dtensor/detail/tensor_state.h"
#include "tessera/nn/detail/parameter_state.h"
#include "tessera/tensor/detail/region.h"

namespace tessera {
namespace {

using detail::fail;

constexpr std::string_view kRemedy =
    "do the weights and the config belong together? To load a part, pass PartialLoadOptions";

struct Source {
  nn::Parameter parameter;
  std::string name;
  /// Some files hold a tied weight under each of its names.
  std::vector<std::string> stored = {};
  bool may_be_missing = false;
  /// In place of `stored`, under their names in the files.
  std::vector<PretrainedOptions::Part> parts = {};

  bool is_found() const { return !stored.empty() || !parts.empty(); }
};

std::string without_prefix(const std::string& name, const std::string& prefix) {
  return name.starts_with(prefix) ? name.substr(prefix.size()) : name;
}

void check_type(const SafetensorsReader& files, const std::string& stored, const Shape& shape) {
  const TensorInfo info = files.info(stored);
  if (info.shape != shape) {
    fail(
        "{}: the tensor \"{}\" has the shape {}, but the model needs {}; do the weights and the "
        "config belong together?",
        files.file_of(stored), stored, info.shape, shape);
  }
  if (!is_floating(info.dtype)) {
    fail(
        "{}: the tensor \"{}\" is {}; weights must be floating, so use a model that is not "
        "quantised",
        files.file_of(stored), stored, info.dtype);
  }
}

/// All of the parameter's parts, or none if the files have none.
std::vector<PretrainedOptions::Part> find_parts(const nn::NamedParameter& named,
                                                const SafetensorsReader& files,
                                                const PretrainedOptions& options,
                                                detail::NameMatcher& matcher) {
  std::vector<PretrainedOptions::Part> found;
  std::string missing;
  const Shape& shape = named.parameter.shape();
  uint64_t weight = 0;
  for (const auto& [name, place] : options.parts_of(named)) {
    detail::check_selection("load_pretrained", place, shape);
    weight = (weight + detail::selection_weight(place)) % detail::kWeightModulus;
    const auto stored = matcher.take(name, without_prefix(name, options.optional_prefix)).stored;
    if (!stored) {
      missing = name;
      continue;
    }
    Shape wanted = shape_of(place);
    while (wanted.size() > files.info(*stored).shape.size() && wanted[0] == 1) wanted.erase(0);
    check_type(files, *stored, wanted);
    found.push_back({*stored, place});
  }
  if (found.empty()) return found;
  if (!missing.empty()) {
    fail("{}: the tensor \"{}\" is missing, which is a part of \"{}\"; {}",
         files.file_of(found[0].name), missing, named.name, kRemedy);
  }
  if (weight != detail::selection_weight(select_all(shape))) {
    fail("load_pretrained: the parts of \"{}\" do not give each element of {} once; mend parts_of",
         named.name, shape);
  }
  return found;
}

std::vector<Source> find_sources(const nn::Module& module, const SafetensorsReader& files,
                                 const PretrainedOptions& options, const PartialLoadOptions& part,
                                 SkippedNames& skipped) {
  const std::vector<std::string> names = files.names();
  const std::string where = names.empty() ? "load_pretrained" : files.file_of(names.back());
  detail::NameMatcher matcher(where, part, names);
  std::vector<Source> sources;
  std::map<const detail::ParameterState*, size_t> places;
  for (const nn::NamedParameter& named : module.named_parameters()) {
    const auto [place, is_new] =
        places.emplace(detail::ParameterState::of(named.parameter).get(), sources.size());
    if (is_new) sources.push_back({named.parameter, named.name});
    Source& source = sources[place->second];
    const auto match =
        matcher.take(named.name, without_prefix(named.name, options.optional_prefix));
    source.may_be_missing |= match.may_be_missing || place->first->is_adapter;
    if (!match.stored) {
      if (options.parts_of && !source.is_found() && !matcher.is_ignored(named.name))
        source.parts = find_parts(named, files, options, matcher);
      continue;
    }
    check_type(files, *match.stored, named.parameter.shape());
    source.stored.push_back(*match.stored);
  }
  for (const Source& source : sources) {
    if (source.is_found()) continue;
    if (!source.may_be_missing) {
      fail("{}: the tensor \"{}\" is missing; {}", where, source.name, kRemedy);
    }
    skipped.missing.push_back(source.name);
  }
  std::ranges::sort(skipped.missing);
  for (const auto& [stored, is_allowed] : matcher.unused()) {
    const auto fits = [&, name = matcher.stripped(stored)](const std::string& pattern) {
      return nn::matches(pattern, name) ||
             nn::matches(without_prefix(pattern, options.optional_prefix), name);
    };
    if (!is_allowed && std::ranges::none_of(options.ignored, fits)) {
      fail("{}: the model has no place for the tensor \"{}\"; {}", files.file_of(stored), stored,
           kRemedy);
    }
    skipped.unused.push_back(stored);
  }
  matcher.check_effect(skipped);
  return sources;
}

Tensor read_from_parts(const SafetensorsReader& files, const Source& source, const Selection& held,
                       DType dtype) {
  Tensor shard = Tensor::empty(shape_of(held), dtype);
  for (const auto& [name, place] : source.parts) {
    const Selection in_shard = positions_of(held, place);
    if (numel(shape_of(in_shard)) == 0) continue;
    Selection in_file = positions_of(place, held);
    in_file.erase(in_file.begin(), in_file.end() - files.info(name).shape.size());
    shard.write(in_shard, files.read(name, in_file).to(dtype).reshape(shape_of(in_shard)));
  }
  return shard;
}

Tensor read_shard(const SafetensorsReader& files, const Source& source, const Selection& part,
                  DType dtype) {
  if (source.stored.empty()) return read_from_parts(files, source, part, dtype);
  Tensor shard = files.read(source.stored[0], part).to(dtype);
  for (size_t i = 1; i < source.stored.size(); ++i) {
    if (identical(files.read(source.stored[i], part).to(dtype), shard)) continue;
    fail(
        "{}: the tensors \"{}\" and \"{}\" differ, but the model ties them; untie them in its "
        "config",
        files.file_of(source.stored[i]), source.stored[0], source.stored[i]);
  }
  return shard;
}

}  // namespace

void load_pretrained(const nn::Module& module, const DeviceMesh& mesh,
                     const SafetensorsReader& files, const PretrainedOptions& options) {
  load_pretrained(module, mesh, files, options, {});
}

SkippedNames load_pretrained(const nn::Module& module, const DeviceMesh& mesh,
                             const SafetensorsReader& files, const PretrainedOptions& options,
                             const PartialLoadOptions& part) {
  if (!is_floating(options.dtype)) {
    fail("load_pretrained: parameters need a floating dtype, not {}", options.dtype);
  }
  SkippedNames skipped;
  for (const Source& source : find_sources(module, files, options, part, skipped)) {
    const nn::Parameter& parameter = source.parameter;
    parameter.place_by_default(mesh);
    if (!source.is_found()) {
      detail::initialize_skipped(parameter, options.dtype);
      continue;
    }
    const DeviceMesh& own = parameter.mesh();
    const Layout layout = Layout(parameter.shape(), own.shape(), parameter.placements()).reduced();
    const Device device = detail::shard_device(own);
    const Tensor shard =
        device == Device::meta
            ? Tensor::empty(detail::shard_shape(own, layout), options.dtype, device)
            : read_shard(files, source, layout.indices(own.coordinate()), options.dtype).to(device);
    parameter.set_value(detail::wrap(shard, own, layout));
  }
  return skipped;
}

}  // namespace tessera
