#include "grammar/automaton.h"

#include <set>

namespace ane_llama {
namespace {

constexpr size_t kMostFrames = 1 << 21;
constexpr size_t kMostStates = 1 << 17;  // each takes a kilobyte

}  // namespace

Automaton::Automaton(Rules rules) : rules_(std::move(rules)), satisfiable_(rules_.satisfiable()) {
  state_of({});
}

Automaton::State Automaton::start(Rule rule) {
  return satisfiable_[rule] ? state_of({frame(rule, 0, kBottom)}) : kDead;
}

Automaton::State Automaton::after(State state, std::string_view bytes) {
  for (const char byte : bytes) state = after(state, static_cast<uint8_t>(byte));
  return state;
}

Ids Automaton::next_specials(State state) const {
  Ids ids;
  for (const int32_t top : states_[state].tops) {
    const Rules::Node& node = rules_[frames_[top].rule];
    if (node.kind == Rules::Kind::kSpecial) ids.push_back(static_cast<int32_t>(node.most - kBytes));
  }
  return ids;
}

int32_t Automaton::frame(Rule rule, uint64_t progress, int32_t below) {
  if (frames_.size() == kMostFrames) throw too_complex();
  const auto [found, is_new] = frame_numbers_.try_emplace({rule, progress, below}, frames_.size());
  if (is_new) frames_.push_back(found->first);
  return found->second;
}

// Adds the frames that this one leads to before any symbol.
void Automaton::unfold(int32_t number, Ids& waiting) {
  const Frame top = frames_[number];
  const Rules::Node& node = rules_[top.rule];
  const std::vector<Rule>& parts = node.parts;
  const uint64_t done = top.progress;
  const auto enter = [&](Rule part, int32_t below) {
    if (satisfiable_[part]) waiting.push_back(frame(part, 0, below));
  };
  const auto resumed = [&](uint64_t progress) { return frame(top.rule, progress, top.below); };

  if (node.kind == Rules::Kind::kChoice) {
    for (const Rule way : parts) enter(way, top.below);
  } else if (node.kind == Rules::Kind::kSequence) {
    if (parts.empty()) waiting.push_back(top.below);
    if (!parts.empty())
      enter(parts[done], done + 1 == parts.size() ? top.below : resumed(done + 1));
  } else if (node.kind == Rules::Kind::kRepeat) {
    const bool counts = done < node.least || node.most != Rules::kEndless;
    if (done >= node.least) waiting.push_back(top.below);
    if (done < node.most) enter(parts[0], counts ? resumed(done + 1) : number);
  } else {
    if (done != 0 && (node.least & ~done) == 0) waiting.push_back(top.below);
    for (size_t index = 0; index + 1 < parts.size(); ++index) {
      const uint64_t bit = uint64_t{1} << index;
      if ((done & bit) != 0 || !satisfiable_[parts[index]]) continue;
      const int32_t item = frame(parts[index], 0, resumed(done | bit));
      waiting.push_back(done == 0 ? item : frame(parts.back(), 0, item));
    }
  }
}

Automaton::State Automaton::state_of(Ids waiting) {
  std::set<int32_t> seen, tops;
  std::bitset<kBytes> bytes;
  while (!waiting.empty()) {
    const int32_t number = waiting.back();
    waiting.pop_back();
    if (!seen.insert(number).second || number == kBottom) continue;
    const Rules::Node& node = rules_[frames_[number].rule];
    bytes |= node.bytes;
    if (node.kind == Rules::Kind::kByte || node.kind == Rules::Kind::kSpecial) {
      tops.insert(number);
    } else {
      unfold(number, waiting);
    }
  }
  if (states_.size() == kMostStates) throw too_complex();
  const bool may_end = seen.count(kBottom) > 0;
  const Ids sorted(tops.begin(), tops.end());
  const auto [found, is_new] = state_numbers_.try_emplace({sorted, may_end}, states_.size());
  if (!is_new) return found->second;
  std::vector<State> next(kBytes);
  for (size_t byte = 0; byte < next.size(); ++byte) next[byte] = bytes[byte] ? kUnknown : kDead;
  states_.push_back({sorted, may_end, bytes, std::move(next)});
  return found->second;
}

Automaton::State Automaton::find_next(State state, Symbol symbol) {
  Ids waiting;
  for (const int32_t top : states_[state].tops) {
    const Rules::Node& node = rules_[frames_[top].rule];
    const bool takes =
        symbol < kBytes ? node.bytes[symbol] : node.most == static_cast<uint64_t>(symbol);
    if (takes) waiting.push_back(frames_[top].below);
  }
  const State next = state_of(std::move(waiting));
  if (symbol < kBytes) states_[state].next[symbol] = next;
  return next;
}

}  // namespace ane_llama
