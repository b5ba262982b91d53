// What ane-llama-run prints: results on stdout, and notes on stderr.
#pragma once

#include <string>

#include "options.h"

// False if it could not be written.
bool show(std::string text);
void show_reasoning(std::string text);
// As a JSON string.
std::string json_text(std::string_view text);

void warn_of_unused_flags(const Options& options, const ane_llama_model* model);

// These are about the model's last call.
void print_json(const ane_llama_model* model);
void report(const Options& options, const ane_llama_model* model);
