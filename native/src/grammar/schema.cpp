#include "grammar/schema.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "text/unicode.h"

namespace ane_llama {
namespace {

// Lists of keywords, with a space on each side of each. The notes say nothing of what is valid.
constexpr std::string_view kNotes =
    " title description default examples deprecated readOnly writeOnly $comment $schema $id $defs "
    "definitions ";
constexpr std::string_view kEnforced =
    " type properties required additionalProperties items prefixItems minItems maxItems minLength "
    "maxLength format minimum maximum exclusiveMinimum exclusiveMaximum ";
constexpr std::array kTypes = {"string", "number", "boolean", "null", "array", "object"};

bool is_listed(std::string_view word, std::string_view list) {
  return list.find(" " + std::string(word) + " ") != std::string_view::npos;
}

std::vector<std::string_view> types_of(const Json& schema) {
  const Json stated = schema["type"];
  if (stated.is_null()) return {kTypes.begin(), kTypes.end()};
  std::vector<std::string_view> types;
  for (const Json& type : stated.is_list() ? stated.items() : std::vector{stated})
    types.push_back(type.text());
  return types;
}

bool has_type(const Json& value, std::string_view type) {
  constexpr std::array kNames = {"null", "boolean", "number", "string", "array", "object"};
  if (type != "integer") return type == kNames.at(static_cast<size_t>(value.kind()));
  return value.kind() == Json::Kind::kNumber && value.number() == std::floor(value.number());
}

uint64_t count_or(const Json& count, uint64_t otherwise) {
  return count.is_null() ? otherwise : count.count();
}

Bounds bounds_of(const Json& schema) {
  const Bounds none;
  const auto stated = [&](const char* key, double otherwise) {
    return schema.has(key) ? schema[key].number() : otherwise;
  };
  const auto inside = [&](const char* key, double otherwise) {
    return schema.has(key) ? std::nextafter(schema[key].number(), -otherwise) : otherwise;
  };
  return {std::max(stated("minimum", none.least), inside("exclusiveMinimum", none.least)),
          std::min(stated("maximum", none.most), inside("exclusiveMaximum", none.most))};
}

// Then a value fits one at most. Each has its own type, or its own constant text.
bool are_disjoint(const std::vector<Json>& schemas) {
  std::set<std::string> types, texts;
  for (const Json& schema : schemas) {
    if (schema.has("$ref")) return false;
    if (schema["const"].is_text()) {
      if (!texts.emplace(schema["const"].text()).second) return false;
      continue;
    }
    for (const std::string_view type : types_of(schema)) {
      if (!types.emplace(type == "integer" ? "number" : type).second) return false;
    }
  }
  return texts.empty() || types.count("string") == 0;
}

}  // namespace

SchemaRules::SchemaRules(Rules& rules, Json root, std::string what, Spelling spelling)
    : rules_(rules),
      root_(std::move(root)),
      what_(std::move(what)),
      spelling_(spelling),
      character_(string_character_rule(rules, "\"")),
      single_quoted_character_(string_character_rule(rules, "'")) {}

Error SchemaRules::refusal(const std::string& why) const {
  return bad_argument(what_ + " cannot be enforced: " + why + ". Leave that part out.");
}

void SchemaRules::allow_only(const Json& schema, std::string_view keywords,
                             std::string_view beside) const {
  for (const auto& [key, ignored] : schema.members()) {
    // An inner $id would change what references mean.
    const bool is_note =
        key == "$id" ? depth_ <= 1 : is_listed(key, kNotes) || starts_with(key, "x-");
    if (is_note || key == beside || is_listed(key, keywords)) continue;
    const std::string place = beside.empty() ? "" : " beside " + json_quoted(beside);
    throw refusal("this runner lacks " + json_quoted(key) + place);
  }
}

Rule SchemaRules::value(const Json& schema, std::string_view closing_tag) {
  constexpr size_t kDeepestSchema = 100;
  if (++depth_ > kDeepestSchema) throw too_complex();
  try {
    const Rule rule = unchecked_value(schema, closing_tag);
    --depth_;
    return rule;
  } catch (const Damage&) {
    constexpr size_t kExcerptBytes = 200;
    std::string excerpt;
    Utf8Stream().push(schema.written().substr(0, kExcerptBytes), excerpt);
    throw refusal("a keyword has a value of the wrong kind, in " + excerpt);
  }
}

Rule SchemaRules::unchecked_value(const Json& schema, std::string_view closing_tag) {
  if (!schema.is_object()) {
    if (!schema.flag().value_or(true)) return rules_.choice({});
    const auto [found, is_new] =
        references_.try_emplace({"", !closing_tag.empty()}, rules_.choice({}));
    const Rule anything = found->second;
    if (is_new) {
      for (const char* type : kTypes) rules_.add_way(anything, of_type(type, {}, closing_tag));
    }
    return anything;
  }
  if (schema.has("$ref")) return reference(schema, closing_tag);
  for (const char* keyword : {"anyOf", "oneOf", "allOf"}) {
    if (schema.has(keyword)) return alternatives(schema, keyword, closing_tag);
  }
  if (schema.has("const") || schema.has("enum")) return constants(schema, closing_tag);
  allow_only(schema, kEnforced);
  std::vector<Rule> ways;
  for (const std::string_view type : types_of(schema))
    ways.push_back(of_type(type, schema, closing_tag));
  return rules_.choice(std::move(ways));
}

Rule SchemaRules::reference(const Json& schema, std::string_view closing_tag) {
  allow_only(schema, "", "$ref");
  const std::string address(schema["$ref"].text());
  const Json meant = target(address);
  const auto [found, is_new] =
      references_.try_emplace({address, !closing_tag.empty()}, rules_.choice({}));
  const Rule rule = found->second;
  if (is_new) rules_.add_way(rule, value(meant, closing_tag));
  return rule;
}

Json SchemaRules::target(std::string_view address) const {
  std::string_view rest = address;
  Json found = remove_start(rest, "#") ? root_ : Json();
  while (remove_start(rest, "/")) {
    const std::string_view step = rest.substr(0, rest.find('/'));
    found = found[replaced(replaced(step, "~1", "/"), "~0", "~")];
    rest.remove_prefix(step.size());
  }
  if (found.is_null() || !rest.empty()) {
    throw refusal("the \"$ref\" " + json_quoted(address) + " is not to a key of the schema");
  }
  return found;
}

Rule SchemaRules::alternatives(const Json& schema, std::string_view keyword,
                               std::string_view closing_tag) {
  allow_only(schema, "", keyword);
  const std::vector<Json> parts = schema[keyword].items();
  if (keyword == "allOf" && parts.size() != 1)
    throw refusal("this runner lacks \"allOf\" of several");
  if (keyword == "oneOf" && !are_disjoint(parts)) {
    throw refusal(R"(the cases of a "oneOf" may overlap, which only "anyOf" allows)");
  }
  std::vector<Rule> ways;
  ways.reserve(parts.size());
  for (const Json& part : parts) ways.push_back(value(part, closing_tag));
  return rules_.choice(std::move(ways));
}

Rule SchemaRules::constants(const Json& schema, std::string_view closing_tag) {
  const bool is_one = schema.has("const");
  allow_only(schema, " type ", is_one ? "const" : "enum");
  const std::vector<std::string_view> types = types_of(schema);
  std::vector<Rule> ways;
  for (const Json& each : is_one ? std::vector{schema["const"]} : schema["enum"].items()) {
    const auto fits = [&each](std::string_view type) { return has_type(each, type); };
    if (std::none_of(types.begin(), types.end(), fits)) continue;
    const bool is_bare = !closing_tag.empty() && each.is_text();
    ways.push_back(is_bare ? rules_.text(each.text()) : constant(each));
  }
  return rules_.choice(std::move(ways));
}

Rule SchemaRules::constant(const Json& value) {
  JsonStyle style;
  style.python_constants = spelling_.python_constants;
  const Rule double_quoted = rules_.text(value.written(style));
  style.python_strings = spelling_.python_strings;
  return rules_.choice(
      {rules_.text(value.written()), double_quoted, rules_.text(value.written(style))});
}

Rule SchemaRules::of_type(std::string_view type, const Json& schema, std::string_view closing_tag) {
  if (type == "string") return string(schema, closing_tag);
  if (type == "integer") return integer_rule(rules_, bounds_of(schema));
  if (type == "number") return number_rule(rules_, bounds_of(schema));
  if (type == "array") return array(schema);
  if (type == "object") return object(schema);
  if (type == "null") return constant({});
  if (type != "boolean") throw refusal("there is no type " + json_quoted(type));
  return rules_.choice({constant(Json::parse("true")), constant(Json::parse("false"))});
}

Rule SchemaRules::string(const Json& schema, std::string_view closing_tag) {
  const bool has_length = schema.has("minLength") || schema.has("maxLength");
  std::optional<Rule> format;
  if (schema.has("format")) {
    if (has_length) throw refusal("this runner lacks a length beside \"format\"");
    format = format_rule(rules_, schema["format"].text());
    if (!format) throw refusal("this runner lacks the \"format\" " + schema["format"].written());
  }
  const auto within = [&](std::string_view quote, Rule character) {
    const Rule run = rules_.repeat(character, count_or(schema["minLength"], 0),
                                   count_or(schema["maxLength"], Rules::kEndless));
    return rules_.sequence({rules_.text(quote), format.value_or(run), rules_.text(quote)});
  };
  if (closing_tag.empty()) {
    const Rule usual = within("\"", character_);
    if (!spelling_.python_strings) return usual;
    return rules_.choice({usual, within("'", single_quoted_character_)});
  }
  // It never holds the tag's first two characters.
  const auto other = [&](size_t count) {
    return rules_.choice(
        {rules_.one_of("\t\n"), character_rule(rules_, closing_tag.substr(0, count))});
  };
  const Rule pair = rules_.sequence({rules_.text(closing_tag.substr(0, 1)), other(2)});
  return within("", has_length ? other(1) : rules_.choice({other(1), pair}));
}

Rule SchemaRules::separator(std::string_view mark) {
  const Rule space = rules_.text(" ");
  return rules_.sequence({rules_.text(mark), spelling_.loose ? rules_.optional(space) : space});
}

Rule SchemaRules::array(const Json& schema) {
  const uint64_t least = count_or(schema["minItems"], 0);
  const uint64_t most = count_or(schema["maxItems"], Rules::kEndless);
  const Rule comma = separator(",");
  const Rule item = value(schema["items"]);
  std::vector<Rule> firsts;
  for (const Json& each : schema["prefixItems"].items()) firsts.push_back(value(each));
  if (firsts.empty()) firsts.push_back(item);
  firsts.resize(std::min<uint64_t>(firsts.size(), most));

  const uint64_t count = firsts.size();
  Rule rest = rules_.repeat(rules_.sequence({comma, item}), least - std::min(least, count),
                            most == Rules::kEndless ? most : most - count);
  for (size_t index = count; index-- > 0;) {
    rest = rules_.sequence({index == 0 ? rules_.text("") : comma, firsts[index], rest});
    if (index >= least) rest = rules_.optional(rest);
  }
  return rules_.sequence({rules_.text("["), rest, rules_.text("]")});
}

std::vector<Property> SchemaRules::properties(const Json& schema) const {
  std::vector<Property> found;
  const auto named = [&found](std::string_view key) {
    return std::find_if(found.begin(), found.end(),
                        [key](const Property& each) { return each.key == key; });
  };
  for (const auto& [key, ignored] : schema["properties"].members()) {
    if (named(key) == found.end()) found.push_back({key, schema["properties"][key], false});
  }
  for (const Json& key : schema["required"].items()) {
    if (named(key.text()) == found.end())
      found.push_back({key.text(), schema["additionalProperties"], true});
    named(key.text())->is_required = true;
  }
  return found;
}

Rule SchemaRules::object(const Json& schema) {
  const Rule comma = separator(",");
  const Rule colon = separator(":");
  const std::vector<Property> listed = properties(schema);
  // The members from some place on: as the object's first, and after another.
  Rule first = rules_.text("");
  Rule later = first;
  for (auto each = listed.rbegin(); each != listed.rend(); ++each) {
    const Rule here = rules_.sequence(
        {constant(Json::parse(json_quoted(each->key))), colon, value(each->schema), later});
    const Rule after_comma = rules_.sequence({comma, here});
    first = each->is_required ? here : rules_.choice({here, first});
    later = each->is_required ? after_comma : rules_.choice({after_comma, later});
  }
  if (listed.empty() && !schema.has("properties")) {
    const Rule member =
        rules_.sequence({string({}, {}), colon, value(schema["additionalProperties"])});
    const Rule others = rules_.repeat(rules_.sequence({comma, member}), 0, Rules::kEndless);
    first = rules_.optional(rules_.sequence({member, others}));
  }
  return rules_.sequence({rules_.text("{"), first, rules_.text("}")});
}

}  // namespace ane_llama
