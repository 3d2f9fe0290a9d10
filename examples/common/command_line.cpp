#include "examples/common/command_line.h"

#include <cerrno>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include <CLI/CLI.hpp>
#include <fmt/core.h>

namespace tessera::examples {

// CLI11's own numbers would read 010 as eight.
void add_number(CLI::App& flags, const std::string& name, int64_t& value, const std::string& help,
                int64_t least, int64_t most) {
  const auto read = [=, &value](const std::string& text) {
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || end != text.data() + text.size() || value < least || value > most) {
      throw Error(fmt::format("{} is \"{}\"; it must be a whole number from {} to {}", name, text,
                              least, most));
    }
  };
  flags.add_option_function<std::string>(name, read, help)
      ->type_name("N")
      ->default_str(value >= least ? std::to_string(value) : "");
}

// CLI11's own would read an empty text as zero.
void add_real(CLI::App& flags, const std::string& name, double& value, const std::string& help) {
  const auto read = [name, &value](const std::string& text) {
    char* end = nullptr;
    errno = 0;
    value = std::strtod(text.c_str(), &end);
    if (text.empty() || *end != '\0' || (errno == ERANGE && value == 0)) {
      throw Error(fmt::format("{} is \"{}\"; it must be a number such as 0.1 or 3e-4", name, text));
    }
  };
  flags.add_option_function<std::string>(name, read, help)
      ->type_name("X")
      ->default_str(fmt::format("{}", value));
}

void add_path(CLI::App& flags, const std::string& name, std::string& path,
              const std::string& help) {
  const auto read = [name, &path](const std::string& text) {
    if (text.empty()) throw Error(name + " is empty; give it a file's path, or leave it out");
    path = text;
  };
  flags.add_option_function<std::string>(name, read, help)->type_name("FILE");
}

void add_device(CLI::App& flags, Device& device) {
  const auto read = [&device](const std::string& text) {
    if (text != "cpu" && text != "cuda") {
      throw Error(fmt::format("--device is \"{}\"; it must be cpu or cuda", text));
    }
    device = parse_device(text);
  };
  flags
      .add_option_function<std::string>("--device", read,
                                        "Where to compute: cpu, or cuda for a GPU on each rank")
      ->type_name("DEVICE")
      ->default_str("cpu");
}

int run_with_flags(CLI::App& flags, int argc, char** argv,
                   const std::function<int()>& simulated_ranks,
                   const std::function<void(World&)>& program) {
  std::string mistake;
  int ranks = 1;
  try {
    flags.parse(argc, argv);
    ranks = simulated_ranks();
  } catch (const CLI::Success& help) {
    const std::optional<Launcher> launcher = find_launcher();
    return launcher && launcher->rank != 0 ? 0 : flags.exit(help);
  } catch (const CLI::ParseError& error) {
    mistake = std::string(error.what()) + "; see --help";
  } catch (const Error& error) {
    mistake = error.what();
  }
  // Thrown inside the job, a mistake ends all ranks as any other error does.
  const auto checked = [&](World& world) {
    if (!mistake.empty()) throw Error(mistake);
    program(world);
  };
  return launch(argc, argv, checked,
                {.simulated_ranks = ranks, .simulation = {.schedule = Schedule::parallel}});
}

void print_now(const std::string& text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw Error(std::string("the standard output: ") + std::strerror(errno));
  }
}

}  // namespace tessera::examples
