#include "grammar/scalars.h"

#include <algorithm>
#include <cmath>

namespace ane_llama {
namespace {

constexpr size_t kMostDigits = 18;                   // which fit 64 bits
constexpr int64_t kMostExact = 999'999'999'999'999;  // in a double, wherever its point is
constexpr size_t kMostBoundedDecimals = 9;

// The same text with another digit in the place of each.
std::string with_digits(std::string text, char digit) {
  std::replace_if(text.begin(), text.end(), [](char c) { return c >= '0' && c <= '9'; }, digit);
  return text;
}

// The texts from `low` to `high`, which have digits in the same places and are otherwise equal.
Rule between(Rules& rules, const std::string& low, const std::string& high) {
  if (low == high) return rules.text(low);
  const std::string low_rest = low.substr(1);
  const std::string high_rest = high.substr(1);
  const auto starting = [&rules](char first, char last, const std::string& from,
                                 const std::string& to) {
    return rules.sequence({rules.one_of(std::string{first, '-', last}), between(rules, from, to)});
  };
  const std::string zeros = with_digits(low_rest, '0');
  const std::string nines = with_digits(low_rest, '9');
  if (low[0] == high[0] || (low_rest == zeros && high_rest == nines)) {
    return starting(low[0], high[0], low_rest, high_rest);
  }
  return rules.choice(
      {starting(low[0], low[0], low_rest, nines),
       starting(static_cast<char>(low[0] + 1), static_cast<char>(high[0] - 1), zeros, nines),
       starting(high[0], high[0], zeros, high_rest)});
}

// From `low` to `high`, which are not negative, and count units of the last decimal.
Rule magnitudes(Rules& rules, int64_t low, int64_t high, size_t decimals) {
  if (low > high) return rules.choice({});
  const auto spelled = [decimals](int64_t units) {
    std::string text = std::to_string(units);
    text.insert(0, decimals + 1 - std::min(decimals + 1, text.size()), '0');
    return decimals == 0 ? text : text.insert(text.size() - decimals, ".");
  };
  std::vector<Rule> ways;
  std::string from = spelled(low);
  for (const std::string last = spelled(high); from.size() < last.size();) {
    ways.push_back(between(rules, from, with_digits(from, '9')));
    from = "1" + with_digits(from, '0');
  }
  ways.push_back(between(rules, from, spelled(high)));
  return rules.choice(std::move(ways));
}

// The fewest units that are not below the bound, as a double compares them.
int64_t units_from(double bound, double scale, int64_t limit) {
  const auto wide = static_cast<double>(limit);
  if (bound * scale <= -wide) return -limit;
  if (bound * scale >= wide) return limit + 1;
  auto units = static_cast<int64_t>(std::floor(bound * scale));
  while (static_cast<double>(units) / scale < bound) ++units;
  return units;
}

Rule with_decimals(Rules& rules, const Bounds& bounds, size_t decimals, int64_t limit) {
  const double scale = std::pow(10.0, static_cast<double>(decimals));
  const int64_t low = units_from(bounds.least, scale, limit);
  const int64_t high = -units_from(-bounds.most, scale, limit);
  const Rule negative = magnitudes(rules, std::max<int64_t>(-high, 1), -low, decimals);
  return rules.choice({magnitudes(rules, std::max<int64_t>(low, 0), high, decimals),
                       rules.sequence({rules.text("-"), negative})});
}

Rule date_rule(Rules& rules) {
  const Rule to_28 = rules.sequence({between(rules, "01", "12"), between(rules, "-01", "-28")});
  const Rule but_february = rules.choice({rules.text("01"), between(rules, "03", "12")});
  std::vector<Rule> days = {to_28, rules.sequence({but_february, between(rules, "-29", "-30")})};
  for (const char* month : {"01", "03", "05", "07", "08", "10", "12"}) {
    days.push_back(rules.text(month + std::string("-31")));
  }
  const Rule fourth = rules.choice({rules.sequence({rules.text("0"), rules.one_of("48")}),
                                    rules.sequence({rules.one_of("2468"), rules.one_of("048")}),
                                    rules.sequence({rules.one_of("13579"), rules.one_of("26")})});
  const Rule leap_year = rules.choice({rules.sequence({between(rules, "00", "99"), fourth}),
                                       rules.sequence({fourth, rules.text("00")})});
  return rules.choice({rules.sequence({between(rules, "0001-", "9999-"), rules.choice(days)}),
                       rules.sequence({leap_year, rules.text("-02-29")})});
}

Rule time_rule(Rules& rules) {
  const Rule sixtieths = between(rules, ":00", ":59");
  // No zone is further from UTC, and Foundation refuses one that is much further.
  const Rule distance =
      rules.choice({rules.sequence({between(rules, "00", "13"), sixtieths}), rules.text("14:00")});
  const Rule zone = rules.choice({rules.text("Z"), rules.sequence({rules.one_of("-+"), distance})});
  return rules.sequence({between(rules, "00", "23"), sixtieths, sixtieths, zone});
}

Rule uuid_rule(Rules& rules) {
  std::vector<Rule> parts;
  for (const uint64_t digits : {8, 4, 4, 4, 12}) {
    if (!parts.empty()) parts.push_back(rules.text("-"));
    parts.push_back(rules.repeat(rules.one_of("0-9a-f"), digits, digits));
  }
  return rules.sequence(std::move(parts));
}

}  // namespace

Rule integer_rule(Rules& rules, const Bounds& bounds) {
  return with_decimals(rules, bounds, 0, std::stoll(std::string(kMostDigits, '9')));
}

Rule number_rule(Rules& rules, const Bounds& bounds) {
  std::vector<Rule> ways;
  if (std::isfinite(bounds.least) || std::isfinite(bounds.most)) {
    for (size_t decimals = 0; decimals <= kMostBoundedDecimals; ++decimals) {
      ways.push_back(with_decimals(rules, bounds, decimals, kMostExact));
    }
    return rules.choice(std::move(ways));
  }
  const Rule digit = rules.one_of("0-9");
  const Rule whole =
      rules.choice({rules.text("0"),
                    rules.sequence({rules.one_of("1-9"), rules.repeat(digit, 0, kMostDigits)})});
  const Rule fraction = rules.sequence({rules.text("."), rules.repeat(digit, 1, kMostDigits)});
  // With more digits than two, a double may overflow.
  const Rule exponent = rules.sequence(
      {rules.one_of("eE"), rules.optional(rules.one_of("-+")), rules.repeat(digit, 1, 2)});
  return rules.sequence(
      {rules.optional(rules.text("-")), whole, rules.optional(fraction), rules.optional(exponent)});
}

Rule character_rule(Rules& rules, std::string_view except) {
  const Rule more = rules.one_of("\x80-\xBF");
  // The second byte is limited where a form would be too long, a surrogate, or beyond Unicode.
  const auto longer = [&](const char* first, const char* second, uint64_t others) {
    return rules.sequence(
        {rules.one_of(first), rules.one_of(second), rules.repeat(more, others, others)});
  };
  return rules.choice({rules.one_of(" -~", except), longer("\xC2-\xDF", "\x80-\xBF", 0),
                       longer("\xE0", "\xA0-\xBF", 1), longer("\xE1-\xEC\xEE\xEF", "\x80-\xBF", 1),
                       longer("\xED", "\x80-\x9F", 1), longer("\xF0", "\x90-\xBF", 2),
                       longer("\xF1-\xF3", "\x80-\xBF", 2), longer("\xF4", "\x80-\x8F", 2)});
}

Rule string_character_rule(Rules& rules, const std::string& quote) {
  const Rule control =
      rules.sequence({rules.text("u00"), rules.one_of("01"), rules.one_of("0-9a-fA-F")});
  const Rule escaped = rules.choice({rules.one_of(quote + "\\bfnrt"), control});
  return rules.choice(
      {character_rule(rules, quote + "\\"), rules.sequence({rules.text("\\"), escaped})});
}

std::optional<Rule> format_rule(Rules& rules, std::string_view name) {
  if (name == "date") return date_rule(rules);
  if (name == "time") return time_rule(rules);
  if (name == "date-time")
    return rules.sequence({date_rule(rules), rules.text("T"), time_rule(rules)});
  if (name == "uuid") return uuid_rule(rules);
  return std::nullopt;
}

}  // namespace ane_llama
