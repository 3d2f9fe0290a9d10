#include "tools/common/flag_parser.h"

#include <cerrno>
#include <charconv>
#include <cstdlib>

#include <CLI/CLI.hpp>
#include <fmt/core.h>

#include "tessera/base/error.h"

namespace tessera::tools {

struct FlagParser::State {
  CLI::App app;
};

FlagParser::FlagParser(const std::string& description, const std::string& footer)
    : state_(std::make_unique<State>()) {
  state_->app.description(description)->footer(footer);
}

FlagParser::~FlagParser() = default;

void FlagParser::add_switch(const std::string& name, bool& value, const std::string& help,
                            const std::string& excluded) {
  CLI::Option* option = state_->app.add_flag(name, value, help);
  if (!excluded.empty()) option->excludes(excluded);
}

void FlagParser::add_text(const std::string& name, std::string& value, const std::string& help,
                          Presence presence) {
  state_->app.add_option(name, value, help)
      ->capture_default_str()
      ->required(presence == Presence::required);
}

void FlagParser::add_choices(const std::string& name, std::vector<std::string>& values,
                             const std::string& help, const std::vector<std::string>& choices) {
  state_->app.add_option(name, values, help)->check(CLI::IsMember(choices).description(""));
}

// CLI11's own numbers would read 010 as eight.
void FlagParser::add_number(const std::string& name, int64_t& value, const std::string& help,
                            int64_t least, int64_t most) {
  const auto read = [=, &value](const std::string& text) {
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || end != text.data() + text.size() || value < least || value > most) {
      throw Error(fmt::format("{} is \"{}\"; it must be a whole number from {} to {}", name, text,
                              least, most));
    }
  };
  state_->app.add_option_function<std::string>(name, read, help)
      ->type_name("N")
      ->default_str(value >= least ? std::to_string(value) : "");
}

// CLI11's own would read an empty text as zero.
void FlagParser::add_real(const std::string& name, double& value, const std::string& help) {
  const auto read = [name, &value](const std::string& text) {
    char* end = nullptr;
    errno = 0;
    value = std::strtod(text.c_str(), &end);
    if (text.empty() || *end != '\0' || (errno == ERANGE && value == 0)) {
      throw Error(fmt::format("{} is \"{}\"; it must be a number such as 0.1 or 3e-4", name, text));
    }
  };
  state_->app.add_option_function<std::string>(name, read, help)
      ->type_name("X")
      ->default_str(fmt::format("{}", value));
}

void FlagParser::add_path(const std::string& name, std::string& path, const std::string& help) {
  const auto read = [name, &path](const std::string& text) {
    if (text.empty()) throw Error(name + " is empty; give it a file's path, or leave it out");
    path = text;
  };
  state_->app.add_option_function<std::string>(name, read, help)->type_name("FILE");
}

void FlagParser::add_optional_path(const std::string& name, std::string& path,
                                   const std::string& help) {
  state_->app.add_option(name, path, help)->expected(0, 1)->type_name("[FILE]");
}

void FlagParser::add_paths(const std::string& name, std::vector<std::string>& paths,
                           const std::string& help) {
  const auto read = [name, &paths](const std::vector<std::string>& texts) {
    if (std::ranges::any_of(texts, &std::string::empty))
      throw Error(name + " is empty; give it a file's path, or leave it out");
    paths = texts;
  };
  state_->app.add_option_function<std::vector<std::string>>(name, read, help)->type_name("FILE");
}

void FlagParser::add_device(Device& device) {
  const auto read = [&device](const std::string& text) {
    if (text != "cpu" && text != "cuda") {
      throw Error(fmt::format("--device is \"{}\"; it must be cpu or cuda", text));
    }
    device = parse_device(text);
  };
  state_->app
      .add_option_function<std::string>("--device", read,
                                        "Where to compute: cpu, or cuda for a GPU on each rank")
      ->type_name("DEVICE")
      ->default_str("cpu");
}

std::optional<std::string> FlagParser::parse(int argc, char** argv) {
  try {
    state_->app.parse(argc, argv);
  } catch (const CLI::Success&) {
    return state_->app.help();
  } catch (const CLI::ParseError& error) {
    throw Error(std::string(error.what()) + "; see --help");
  }
  return std::nullopt;
}

bool FlagParser::was_given(const std::string& name) const { return state_->app.count(name) > 0; }

}  // namespace tessera::tools
