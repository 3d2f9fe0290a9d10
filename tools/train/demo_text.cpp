#include "tools/train/demo_text.h"

#include <array>
#include <random>

#include <fmt/format.h>

namespace tessera::tools {
namespace {

constexpr int kStories = 1000;

constexpr std::array kAnimals = {"fox",   "otter", "heron", "badger",
                                 "mouse", "goat",  "crow",  "tortoise"};
constexpr std::array kMoods = {"patient", "hungry",  "careful", "cheerful",
                               "tired",   "curious", "proud"};
constexpr std::array kPlaces = {"river",  "mill",   "orchard", "harbour",
                                "bridge", "market", "meadow"};
constexpr std::array kThings = {"lantern", "basket",  "ladder", "map",
                                "kettle",  "blanket", "key",    "drum"};
constexpr std::array kTimes = {"One morning", "Late in the autumn", "After the rain", "At dusk",
                               "Long ago"};

// Each names the time, a mood, two animals, a place and two things by number.
constexpr std::array kPlots = {
    "{0}, the {1} {2} walked to the {4}. There it met the {3}, who had lost a {5}. They looked "
    "until "
    "dark, and found only a {6}. So the {3} kept the {6}, and thanked the {2}.\n",
    "{0}, the {2} carried a {5} past the {4}. \"What do you want for it?\" asked the {1} {3}. "
    "\"Your "
    "{6},\" said the {2}. And so the {3} went home with the {5}.\n",
    "{0}, a {5} lay by the {4}. The {2} wanted it, and so did the {1} {3}. While they quarrelled, "
    "the "
    "wind took the {5} away, and they had to share a {6}.\n"};

}  // namespace

std::string demo_text() {
  std::minstd_rand random;
  const auto one_of = [&random](const auto& words) { return words[random() % words.size()]; };
  std::string text;
  for (int story = 0; story < kStories; ++story) {
    const std::array parts = {one_of(kPlots),   one_of(kTimes),  one_of(kMoods),  one_of(kAnimals),
                              one_of(kAnimals), one_of(kPlaces), one_of(kThings), one_of(kThings)};
    text += fmt::format(fmt::runtime(parts[0]), parts[1], parts[2], parts[3], parts[4], parts[5],
                        parts[6], parts[7]);
  }
  return text;
}

}  // namespace tessera::tools
