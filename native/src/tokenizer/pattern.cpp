#include "tokenizer/pattern.h"

#include <algorithm>

#include "text/unicode.h"

namespace ane_llama {
namespace {

constexpr const char* kBadPattern = "its tokenizer has a pattern that cannot run";
constexpr size_t kNoMatch = std::string_view::npos;

}  // namespace

bool is_in_class(const Array<int32_t>& bounds, int32_t code) {
  return (std::upper_bound(bounds.begin(), bounds.end(), code) - bounds.begin()) % 2 == 1;
}

Pattern::Pattern(const Arrays& arrays, size_t number) {
  const auto stored = arrays.get<int32_t>("pattern" + std::to_string(number)).rows<2>();
  for (const auto& [code, argument] : stored) {
    require(code >= 0 && code <= static_cast<int32_t>(Op::kBehind), kBadPattern);
    const auto op = static_cast<Op>(code);
    Array<int32_t> characters;
    if (op == Op::kTake || op == Op::kBehind) {
      characters = arrays.get<int32_t>("class" + std::to_string(argument));
    }
    program_.push_back({op, static_cast<size_t>(argument), characters});
  }
}

std::vector<Pattern::Span> Pattern::find_all(std::string_view text) const {
  constexpr size_t kStepsPerByte = 100;  // for one match; real patterns take under ten
  std::vector<Span> spans;
  Search search{text, 0, {}};
  for (size_t start = 0; start < text.size();) {
    search.steps_left = kStepsPerByte * (text.size() - start + program_.size());
    const size_t end = run(search, {0, start}, start + 1, 0);
    if (end != kNoMatch) spans.emplace_back(start, end);
    start = end != kNoMatch ? end : start + decode_first(text.substr(start)).length;
  }
  return spans;
}

size_t Pattern::run(Search& search, Thread start, size_t least_end, size_t depth) const {
  constexpr size_t kDeepestGroup = 32;
  require(depth < kDeepestGroup, kBadPattern);
  const size_t others = search.waiting.size();
  for (Thread thread = start;;) {
    require(thread.counter < program_.size(), kBadPattern);
    if (search.steps_left-- == 0) {
      throw Error(ANE_LLAMA_FAILED, "the tokenizer's pattern gave up on this text. Shorten it.");
    }
    if (program_[thread.counter].op == Op::kMatch && thread.place >= least_end) {
      search.waiting.resize(others);
      return thread.place;
    }
    if (advance(search, thread, depth)) continue;
    if (search.waiting.size() == others) return kNoMatch;
    thread = search.waiting.back();
    search.waiting.pop_back();
  }
}

bool Pattern::advance(Search& search, Thread& thread, size_t depth) const {
  const auto& [op, argument, characters] = program_[thread.counter++];
  switch (op) {
    case Op::kTake: {
      const Character next = decode_first(search.text.substr(thread.place));
      thread.place += next.length;
      return next.code >= 0 && is_in_class(characters, next.code);
    }
    case Op::kBehind:
      return is_in_class(characters, code_of(last_character(search.text.substr(0, thread.place))));
    case Op::kFork:
      search.waiting.push_back({argument, thread.place});
      return true;
    case Op::kJump:
      thread.counter = argument;
      return true;
    case Op::kMatch:
      return false;
    default: {
      const size_t end = run(search, thread, 0, depth + 1);
      thread = {argument, op == Op::kAtomic ? end : thread.place};
      return (end == kNoMatch) == (op == Op::kNotAhead);
    }
  }
}

}  // namespace ane_llama
