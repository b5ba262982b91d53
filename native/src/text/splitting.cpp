#include "text/splitting.h"

#include <array>
#include <charconv>

#include "text/unicode.h"

namespace ane_llama {
namespace {

constexpr const char* kWholeText = "(?s).+";

// A byte-level token spells a visible Latin-1 byte as itself, and numbers the others from U+0100.
struct ByteAlphabet {
  static constexpr int kBytes = 0x100;
  static constexpr int kCodes = 2 * kBytes;
  static constexpr int kDelete = 0x7F;
  static constexpr int kNoBreakSpace = 0xA0;
  static constexpr int kSoftHyphen = 0xAD;

  ByteAlphabet() {
    bytes.fill(-1);
    int next_code = kBytes;
    for (int byte = 0; byte < kBytes; ++byte) {
      const bool in_upper_controls = byte >= kDelete && byte <= kNoBreakSpace;
      const bool invisible = byte <= ' ' || in_upper_controls || byte == kSoftHyphen;
      const int code = invisible ? next_code++ : byte;
      characters[byte] = character_of(code);
      bytes[code] = byte;
      bytes[byte] = byte;
    }
  }
  std::array<std::string, kBytes> characters;
  std::array<int, kCodes> bytes{};  // by a character's code; -1 for none
};

const ByteAlphabet& byte_alphabet() {
  static const ByteAlphabet alphabet;
  return alphabet;
}

Regex pattern_of(const Json& step) {
  const bool literal = step["pattern"].has("String");
  return Regex(step["pattern"][literal ? "String" : "Regex"].text(), literal);
}

PreTokenizer splitting(const Regex& regex, std::string_view behaviour, bool invert = false) {
  const bool removed = behaviour == "Removed";
  const bool contiguous = behaviour == "Contiguous";
  const bool with_previous = behaviour == "MergedWithPrevious";
  const bool with_next = behaviour == "MergedWithNext";
  return [=](const Word& word, std::vector<Word>& words) {
    size_t done = 0;
    bool last_matched = false;
    const auto take = [&](size_t end, bool matched) {
      if (end == done) return;
      bool joins = matched ? with_previous : with_next;
      if (matched == last_matched) joins = contiguous;
      const std::string text = word.text.substr(done, end - done);
      if (joins && done > 0) {
        words.back().text += text;
      } else if (!removed || !matched) {
        words.push_back({text, word.first && done == 0});
      }
      done = end;
      last_matched = matched;
    };
    for (const auto& [start, end] : regex.find_all(word.text)) {
      take(start, invert);
      take(end, !invert);
    }
    take(word.text.size(), invert);
  };
}

}  // namespace

std::string word_pattern(int digits, bool with_marks) {
  const std::string letters = with_marks ? R"(\p{L}\p{M})" : R"(\p{L})";
  const std::string contraction = R"((?i:'(?:[stmd]|re|ve|ll)))";
  const std::string word = R"([^\r\n\p{L}\p{N}]?[)" + letters + "]+";
  const std::string number = R"(\p{N}{1,)" + std::to_string(digits) + "}";
  const std::string punctuation = R"( ?[^\s\p{N})" + letters + R"(]+[\r\n]*)";
  const std::string spaces = R"(\s*[\r\n]+|\s+(?!\S)|\s+)";
  return contraction + "|" + word + "|" + number + "|" + punctuation + "|" + spaces;
}

std::vector<Json> steps_of(const Json& stage) {
  for (const char* key : {"normalizers", "pretokenizers", "decoders", "processors"}) {
    if (!stage.has(key)) continue;
    std::vector<Json> steps;
    for (const Json& member : stage[key].items()) {
      for (const Json& step : steps_of(member)) steps.push_back(step);
    }
    return steps;
  }
  return stage.is_null() ? std::vector<Json>() : std::vector<Json>{stage};
}

Error unsupported_step(std::string_view name) {
  return {ANE_LLAMA_UNSUPPORTED,
          "the tokenizer uses " + std::string(name) + ", which this runner lacks. Export with " +
              "the model's tokenizer.model as --tokenizer, or run the file from Python."};
}

Normalizer normalizer_of(const Json& step) {
  const std::string_view type = step["type"].text();
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    const bool composed = type == "NFC" || type == "NFKC";
    const bool compatible = type == "NFKC" || type == "NFKD";
    return [=](std::string_view text) { return normalized(text, composed, compatible); };
  }
  if (type == "Prepend") {
    return [start = std::string(step["prepend"].text())](std::string_view text) {
      return text.empty() ? "" : start + std::string(text);
    };
  }
  if (type != "Replace") throw unsupported_step(type);
  return [regex = pattern_of(step),
          with = std::string(step["content"].text())](std::string_view text) {
    std::string result;
    size_t done = 0;
    for (const auto& [start, end] : regex.find_all(text)) {
      result.append(text.substr(done, start - done)).append(with);
      done = end;
    }
    return result.append(text.substr(done));
  };
}

PreTokenizer isolating(std::string_view pattern) { return splitting(Regex(pattern), "Isolated"); }

PreTokenizer byte_level(bool prefix_space, bool splits) {
  const char* gpt2 = R"('(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
  const PreTokenizer split = isolating(splits ? gpt2 : kWholeText);
  return [prefix_space, split](Word word, std::vector<Word>& words) {
    if (prefix_space && !starts_with(word.text, " ")) word.text.insert(0, " ");
    const size_t start = words.size();
    split(std::move(word), words);
    for (size_t index = start; index < words.size(); ++index) {
      std::string spelled;
      for (const char byte : words[index].text) {
        spelled += byte_alphabet().characters[static_cast<uint8_t>(byte)];
      }
      words[index].text = std::move(spelled);
    }
  };
}

PreTokenizer metaspace(std::string_view replacement, std::string_view scheme, bool splits) {
  const PreTokenizer split =
      splits ? splitting(Regex(replacement, true), "MergedWithNext") : isolating(kWholeText);
  const std::string mark(replacement);
  const bool always = scheme == "always";
  const bool first_only = scheme == "first";
  return [split, mark, always, first_only](Word word, std::vector<Word>& words) {
    word.text = replaced(word.text, " ", mark);
    const bool wants_mark = always || (first_only && word.first);
    if (wants_mark && !starts_with(word.text, mark)) word.text.insert(0, mark);
    split(std::move(word), words);
  };
}

PreTokenizer pre_tokenizer_of(const Json& step) {
  const std::string_view type = step["type"].text();
  const std::string_view behaviour = step["behavior"].text_or("Isolated");
  const auto on = [&](const char* key) { return step[key].flag().value_or(true); };
  if (type == "ByteLevel") return byte_level(on("add_prefix_space"), on("use_regex"));
  if (type == "Split") {
    return splitting(pattern_of(step), behaviour, step["invert"].flag().value_or(false));
  }
  if (type == "Digits") return isolating(on("individual_digits") ? R"(\p{N})" : R"(\p{N}+)");
  if (type == "Punctuation") return splitting(Regex(R"([\p{P}!-/:-@\[-`{-~])"), behaviour);
  if (type != "Metaspace") throw unsupported_step(type);
  const std::string_view scheme =
      on("add_prefix_space") ? step["prepend_scheme"].text_or("always") : "never";
  return metaspace(step["replacement"].text(), scheme, on("split"));
}

std::string byte_level_bytes(std::string_view token) {
  std::string bytes;
  for (std::string_view rest = token; !rest.empty();
       rest.remove_prefix(first_character(rest).size())) {
    const int32_t code = code_of(rest);
    const bool in_range = code >= 0 && code < ByteAlphabet::kCodes;
    const int byte = in_range ? byte_alphabet().bytes[code] : -1;
    if (byte < 0) return std::string(token);
    bytes += static_cast<char>(byte);
  }
  return bytes;
}

std::string sentencepiece_bytes(std::string_view token) {
  constexpr std::string_view kOpening = "<0x";
  constexpr int kHexadecimal = 16;
  const bool names_a_byte = token.size() == std::string_view("<0x0A>").size() &&
                            starts_with(token, kOpening) && token.back() == '>';
  if (!names_a_byte) return replaced(token, kMetaspace, " ");
  uint8_t byte = 0;
  std::from_chars(&token[kOpening.size()], &token.back(), byte, kHexadecimal);
  return {static_cast<char>(byte)};
}

}  // namespace ane_llama
