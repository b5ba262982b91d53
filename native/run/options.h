// The flags of ane-llama-run.
#pragma once

#include <ane_llama.h>

#include <string>
#include <vector>

struct Options {
  std::string model;
  std::string prompt = "Once upon a time,";
  const char* system = nullptr;
  const char* json_schema = nullptr;  // a path
  const char* draft_model = nullptr;
  const char* prompt_cache = nullptr;
  std::vector<const char*> stops;
  bool chat = false;
  bool json = false;
  bool help = false;
  ane_llama_params params = ane_llama_default_params();  // without the stop texts
  std::vector<std::string> sampling_flags;  // those given that greedy decoding does not use
};

extern const char* const kUsage;

// The result points into `words`.
Options parse_options(const std::vector<const char*>& words);
