// Runs a tokenizer.json for scripts/compare_tokenizers.py. Each text on the standard input is its
// size in bytes, a line feed and the bytes. The answer is a line of ids, and then their decoded
// text in the same form.

#include <iostream>

#include "tessera/models/text/tokenizer.h"

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("usage: tessera-tokenize TOKENIZER_JSON");
  std::ios::sync_with_stdio(false);
  const auto tokenizer = tessera::models::Tokenizer::load(argv[1]);
  for (std::streamsize size = 0; std::cin >> size;) {
    std::string text(size, '\0');
    std::cin.ignore().read(text.data(), size);
    std::string decoded;
    for (const int64_t id : tokenizer.encode(text)) {
      std::cout << id << ' ';
      decoded += tokenizer.decode(id);
    }
    std::cout << '\n' << decoded.size() << '\n' << decoded;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
