// The two formats that are both named tokenizer.model: SentencePiece, and Llama 3's tiktoken ranks.
#include <sentencepiece_processor.h>

#include <algorithm>
#include <charconv>
#include <climits>

#include "text/bpe.h"
#include "text/splitting.h"
#include "text/unicode.h"
#include "text/vocabulary.h"

namespace ane_llama {
namespace {

class SentencePieceVocabulary : public Vocabulary {
 public:
  SentencePieceVocabulary(const Files& files, const std::string& data) : Vocabulary(files, false) {
    // Protobuf merges appended fields into a message. These switch off two fields of
    // normalizer_spec.
    const std::string no_dummy_prefix("\x1a\x02\x18\x00", 4);
    const std::string keep_extra_spaces("\x1a\x02\x20\x00", 4);
    const bool has_class = settings.has_class();
    const std::string changes = has_class ? no_dummy_prefix + keep_extra_spaces : no_dummy_prefix;
    const char* unreadable = "its SentencePiece model cannot be read";
    require(model_.LoadFromSerializedProto(data).ok(), unreadable);
    require(bare_.LoadFromSerializedProto(data + changes).ok(), unreadable);
    size = model_.GetPieceSize();
    adds_space = pieces(model_, "a") != pieces(bare_, "a");
    // With no scheme, SentencePiece puts a space before every run of text, as in Meta's code.
    if (!settings.flag("legacy").value_or(true) && adds_space) scheme_ = "first";
    if (has_class) {
      scheme_ = settings.prepend_scheme();
      adds_space = scheme_ != "never";
    }
    for (int32_t id = 0; id < size; ++id) {
      if (model_.IsControl(id) || model_.IsUnknown(id)) added[id] = {model_.IdToPiece(id), true};
    }
    int32_t free = size;
    for (AddedToken token : settings.tokens_to_add({})) {
      // Without a class, transformers looks for all added tokens at once.
      if (!has_class) token.normalized = false;
      const int32_t id = model_.PieceToId(token.content);
      const bool is_a_piece = model_.IdToPiece(id) == token.content;
      added[is_a_piece ? id : free++] = token;
    }
    bos_id = model_.bos_id();
    // BOS begins another document, which is how llama2.c's stories end.
    for (const int32_t id : {model_.eos_id(), bos_id}) {
      if (id >= 0) stop_ids.push_back(id);
    }
  }

  void encode(std::string_view text, bool first, Ids& ids) const override {
    const bool wants_space = scheme_ == "always" || (scheme_ == "first" && first);
    const bool prepends = wants_space && !starts_with(text, " ") && !starts_with(text, kMetaspace);
    std::string whole(text);
    if (prepends) whole.insert(0, " ");
    const Ids found = pieces(scheme_.empty() ? model_ : bare_, whole);
    ids.insert(ids.end(), found.begin(), found.end());
  }

  std::string token_bytes(int32_t id) const override {
    const auto found = added.find(id);
    return sentencepiece_bytes(found != added.end() ? found->second.content : model_.IdToPiece(id));
  }

 private:
  static Ids pieces(const sentencepiece::SentencePieceProcessor& model, const std::string& text) {
    Ids ids;
    require(model.Encode(text, &ids).ok(), "its SentencePiece model cannot encode a text");
    return ids;
  }

  sentencepiece::SentencePieceProcessor model_, bare_;
  std::string_view scheme_;
};

std::string from_base64(std::string_view text) {
  const std::string_view alphabet =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string bytes;
  constexpr size_t kDigitBits = 6;
  size_t bits = 0;
  size_t count = 0;  // of the bits that are not yet in a byte
  for (const char digit : text.substr(0, text.find('='))) {
    const size_t value = alphabet.find(digit) % alphabet.size();
    bits = bits << kDigitBits | value;
    count += kDigitBits;
    if (count < CHAR_BIT) continue;
    count -= CHAR_BIT;
    bytes += static_cast<char>(bits >> count);
  }
  return bytes;
}

constexpr int32_t kLlama3Ranks = 128000;
constexpr int32_t kLlama3Specials = 256;
constexpr int32_t kBeginOfText = 128000;
constexpr int32_t kEndOfText = 128001;
constexpr int32_t kEndOfMessage = 128008;
constexpr int32_t kEndOfTurn = 128009;

AddedTokens llama3_specials() {
  const std::map<int32_t, std::string> names = {{kBeginOfText, "begin_of_text"},
                                                {kEndOfText, "end_of_text"},
                                                {128004, "finetune_right_pad_id"},
                                                {128006, "start_header_id"},
                                                {128007, "end_header_id"},
                                                {kEndOfMessage, "eom_id"},
                                                {kEndOfTurn, "eot_id"},
                                                {128010, "python_tag"}};
  AddedTokens specials;
  int reserved = 0;
  for (int32_t id = kLlama3Ranks; id < kLlama3Ranks + kLlama3Specials; ++id) {
    const auto named = names.find(id);
    const std::string name = named != names.end()
                                 ? named->second
                                 : "reserved_special_token_" + std::to_string(reserved++);
    specials[id] = {"<|" + name + "|>", true};
  }
  return specials;
}

// The file holds neither the split pattern nor the special tokens, so both are Llama 3's.
class TiktokenVocabulary : public Vocabulary {
 public:
  TiktokenVocabulary(const Files& files, std::string_view data)
      : Vocabulary(files, true), words_(word_pattern(3)) {
    size = kLlama3Ranks;
    bos_id = kBeginOfText;
    stop_ids = {kEndOfText, kEndOfMessage, kEndOfTurn};
    read_ranks(data);
    added = llama3_specials();
    for (const auto& [id, token] : settings.added) added[id] = token;  // they rename reserved ones
    std::map<std::string, int32_t> known;
    for (const auto& [id, token] : added) known[token.content] = id;
    for (const AddedToken& token : settings.tokens_to_add({})) {
      const auto found = known.find(token.content);
      int32_t id = found != known.end() ? found->second : ranks_.find(token.content);
      if (id == kNoId) id = added.rbegin()->first + 1;
      added[id] = token;
    }
  }

  void encode(std::string_view text, bool /*first*/, Ids& ids) const override {
    const auto merge_of = [this](int32_t left, int32_t right) {
      const int32_t rank = ranks_.find(std::string(ranks_[left]).append(ranks_[right]));
      return Merge{rank, rank};
    };
    for (const auto& [start, end] : words_.find_all(text)) {
      Ids symbols = {ranks_.find(text.substr(start, end - start))};
      if (symbols[0] == kNoId) {
        symbols.clear();
        for (size_t place = start; place < end; ++place) {
          symbols.push_back(ranks_.find(text.substr(place, 1)));
        }
        require(std::count(symbols.begin(), symbols.end(), kNoId) == 0,
                "its tiktoken ranks lack a byte");
      }
      merge_pairs(std::move(symbols), merge_of, ids);
    }
  }

  std::string token_bytes(int32_t id) const override {
    const auto found = added.find(id);
    return found != added.end() ? found->second.content : std::string(ranks_[id]);
  }

 private:
  void read_ranks(std::string_view data) {
    const auto field = [&data] {
      data = trimmed_left(data);
      const std::string_view found = data.substr(0, data.find_first_of(" \t\r\n"));
      data.remove_prefix(found.size());
      return found;
    };
    std::vector<std::string> by_rank(size);
    for (std::string_view token = field(); !token.empty(); token = field()) {
      const std::string_view digits = field();
      size_t rank = by_rank.size();
      std::from_chars(digits.data(), digits.data() + digits.size(), rank);
      require(rank < by_rank.size(), "its tiktoken ranks are not Llama 3's");
      by_rank[rank] = from_base64(token);
    }
    ranks_.assign(std::move(by_rank));
    require(ranks_.count() == size, "its tiktoken ranks are not Llama 3's");
  }

  Regex words_;
  Spellings ranks_;
};

}  // namespace

std::unique_ptr<Vocabulary> sentencepiece_vocabulary(const Files& files, const std::string& data) {
  return std::make_unique<SentencePieceVocabulary>(files, data);
}

std::unique_ptr<Vocabulary> tiktoken_vocabulary(const Files& files, std::string_view data) {
  return std::make_unique<TiktokenVocabulary>(files, data);
}

}  // namespace ane_llama
