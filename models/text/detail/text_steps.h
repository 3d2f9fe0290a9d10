#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json_fwd.hpp>

// The parts of a tokenizer.json that work on text alone, before and after the model.
namespace tessera::detail {

using Rewrite = std::function<std::string(std::string)>;
/// Cuts a piece of text into words. It is told whether the piece starts the whole text.
using PreTokenizer = std::function<std::vector<std::string>(std::string piece, bool first)>;

/// As a byte-level vocabulary spells them.
std::string spell_bytes(std::string_view bytes);

Rewrite read_normalizer(const nlohmann::json& part);
PreTokenizer read_pre_tokenizer(const nlohmann::json& part);
/// From a token's spelling in the vocabulary to the bytes for which it stands.
Rewrite read_decoder(const nlohmann::json& part);

}  // namespace tessera::detail
