// Rules for numbers, characters and the formats of strings.
#pragma once

#include <limits>
#include <optional>

#include "grammar/rules.h"

namespace ane_llama {

// Both ends are allowed.
struct Bounds {
  double least = -std::numeric_limits<double>::infinity();
  double most = std::numeric_limits<double>::infinity();
};

// Their digits are limited, so that none can run on for ever.
Rule integer_rule(Rules& rules, const Bounds& bounds);
Rule number_rule(Rules& rules, const Bounds& bounds);

// Any but a control character, or one of these ASCII ones.
Rule character_rule(Rules& rules, std::string_view except);
// Inside a string with these quotes.
Rule string_character_rule(Rules& rules, const std::string& quote);
// None for a format that is not enforced.
std::optional<Rule> format_rule(Rules& rules, std::string_view name);

}  // namespace ane_llama
