// A JSON schema as rules. Every text that fits them is valid, and is on one line, with the
// properties in the schema's order. A keyword that is not enforced is refused by name.
#pragma once

#include <map>

#include "file/json.h"
#include "grammar/scalars.h"

namespace ane_llama {

struct Spelling {
  bool loose = false;             // the space after a comma or a colon may be left out
  bool python_constants = false;  // True, False and None are allowed too
  bool python_strings = false;    // and single quotes
};

struct Property {
  std::string_view key;
  Json schema;
  bool is_required;
};

class SchemaRules {
 public:
  // `what` names the schema in a refusal.
  SchemaRules(Rules& rules, Json root, std::string what, Spelling spelling = {});

  // With a `closing_tag`, a string has no quotes or escapes, and ends at that tag.
  Rule value(const Json& schema, std::string_view closing_tag = {});
  // The described ones, and any other that is required.
  std::vector<Property> properties(const Json& schema) const;
  // Refuses all keywords but these and those that only describe.
  void allow_only(const Json& schema, std::string_view keywords,
                  std::string_view beside = {}) const;
  Error refusal(const std::string& why) const;

 private:
  Rule unchecked_value(const Json& schema, std::string_view closing_tag);
  Rule reference(const Json& schema, std::string_view closing_tag);
  Json target(std::string_view address) const;
  Rule alternatives(const Json& schema, std::string_view keyword, std::string_view closing_tag);
  Rule constants(const Json& schema, std::string_view closing_tag);
  Rule constant(const Json& value);
  Rule of_type(std::string_view type, const Json& schema, std::string_view closing_tag);
  Rule string(const Json& schema, std::string_view closing_tag);
  Rule array(const Json& schema);
  Rule object(const Json& schema);
  Rule separator(std::string_view mark);

  Rules& rules_;
  Json root_;
  std::string what_;
  Spelling spelling_;
  Rule character_, single_quoted_character_;
  std::map<std::pair<std::string, bool>, Rule> references_;  // by address, and whether it is bare
  size_t depth_ = 0;
};

}  // namespace ane_llama
