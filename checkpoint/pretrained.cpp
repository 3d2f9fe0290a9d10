#include "tessera/checkpoint/pretrained.h"

#include <set>

#include "tessera/base/detail/format.h"
#include "tessera/dtensor/detail/tensor_state.h"

namespace tessera {
namespace {

using detail::fail;

struct Source {
  nn::Parameter parameter;
  std::string name;
  /// Some files hold a tied weight under each of its names.
  std::vector<std::string> stored;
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

std::vector<Source> find_sources(const nn::Module& module, const SafetensorsReader& files,
                                 const PretrainedOptions& options) {
  const std::vector<std::string> names = files.names();
  std::set<std::string> unused(names.begin(), names.end());
  std::vector<Source> sources;
  for (const nn::NamedParameter& named : module.named_parameters()) {
    auto source = std::find_if(sources.begin(), sources.end(), [&](const Source& known) {
      return known.parameter == named.parameter;
    });
    if (source == sources.end()) source = sources.insert(source, {named.parameter, named.name, {}});
    const std::string stored = files.contains(named.name)
                                   ? named.name
                                   : without_prefix(named.name, options.optional_prefix);
    if (!files.contains(stored)) continue;
    check_type(files, stored, named.parameter.shape());
    unused.erase(stored);
    source->stored.push_back(stored);
  }
  for (const Source& source : sources) {
    if (!source.stored.empty()) continue;
    fail("{}: the tensor \"{}\" is missing; do the weights and the config belong together?",
         names.empty() ? "load_pretrained" : files.file_of(names.back()), source.name);
  }
  for (const std::string& stored : unused) {
    const auto fits = [&](const std::string& pattern) {
      return nn::matches(pattern, stored) ||
             nn::matches(without_prefix(pattern, options.optional_prefix), stored);
    };
    if (std::any_of(options.ignored.begin(), options.ignored.end(), fits)) continue;
    fail(
        "{}: the model has no place for the tensor \"{}\"; do the weights and the config belong "
        "together?",
        files.file_of(stored), stored);
  }
  return sources;
}

Tensor read_shard(const SafetensorsReader& files, const Source& source, const Selection& part,
                  DType dtype) {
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
  if (!is_floating(options.dtype)) {
    fail("load_pretrained: parameters need a floating dtype, not {}", options.dtype);
  }
  for (const Source& source : find_sources(module, files, options)) {
    const nn::Parameter& parameter = source.parameter;
    parameter.place_by_default(mesh);
    const DeviceMesh& own = parameter.mesh();
    const Layout layout = Layout(parameter.shape(), own.shape(), parameter.placements()).reduced();
    const Device device = detail::shard_device(own);
    const Tensor shard =
        device == Device::meta
            ? Tensor::empty(detail::shard_shape(own, layout), options.dtype, device)
            : read_shard(files, source, layout.indices(own.coordinate()), options.dtype).to(device);
    parameter.set_value(detail::wrap(shard, own, layout));
  }
}

}  // namespace tessera
