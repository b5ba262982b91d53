// The steps of a tokenizer.json that come before its model: normalizers and pre-tokenizers.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "error.h"
#include "file/json.h"

namespace ane_llama {

constexpr std::string_view kMetaspace = "\xE2\x96\x81";
// Llama 3's and Qwen's rule, which differ in how many digits make a word. Qwen3.5's also keeps
// combining marks in their word.
std::string word_pattern(int digits, bool with_marks = false);

struct Word {
  std::string text;
  bool first;  // it starts the whole text
};
using Normalizer = std::function<std::string(std::string_view)>;
using PreTokenizer = std::function<void(Word, std::vector<Word>&)>;

// The members of a "Sequence", or else the one step.
std::vector<Json> steps_of(const Json& stage);
Error unsupported_step(std::string_view name);

Normalizer normalizer_of(const Json& step);
PreTokenizer pre_tokenizer_of(const Json& step);
PreTokenizer isolating(std::string_view pattern);
PreTokenizer byte_level(bool prefix_space, bool splits);
PreTokenizer metaspace(std::string_view replacement, std::string_view scheme, bool splits);

// The bytes that a byte-level token stands for; or the token itself, if it is not spelled that way.
std::string byte_level_bytes(std::string_view token);
std::string sentencepiece_bytes(std::string_view token);

}  // namespace ane_llama
