// The three tokenizer formats behind one interface. ane_llama/tokenizers/formats.py is the
// reference.
#pragma once

#include <memory>

#include "error.h"
#include "text/settings.h"

namespace ane_llama {

class Vocabulary {
 public:
  Vocabulary(const Files& files, bool byte_level) : settings(files, byte_level) {}
  virtual ~Vocabulary() = default;

  // Appends the ids of the plain text before, between or after added tokens.
  virtual void encode(std::string_view text, bool first, Ids& ids) const = 0;
  virtual std::string token_bytes(int32_t id) const = 0;

  TokenizerSettings settings;
  int32_t size = 0;  // without the added tokens
  AddedTokens added;
  bool finds_words = false;  // `encode` finds the added tokens that are normalized and not special
  bool adds_space = false;   // to the start of a text, and decoding takes it off again
  int32_t bos_id = kNoId;
  Ids stop_ids;
};

std::unique_ptr<Vocabulary> json_vocabulary(const Files& files, std::string_view data);
std::unique_ptr<Vocabulary> sentencepiece_vocabulary(const Files& files, const std::string& data);
std::unique_ptr<Vocabulary> tiktoken_vocabulary(const Files& files, std::string_view data);

}  // namespace ane_llama
