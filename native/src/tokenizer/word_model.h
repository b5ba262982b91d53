// From one word to its ids: by listed merges, by the ranks of pieces, or by their scores.
#pragma once

#include "tokenizer/token_texts.h"

namespace ane_llama {

class WordModel {
 public:
  explicit WordModel(const Tables& digest);
  // Appends them.
  void encode(std::string_view word, Ids& ids) const;

 private:
  enum class Kind : uint8_t { kMerges, kRanks, kUnigram };
  struct Symbol {
    int32_t id;
    size_t length;  // in bytes of the word
    bool is_frozen = false;
  };
  using Symbols = std::vector<Symbol>;

  // kNoId for a token that text never becomes, such as a byte's.
  int32_t as_piece(int32_t id) const;
  int32_t whole_id(std::string_view text) const;
  void append_known(std::string_view word, const Symbols& symbols, Ids& ids) const;
  void encode_by_merges(std::string_view word, Ids& ids) const;
  Symbols joined_by_rank(std::string_view word) const;
  Symbols likeliest(std::string_view word) const;

  TokenTexts texts_;
  Kind kind_ = Kind::kMerges;
  Array<std::array<int32_t, 2>> alphabet_;
  Array<uint64_t> merges_;
  Array<int32_t> merged_, ranks_, byte_ids_;
  Array<float> scores_;
  int32_t unknown_id_ = kNoId;
  bool takes_whole_words_, starts_from_bytes_, fuses_unknown_;
};

}  // namespace ane_llama
