// The flags of ane-llama-run.
#pragma once

#include <ane_llama.h>

#include <string>
#include <vector>

struct Options {
  std::string model, prompt = "Once upon a time,";
  const char* system = nullptr;
  std::vector<const char*> stops;
  bool chat = false, json = false, help = false;
  ane_llama_params params = ane_llama_default_params();
};

extern const char* const kUsage;

// The result points into `words`.
Options parse_options(const std::vector<const char*>& words);
