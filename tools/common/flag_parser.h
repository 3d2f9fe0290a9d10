#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tessera/tensor/device.h"

namespace tessera::tools {

enum class Presence { optional, required };

/// A program's flags. It keeps CLI11, which is slow to compile, to one source file. The variables
/// must outlive it, and a name without dashes is a positional argument.
class FlagParser {
 public:
  explicit FlagParser(const std::string& description, const std::string& footer = {});
  ~FlagParser();

  /// Adds a flag without a value, which may not be given together with `excluded`.
  void add_switch(const std::string& name, bool& value, const std::string& help,
                  const std::string& excluded = {});
  /// The help shows `value` as the default.
  void add_text(const std::string& name, std::string& value, const std::string& help,
                Presence presence = Presence::optional);
  /// Adds an argument for any number of `choices`.
  void add_choices(const std::string& name, std::vector<std::string>& values,
                   const std::string& help, const std::vector<std::string>& choices);
  /// Adds a flag for a decimal number from `least` to `most`. The help shows `value` as the default
  /// if it is in that range.
  void add_number(const std::string& name, int64_t& value, const std::string& help, int64_t least,
                  int64_t most);
  /// Adds a flag for a real number. An empty one, as from an unset shell variable, is refused.
  void add_real(const std::string& name, double& value, const std::string& help);
  /// Adds a flag for a file. An empty path, as from an unset shell variable, is refused.
  void add_path(const std::string& name, std::string& path, const std::string& help);
  /// The same where the flag may stand alone, which leaves `path` empty.
  void add_optional_path(const std::string& name, std::string& path, const std::string& help);
  /// The same for one or more files.
  void add_paths(const std::string& name, std::vector<std::string>& paths, const std::string& help);
  /// Adds `--device`, for cpu or cuda.
  void add_device(Device& device);

  /// Sets the variables, or gives the help if that is asked for. A mistake throws an Error.
  std::optional<std::string> parse(int argc, char** argv);
  bool was_given(const std::string& name) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tessera::tools
