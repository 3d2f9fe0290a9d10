#include "tools/train/run_outputs.h"

#include <cerrno>
#include <filesystem>

#include <fmt/core.h>
#include <unistd.h>

#include "tessera/base/error.h"
#include "tessera/checkpoint/detail/agreement.h"
#include "tessera/checkpoint/detail/folder_update.h"
#include "tessera/checkpoint/detail/older_checkpoints.h"
#include "tessera/nn/lora.h"

#include "tools/train/byte_model.h"

namespace tessera::tools {
namespace {

namespace fs = std::filesystem;

bool is_taken(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

void check_writable(const char* flag, const std::string& folder) {
  fs::path nearest = fs::absolute(folder);
  while (!is_taken(nearest) && nearest.has_relative_path()) nearest = nearest.parent_path();
  if (access((nearest / ".").c_str(), W_OK) == 0) return;
  throw Error(fmt::format("{}: {}; give {} a writable folder", folder,
                          std::generic_category().message(errno), flag));
}

std::string place_for_previous(const std::string& folder) {
  for (int number = 1;; ++number) {
    std::string path = detail::path_in(folder, fmt::format("previous-{}", number));
    if (!is_taken(path)) return path;
  }
}

}  // namespace

RunOutputs::RunOutputs(World world, const TrainFlags& flags,
                       const std::optional<models::ModelFolder>& source)
    : world_(std::move(world)), flags_(flags) {
  if (world_.rank() != 0 || world_.is_dry_run()) return;
  if (!flags.save.empty()) {
    check_writable(flags.run.empty() ? "--save" : "--run", flags.save);
    detail::refuse_foreign_index(flags.save);
  }
  if (!flags.export_adapter.empty()) {
    check_writable("--export-adapter", flags.export_adapter);
    models::check_adapter_folder(flags.export_adapter);
  }
  if (flags.export_to.empty()) return;
  check_writable("--export", flags.export_to);
  models::check_export_folder(flags.export_to);
  files_ = source ? model_files(*source) : byte_model_files(flags.llama());
}

bool RunOutputs::replaces_another_run() const {
  std::error_code ignored;
  return !flags_.save.empty() && fs::exists(detail::index_path(flags_.save), ignored) &&
         !fs::equivalent(flags_.save, flags_.resume, ignored);
}

void RunOutputs::announce() const {
  if (world_.rank() != 0 || world_.is_dry_run()) return;
  if (replaces_another_run()) {
    warn(fmt::format(
        "{0} holds another run's checkpoint, which the first save will replace and keep in {1}; to "
        "go on from it instead, use --resume {0}",
        flags_.save, place_for_previous(flags_.save)));
  }
  if (!flags_.run.empty() && flags_.resume.empty() && !detail::saves_in(flags_.run).empty()) {
    warn(fmt::format(
        "{} holds data but no index.json, as after a kill in its first save, so this run starts "
        "anew "
        "and its first save removes that data; if the index was lost, stop now and restore it",
        flags_.run));
  }
  if (!flags_.resume.empty() && flags_.save.empty()) {
    warn(fmt::format("this run will save {}; add --save {} to keep its steps",
                     flags_.export_to.empty() ? "nothing" : "no checkpoint, only the export",
                     detail::is_older_checkpoint(flags_.resume) ? "DIR" : flags_.resume));
  }
}

void RunOutputs::save(const CheckpointState& state) {
  SaveCheckpointOptions options;
  if (flags_.keep > 0) options.keep = static_cast<int>(flags_.keep);
  bool replaces = false;
  if (!std::exchange(has_saved_, true) && !world_.is_dry_run()) {
    std::string kept;
    detail::on_every_rank(world_, [&] {
      if (world_.rank() != 0 || !replaces_another_run()) return;
      kept = place_for_previous(flags_.save);
      detail::copy_checkpoint(flags_.save, kept);
      warn(fmt::format("replacing the checkpoint in {}; --resume {} goes on from the old one",
                       flags_.save, kept));
    });
    replaces = !detail::first_text(world_, kept).empty();
  }
  pending_.wait();
  pending_ = save_checkpoint_async(world_, flags_.save, state, options);
  if (!replaces) return;
  // The other run's checkpoints must not pass for earlier ones of this run.
  pending_.wait();
  detail::on_every_rank(world_, [&] {
    if (world_.rank() == 0) detail::remove_older_checkpoints(flags_.save);
  });
}

void RunOutputs::export_model(const nn::Module& model) const {
  if (!flags_.export_adapter.empty()) {
    models::export_adapter(world_, flags_.export_adapter, model,
                           fs::absolute(flags_.init).string());
  }
  if (flags_.export_to.empty()) return;
  nn::merge_lora(model);
  models::export_model(world_, flags_.export_to, model, files_);
}

}  // namespace tessera::tools
