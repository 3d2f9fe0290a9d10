// Drives the fuzz target without libFuzzer: seeded mutations of the checkpoints that the tests
// keep.

#include <algorithm>
#include <iostream>

#include "tests/support/dice.h"
#include "tests/support/files.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace {

using namespace tessera::testing;

void mutate(Dice& dice, std::string& bytes) {
  const size_t at = dice.below(std::ssize(bytes) + 1);
  const size_t digit = std::min(bytes.find_first_of("0123456789", at), bytes.size());
  switch (dice.below(6)) {
    case 0:
      bytes.replace(at, 1, 1, static_cast<char>(dice.below(256)));
      break;
    case 1:
      bytes.erase(at, dice.one_in(8) ? std::string::npos : dice.below(40));
      break;
    case 2:
      bytes.insert(at, bytes.substr(dice.below(std::ssize(bytes) + 1), dice.below(80)));
      break;
    case 3:
      bytes.replace(digit, 1,
                    dice.pick<std::string>({"-1", "1e400", "0.5", "null", "[]", "{}", "\"\"",
                                            "576460752303423488", "18446744073709551615"}));
      break;
    default:
      bytes.replace(digit, 1, std::to_string(dice.below(10)));
  }
}

}  // namespace

int main() {
  std::vector<std::string> samples;
  for (const char* name : {"1/index.json", "1/data-1/rank-0.safetensors", "2/index.json",
                           "2/data-2/rank-0.safetensors"}) {
    samples.push_back(read_file(source_path("tests/checkpoint/data/version-") += name));
  }
  const int count = seed_count(3000);
  for (int seed = 0; seed < count; ++seed) {
    Dice dice(seed);
    std::string bytes = dice.pick(samples);
    for (int left = 1 + dice.below(3); left > 0; --left) mutate(dice, bytes);
    LLVMFuzzerTestOneInput(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
  }
  std::cout << count << " inputs were read or refused\n";
}
