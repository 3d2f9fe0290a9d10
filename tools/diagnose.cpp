// tessera-diagnose: says from a job's flight records which rank diverged where.

#include <charconv>
#include <iostream>
#include <string_view>
#include <vector>

#include "tessera/base/error.h"
#include "tessera/collectives/flight_recorder.h"
#include "tessera/collectives/stragglers.h"

namespace {

constexpr std::string_view kUsage = R"(Usage: tessera-diagnose FOLDER [--entries N | --stragglers]

Reads the flight records that a job left in FOLDER, and says which rank diverged where.
For a job on several hosts, first copy the records of all into one folder.

  --entries N   also list each rank's N latest collectives
  --stragglers  say instead which ranks the others waited for, and how long
)";

int parse_count(std::string_view given) {
  int count = -1;
  const auto [end, error] = std::from_chars(given.begin(), given.end(), count);
  if (error != std::errc() || end != given.end() || count < 0) {
    throw tessera::Error("--entries: \"" + std::string(given) + "\" is not a count such as 10");
  }
  return count;
}

int run(const std::vector<std::string_view>& arguments) {
  std::vector<std::string_view> folders;
  tessera::DiagnoseOptions options;
  bool lists_stragglers = false;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string_view argument = arguments[i];
    if (argument == "-h" || argument == "--help") {
      std::cout << kUsage;
      return 0;
    }
    if (argument == "--entries") {
      options.entries = parse_count(++i < arguments.size() ? arguments[i] : "");
    } else if (argument.starts_with("--entries=")) {
      options.entries = parse_count(argument.substr(argument.find('=') + 1));
    } else if (argument == "--stragglers") {
      lists_stragglers = true;
    } else if (argument.starts_with("-")) {
      throw tessera::Error("there is no option " + std::string(argument) + "; see --help");
    } else {
      folders.push_back(argument);
    }
  }
  if (folders.size() != 1) {
    std::cerr << kUsage;
    return 2;
  }
  const std::string folder(folders[0]);
  if (lists_stragglers && options.entries > 0) {
    throw tessera::Error("--entries cannot go with --stragglers; leave one out");
  }
  std::cout << (lists_stragglers ? to_string(tessera::find_stragglers(folder))
                                 : tessera::diagnose(folder, options));
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << "tessera-diagnose: " << error.what() << '\n';
    return 1;
  }
}
