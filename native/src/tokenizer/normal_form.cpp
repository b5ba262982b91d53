#include "tokenizer/normal_form.h"

#include "text/unicode.h"

namespace ane_llama {
namespace {

// A Hangul syllable is a lead, a vowel and perhaps a tail, and is numbered by them.
constexpr int32_t kFirstSyllable = 0xAC00;
constexpr int32_t kFirstLead = 0x1100;
constexpr int32_t kFirstVowel = 0x1161;
constexpr int32_t kNoTail = 0x11A7;
constexpr int32_t kLeads = 19;
constexpr int32_t kVowels = 21;
constexpr int32_t kTails = 28;

bool is_among(int32_t code, int32_t first, int32_t count) {
  return code >= first && code < first + count;
}

bool is_syllable(int32_t code) { return is_among(code, kFirstSyllable, kLeads * kVowels * kTails); }

}  // namespace

NormalForm::NormalForm(const Arrays& arrays, const Json& step)
    : decompositions_(
          arrays.get<int32_t>("decompositions" + step["decompositions"].written()).rows<2>()),
      classes_(arrays.get<int32_t>("combining_classes").rows<2>()),
      compositions_(arrays.get<int32_t>("compositions").rows<3>()),
      composes_(step["composes"].is_true()) {}

std::string NormalForm::of(std::string_view text) const {
  Codes codes;
  for (; !text.empty(); text.remove_prefix(first_character(text).size())) {
    decompose(code_of(text), codes);
  }
  const auto is_starter = [this](int32_t code) { return combining_class(code) == 0; };
  const auto by_class = [this](int32_t a, int32_t b) {
    return combining_class(a) < combining_class(b);
  };
  for (auto end = codes.begin(); end != codes.end();) {
    const auto marks = std::find_if_not(end, codes.end(), is_starter);
    end = std::find_if(marks, codes.end(), is_starter);
    std::stable_sort(marks, end, by_class);
  }
  if (composes_) compose(codes);
  std::string result;
  for (const int32_t code : codes) append_character(code, result);
  return result;
}

void NormalForm::decompose(int32_t code, Codes& codes) const {
  const size_t before = codes.size();
  if (is_syllable(code)) {
    const int32_t number = code - kFirstSyllable;
    codes.push_back(kFirstLead + number / kTails / kVowels);
    codes.push_back(kFirstVowel + number / kTails % kVowels);
    if (number % kTails != 0) codes.push_back(kNoTail + number % kTails);
  }
  const auto* row = first_row(decompositions_, code);
  for (; row != decompositions_.end() && (*row)[0] == code; ++row) codes.push_back((*row)[1]);
  if (codes.size() == before) codes.push_back(code);
}

void NormalForm::compose(Codes& codes) const {
  size_t count = 0;
  std::optional<size_t> starter;
  for (const int32_t code : codes) {
    const int32_t own_class = combining_class(code);
    const bool reaches_starter =
        starter && (*starter == count - 1 || combining_class(codes[count - 1]) < own_class);
    const int32_t whole = reaches_starter ? composed(codes[*starter], code) : -1;
    if (whole >= 0) {
      codes[*starter] = whole;
      continue;
    }
    if (own_class == 0) starter = count;
    codes[count++] = code;
  }
  codes.resize(count);
}

int32_t NormalForm::combining_class(int32_t code) const {
  const auto* row = first_row(classes_, code);
  return row != classes_.end() && (*row)[0] == code ? (*row)[1] : 0;
}

int32_t NormalForm::composed(int32_t left, int32_t right) const {
  if (is_among(left, kFirstLead, kLeads) && is_among(right, kFirstVowel, kVowels)) {
    return kFirstSyllable + ((left - kFirstLead) * kVowels + right - kFirstVowel) * kTails;
  }
  const bool lacks_tail = is_syllable(left) && (left - kFirstSyllable) % kTails == 0;
  if (lacks_tail && is_among(right, kNoTail + 1, kTails - 1)) return left + right - kNoTail;
  const std::array<int32_t, 3> least = {left, right, 0};
  const auto* row = std::lower_bound(compositions_.begin(), compositions_.end(), least);
  return row != compositions_.end() && (*row)[0] == left && (*row)[1] == right ? (*row)[2] : -1;
}

}  // namespace ane_llama
