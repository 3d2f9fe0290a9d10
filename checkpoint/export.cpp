#include <filesystem>
#include <optional>

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/agreement.h"
#include "tessera/checkpoint/detail/atomic_file.h"
#include "tessera/checkpoint/detail/entries.h"
#include "tessera/checkpoint/detail/folder.h"
#include "tessera/checkpoint/detail/replicas.h"
#include "tessera/checkpoint/detail/safetensors_header.h"
#include "tessera/dtensor/detail/tensor_state.h"
#include "tessera/mesh/detail/common_mesh.h"

namespace tessera {
namespace {

using namespace detail;

constexpr std::string_view kExportName = "export_safetensors";

/// `x` on a mesh that is the same on all ranks, with the other slices as replicas.
DTensor across_slices(const DTensor& x) {
  const DeviceMesh all = with_other_slices(x.mesh());
  return wrap(state_of(x).shard, all, lift(x.layout(), x.mesh(), all));
}

}  // namespace

void export_safetensors(const World& world, const std::string& path, const nn::Module& module) {
  if (world.is_dry_run()) return;
  std::optional<Entries> entries;
  on_every_rank(world, [&] {
    if (path.empty()) fail("{}: the path is empty", kExportName);
    CheckpointState state;
    state.add("", module);
    entries.emplace(kExportName, state, Purpose::save);
  });
  require_same(world, kExportName, entries->describe());
  reduce_and_compare(world, *entries);

  // Stand-ins that take no memory let the header be written before any tensor is gathered.
  std::map<std::string, Tensor> outlines;
  std::map<const Tensor*, DTensor> sources;
  std::vector<std::string> lines;
  SafetensorsPlan plan;
  std::optional<AtomicFile> file;
  on_every_rank(world, [&] {
    for (const auto& [name, entry] : entries->tensors) {
      const DTensor x = across_slices(entry.tensor);
      outlines[name] = Tensor::zeros({}, x.dtype()).expand(x.shape());
      sources[&outlines[name]] = x;
      lines.push_back(text("the tensor '{}' as {} on {}", name, x.layout(), x.mesh()));
    }
    plan = plan_safetensors(path, outlines);
    if (world.rank() == 0) file.emplace(path).write(plan.prefix.data(), std::ssize(plan.prefix));
  });
  require_same(world, kExportName, lines);

  for (const Tensor* outline : plan.data) {
    const DTensor& x = sources.at(outline);
    const DeviceMesh writer(world, {1}, {.ranks = {0}, .device = x.mesh().device()});
    const DTensor whole = x.redistribute(writer, {Replicate()});
    on_every_rank(world, [&] {
      if (!file) return;
      const Tensor dense = whole.local().to(Device::cpu).contiguous();
      file->write(dense.bytes(), dense.nbytes());
    });
  }
  on_every_rank(world, [&] {
    if (!file) return;
    file->commit();
    sync_folder(std::filesystem::absolute(path).parent_path().string());
  });
}

}  // namespace tessera
