#include "draft/busy_ids.h"

#include <algorithm>

namespace ane_llama {
namespace {

constexpr size_t kCommonIds = 16384;
constexpr size_t kRecentSteps = 128;

}  // namespace

BusyIds::BusyIds(const Signature& signature)
    : all_(whole_parts(signature)), last_marked_(signature.vocab_size / kRunLength + 1) {
  busy_.reserve(last_marked_.size() + all_.size());
  reset();
}

void BusyIds::reset() {
  std::fill(last_marked_.begin(), last_marked_.end(), 0);
  step_ = kRecentSteps;
}

bool BusyIds::is_busy(size_t run) const {
  return run * kRunLength < kCommonIds || step_ - last_marked_[run] < kRecentSteps;
}

const std::vector<LogitSpan>& BusyIds::take_spans() {
  busy_.clear();
  for (const LogitSpan& whole : all_) {
    for (size_t run = whole.start / kRunLength; run * kRunLength < whole.end; ++run) {
      if (!is_busy(run)) continue;
      const size_t start = std::max(run * kRunLength, whole.start);
      const size_t end = std::min((run + 1) * kRunLength, whole.end);
      if (start > whole.start && !busy_.empty() && busy_.back().end == start) {
        busy_.back().end = end;
      } else {
        busy_.push_back({whole.part, start, end});
      }
    }
  }
  ++step_;
  return busy_;
}

}  // namespace ane_llama
