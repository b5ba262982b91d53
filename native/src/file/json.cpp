#include "file/json.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <locale>
#include <sstream>

#include "error.h"
#include "text/unicode.h"

namespace ane_llama {
namespace {

constexpr const char* kBadJson = "its JSON cannot be read";
constexpr std::string_view kEscapeLetters = "\"\\bfnrt/";
constexpr std::string_view kEscapedBytes = "\"\\\b\f\n\r\t/";
constexpr int kHexadecimal = 16;

struct Constant {
  std::string_view json, python;
  Json::Kind kind;
};
constexpr std::array<Constant, 3> kConstants = {{{"true", "True", Json::Kind::kBoolean},
                                                 {"false", "False", Json::Kind::kBoolean},
                                                 {"null", "None", Json::Kind::kNull}}};

class JsonParser {
 public:
  JsonParser(std::string_view& rest, bool takes_python)
      : rest_(rest), takes_python_(takes_python) {}

  void read(Json::Node& node, size_t depth) {
    constexpr size_t kDeepest = 100;  // a thread of an app may have a small stack
    require(depth < kDeepest, "its JSON is nested too deeply");
    skip_space();
    if (const std::string_view quote = opening_quote(); !quote.empty()) {
      node.kind = Json::Kind::kText;
      node.text = text(quote);
    } else if (accept("[")) {
      node.kind = Json::Kind::kList;
      read_items(node, "]", depth);
    } else if (accept("{")) {
      node.kind = Json::Kind::kObject;
      read_items(node, "}", depth);
    } else if (!read_constant(node)) {
      node.kind = Json::Kind::kNumber;
      node.text = number();
    }
  }

  void skip_space() { skip(" \t\r\n"); }

 private:
  size_t skip(std::string_view characters) {
    const size_t count = std::min(rest_.find_first_not_of(characters), rest_.size());
    rest_.remove_prefix(count);
    return count;
  }
  bool accept(std::string_view word) { return remove_start(rest_, word); }
  void expect_word(std::string_view word) {
    skip_space();
    require(accept(word), kBadJson);
  }

  void read_items(Json::Node& node, std::string_view closing, size_t depth) {
    for (skip_space(); !accept(closing); skip_space()) {
      if (!node.items.empty()) expect_word(",");
      if (node.kind == Json::Kind::kObject) {
        const std::string_view quote = opening_quote();
        require(!quote.empty(), kBadJson);
        node.keys.push_back(text(quote));
        expect_word(":");
      }
      read(node.items.emplace_back(), depth + 1);
    }
  }

  bool read_constant(Json::Node& node) {
    for (const Constant& constant : kConstants) {
      if (!accept(constant.json) && !(takes_python_ && accept(constant.python))) continue;
      node.kind = constant.kind;
      node.text = constant.json;
      return true;
    }
    return false;
  }

  std::string_view number() {
    const std::string_view start = rest_;
    const auto expect_digits = [this] { require(skip("0123456789") > 0, kBadJson); };
    accept("-");
    if (!accept("0")) expect_digits();
    if (accept(".")) expect_digits();
    if (accept("e") || accept("E")) {
      if (!accept("+")) accept("-");
      expect_digits();
    }
    return start.substr(0, start.size() - rest_.size());
  }

  // Empty if there is none.
  std::string_view opening_quote() {
    skip_space();
    if (accept("\"")) return "\"";
    return takes_python_ && accept("'") ? "'" : "";
  }

  std::string text(std::string_view quote) {
    std::string value;
    while (!accept(quote)) {
      require(!rest_.empty() && static_cast<uint8_t>(rest_[0]) >= ' ', kBadJson);
      if (accept("\\u")) {
        append_character(escaped_code(), value);
        continue;
      }
      if (takes_python_ && accept("\\'")) {
        value += '\'';
        continue;
      }
      const bool is_escaped = accept("\\");
      const size_t letter = kEscapeLetters.find(rest_.substr(0, 1));
      require(!rest_.empty() && (!is_escaped || letter != std::string_view::npos), kBadJson);
      value += is_escaped ? kEscapedBytes[letter] : rest_[0];
      rest_.remove_prefix(1);
    }
    require(is_utf8(value), "its JSON is not UTF-8");
    return value;
  }

  int32_t escaped_code() {
    constexpr int32_t kHigh = 0xD800;  // the first of each half of a surrogate pair
    constexpr int32_t kLow = 0xDC00;
    constexpr int32_t kHalves = 0x400;
    constexpr int32_t kFirstPaired = 0x10000;
    const int32_t unit = code_unit();
    if (unit < kHigh || unit >= kLow || !accept("\\u")) return unit;
    const int32_t low = code_unit() - kLow;
    require(low >= 0 && low < kHalves, kBadJson);
    return kFirstPaired + (unit - kHigh) * kHalves + low;
  }

  int32_t code_unit() {
    constexpr size_t kDigits = 4;
    require(rest_.size() >= kDigits, kBadJson);
    uint16_t unit = 0;
    const char* end = rest_.data() + kDigits;
    require(std::from_chars(rest_.data(), end, unit, kHexadecimal).ptr == end, kBadJson);
    rest_.remove_prefix(kDigits);
    return unit;
  }

  std::string_view& rest_;
  bool takes_python_;
};

// As Python's repr chooses its quotes.
std::string text_in(const std::string& text, const JsonStyle& style) {
  std::string quoted = json_quoted(text);
  const bool has_only_single =
      text.find('\'') != std::string::npos && text.find('"') == std::string::npos;
  if (!style.python_strings || has_only_single) return quoted;
  const std::string inside = quoted.substr(1, quoted.size() - 2);
  return "'" + replaced(replaced(inside, "\\\"", "\""), "'", "\\'") + "'";
}

std::string_view scalar_in(const Json::Node& node, const JsonStyle& style) {
  for (const Constant& constant : kConstants) {
    if (style.python_constants && node.text == constant.json) return constant.python;
  }
  return node.text;
}

void write_node(const Json::Node& node, JsonStyle style, std::string& text) {
  const bool is_object = node.kind == Json::Kind::kObject;
  if (!is_object && node.kind != Json::Kind::kList) {
    text += node.kind == Json::Kind::kText ? text_in(node.text, style) : scalar_in(node, style);
    return;
  }
  const auto break_line = [&] {
    if (style.indent > 0) text.append("\n").append(style.margin, ' ');
  };
  text += is_object ? '{' : '[';
  style.margin += style.indent;
  for (size_t index = 0; index < node.items.size(); ++index) {
    if (index > 0) text += style.compact || style.indent > 0 ? "," : ", ";
    break_line();
    if (is_object) text += text_in(node.keys[index], style) + (style.compact ? ":" : ": ");
    write_node(node.items[index], style, text);
  }
  style.margin -= style.indent;
  if (!node.items.empty()) break_line();
  text += is_object ? '}' : ']';
}

}  // namespace

std::string json_quoted(std::string_view text) {
  constexpr std::string_view kHexDigits = "0123456789abcdef";
  std::string quoted = "\"";
  for (const char byte : text) {
    const size_t letter = kEscapedBytes.find(byte);
    if (letter != std::string_view::npos && byte != '/') {
      quoted += {'\\', kEscapeLetters[letter]};
    } else if (static_cast<uint8_t>(byte) < ' ') {
      quoted += "\\u00";
      quoted += {kHexDigits[byte / kHexadecimal], kHexDigits[byte % kHexadecimal]};
    } else {
      quoted += byte;
    }
  }
  return quoted + '"';
}

Json Json::parse(std::string_view text) {
  auto root = std::make_shared<Node>();
  JsonParser parser(text, /*takes_python=*/false);
  parser.read(*root, 0);
  parser.skip_space();
  require(text.empty(), kBadJson);
  return Json(std::move(root));
}

Json Json::parse_start(std::string_view& rest) {
  auto root = std::make_shared<Node>();
  JsonParser(rest, /*takes_python=*/true).read(*root, 0);
  return Json(std::move(root));
}

Json Json::parse_argument(std::string_view text, const std::string& name) {
  try {
    return parse(text);
  } catch (const Damage& how) {
    throw bad_argument(name + ": " + how.what() + ". Give valid JSON, in UTF-8.");
  }
}

// Of two with one key, the later counts.
Json Json::operator[](std::string_view key) const {
  for (size_t index = is_object() ? node_->keys.size() : 0; index-- > 0;) {
    if (node_->keys[index] == key) return child(index);
  }
  return {};
}

std::vector<Json> Json::items() const {
  require(is_null() || is_list(), "its JSON lacks a list");
  std::vector<Json> found(is_null() ? 0 : node_->items.size());
  for (size_t index = 0; index < found.size(); ++index) found[index] = child(index);
  return found;
}

std::vector<std::pair<std::string_view, Json>> Json::members() const {
  require(is_null() || is_object(), "its JSON lacks an object");
  std::vector<std::pair<std::string_view, Json>> found(is_null() ? 0 : node_->items.size());
  for (size_t index = 0; index < found.size(); ++index) {
    found[index] = {node_->keys[index], child(index)};
  }
  return found;
}

std::string_view Json::text() const {
  require(is_text(), "its JSON lacks a text");
  return node_->text;
}

double Json::number() const {
  require(kind() == Kind::kNumber, "its JSON lacks a number");
  const std::string& digits = node_->text;
  const char* end = digits.data() + digits.size();
  int64_t whole = 0;
  const auto [stop, error] = std::from_chars(digits.data(), end, whole);
  if (stop == end && error == std::errc()) return static_cast<double>(whole);
  // strtod follows the app's locale, and Apple's from_chars reads no fractions before iOS 26.
  std::istringstream stream(digits);
  stream.imbue(std::locale::classic());
  double value = 0;
  stream >> value;
  return value;
}

int32_t Json::integer(int32_t least, int32_t most) const {
  const double found = number();
  require(found >= least && found <= most && found == std::floor(found),
          "its JSON has a number out of range");
  return static_cast<int32_t>(found);
}

size_t Json::count() const {
  constexpr double kLargestExact = 0x1p53;
  const double found = number();
  require(found >= 0 && found <= kLargestExact && found == std::floor(found),
          "its JSON has a count out of range");
  return static_cast<size_t>(found);
}

std::optional<bool> Json::flag() const {
  if (is_null()) return std::nullopt;
  return kind() == Kind::kBoolean ? node_->text == "true" : integer(0, 1) == 1;
}

std::string Json::written(const JsonStyle& style) const {
  std::string text;
  if (!node_) return "null";
  write_node(*node_, style, text);
  return text;
}

}  // namespace ane_llama
