#pragma once

#include <string>
#include <utility>
#include <vector>

namespace tessera::detail {

/// The most names that a plan may stand for.
constexpr int64_t kMostPlanNames = 1'000'000;

/// Dotted names, each with a text.
using NamedTexts = std::vector<std::pair<std::string, std::string>>;

/// Merges the names that differ in one number and have the same text, and sorts them with numbers
/// by value: "layers.0.up", "layers.1.up" and "layers.4.up" become "layers.{0-1,4}.up".
NamedTexts with_ranges(NamedTexts entries);

/// The names that such a name stands for. It throws if they are more than `most`.
std::vector<std::string> without_ranges(const std::string& name, int64_t most);

/// The parts between the dots.
std::vector<std::string> parts_of_name(const std::string& name);
bool is_number_part(const std::string& part);

}  // namespace tessera::detail
