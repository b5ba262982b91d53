#include "step/saved_prompt.h"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <system_error>

#include "file/crc32.h"

namespace ane_llama {
namespace {

constexpr std::string_view kPromptMagic = "ANELLAMAPROMPT\r\n";
constexpr uint32_t kPromptVersion = 1;
// Places in the header. The checksum is of all that follows it.
constexpr size_t kVersionPlace = 16;
constexpr size_t kChecksumPlace = 20;
constexpr size_t kIndexSizePlace = 24;
constexpr size_t kIndexPlace = 32;

// However little is left of it.
void check_is_saved_prompt(const File& file, const std::string& path) {
  std::string start;
  file.read(0, std::min<uint64_t>(file.size, kPromptMagic.size()), start);
  if (file.is_regular && kPromptMagic.substr(0, start.size()) == start) return;
  throw Error(ANE_LLAMA_BAD_FILE,
              path + " is not a saved prompt, and is left as it is. Choose another name.");
}

Error stale_prompt(const std::string& path, const std::string& why) {
  return {ANE_LLAMA_STALE_PROMPT,
          "the saved prompt " + path + " " + why + ". Feed the prompt, and save it again."};
}

// mkstemp makes it for its owner alone, as befits a file that holds the prompt.
void replace_file(const std::string& path, std::initializer_list<std::string_view> blocks) {
  std::string unfinished = path + ".XXXXXX";
  const int descriptor = mkstemp(unfinished.data());
  bool is_whole = descriptor >= 0;
  for (std::string_view rest : blocks) {
    while (is_whole && !rest.empty()) {
      const ssize_t count =
          write(descriptor, rest.data(), std::min<size_t>(rest.size(), INT32_MAX));
      is_whole = count > 0 || (count < 0 && errno == EINTR);
      rest.remove_prefix(std::max<ssize_t>(count, 0));
    }
  }
  if (descriptor >= 0) is_whole = close(descriptor) == 0 && is_whole;
  if (is_whole && std::rename(unfinished.c_str(), path.c_str()) == 0) return;
  const std::string cause = std::generic_category().message(errno);
  if (descriptor >= 0) unlink(unfinished.c_str());
  throw Error(ANE_LLAMA_BAD_FILE,
              "cannot write " + path + ": " + cause + ". Choose another place.");
}

// Those that cannot rewind, which are all that a waypoint holds.
bool takes_waypoints(const Signature& signature, size_t group) {
  return signature.groups[group].kind != "kv" && signature.groups[group].kind != "lookup";
}

std::string write_states(const SavedPrompts& model, const std::vector<std::any>& snapshots,
                         bool is_waypoint, ArrayWriter& arrays) {
  std::string listed;
  auto snapshot = snapshots.begin();
  for (size_t group = 0; group < model.signature.groups.size(); ++group) {
    if (is_waypoint && !takes_waypoints(model.signature, group)) continue;
    model.manager.states()[group]->write(*snapshot++, arrays);
    append_item(json_quoted(model.signature.groups[group].name) + ": " + arrays.take_list(),
                listed);
  }
  return "{" + listed + "}";
}

std::string write_index(const SavedPrompts& model, ArrayWriter& arrays) {
  const InputManager::Snapshot snapshot = model.manager.snapshot();
  const char* eviction = snapshot.eviction.policy == ANE_LLAMA_EVICT_KEYDIFF ? "keydiff" : "sinks";
  std::string groups, ids, waypoints;
  for (const CacheGroup& group : model.signature.groups) {
    append_item(json_quoted(group.name) + R"(: {"slots": )" + std::to_string(group.slots) +
                    R"(, "eviction": )" + json_quoted(eviction) + "}",
                groups);
  }
  for (const int32_t id : snapshot.ids) append_item(std::to_string(id), ids);
  const std::string states = write_states(model, snapshot.states, /*is_waypoint=*/false, arrays);
  for (const auto& [position, taken] : snapshot.waypoints) {
    const std::string listed = write_states(model, taken, /*is_waypoint=*/true, arrays);
    append_item(json_quoted(std::to_string(position)) + ": " + listed, waypoints);
  }
  return R"({"model": )" + json_quoted(model.fingerprint) + R"(, "groups": {)" + groups +
         R"(}, "ids": [)" + ids + R"(], "n_sinks": )" + std::to_string(snapshot.eviction.n_sinks) +
         R"(, "step_ends": [0], "states": )" + states + R"(, "waypoints": {)" + waypoints + "}}";
}

InputManager::Snapshot read_snapshot(const SavedPrompts& model, const Json& index,
                                     const Bytes& data) {
  const Signature& signature = model.signature;
  InputManager::Snapshot snapshot;
  snapshot.eviction.n_sinks =
      index["n_sinks"].integer(0, static_cast<int32_t>(signature.cache_size) - 1);
  for (const auto& [name, group] : index["groups"].members()) {
    if (group["eviction"].is("keydiff")) snapshot.eviction.policy = ANE_LLAMA_EVICT_KEYDIFF;
  }
  for (const Json& id : index["ids"].items()) {
    snapshot.ids.push_back(id.integer(0, static_cast<int32_t>(signature.vocab_size) - 1));
  }
  const auto read_states = [&](const Json& listed, size_t length, bool is_waypoint) {
    std::vector<std::any> states;
    for (size_t group = 0; group < signature.groups.size(); ++group) {
      if (is_waypoint && !takes_waypoints(signature, group)) continue;
      const Arrays arrays(listed[signature.groups[group].name], data);
      states.push_back(model.manager.states()[group]->read(arrays, length, snapshot.eviction));
    }
    return states;
  };
  snapshot.states = read_states(index["states"], snapshot.ids.size(), /*is_waypoint=*/false);
  for (const auto& [digits, listed] : index["waypoints"].members()) {
    const size_t position =
        Json::parse(digits).integer(1, static_cast<int32_t>(snapshot.ids.size()));
    snapshot.waypoints[position] = read_states(listed, position, /*is_waypoint=*/true);
  }
  return snapshot;
}

}  // namespace

void check_may_save_prompt(const std::string& path) {
  if (access(path.c_str(), F_OK) == 0)
    check_is_saved_prompt(File(path, "Choose another name."), path);
}

void SavedPrompts::save(const std::string& path) const {
  check_may_save_prompt(path);
  ArrayWriter arrays;
  std::string head(kPromptMagic);
  head.resize(kIndexPlace);
  head += write_index(*this, arrays);
  head.append(-head.size() % ArrayWriter::kAlignment, ' ');
  const uint64_t index_size = head.size() - kIndexPlace;
  std::memcpy(&head[kVersionPlace], &kPromptVersion, sizeof(kPromptVersion));
  std::memcpy(&head[kIndexSizePlace], &index_size, sizeof(index_size));
  const uint32_t checksum =
      crc32_of(arrays.data(), crc32_of(std::string_view(head).substr(kIndexSizePlace)));
  std::memcpy(&head[kChecksumPlace], &checksum, sizeof(checksum));
  replace_file(path, {head, arrays.data()});
}

void SavedPrompts::load(const std::string& path) const try {
  const File file(path, "Give the path of a saved prompt.");
  check_is_saved_prompt(file, path);
  const Bytes whole = file.map(0, file.size);
  const Bytes rest = whole.from(kIndexPlace);
  const auto version = number_at<uint32_t>(whole.view(), kVersionPlace);
  if (version != kPromptVersion) {
    throw stale_prompt(path, "has version " + std::to_string(version) +
                                 ", and this release reads " + std::to_string(kPromptVersion));
  }
  const auto checksum = number_at<uint32_t>(whole.view(), kChecksumPlace);
  require(crc32_of(whole.view().substr(kIndexSizePlace)) == checksum,
          "it does not match its checksum");
  const auto index_size = number_at<uint64_t>(whole.view(), kIndexSizePlace);
  const Bytes data = rest.from(index_size);
  const Json index = Json::parse(rest.view().substr(0, index_size));
  if (!index["model"].is(fingerprint)) {
    throw stale_prompt(path, "was made by another model, or by another export of it");
  }
  for (const CacheGroup& group : signature.groups) {
    if (index["groups"][group.name]["slots"].count() == group.slots) continue;
    throw stale_prompt(path, "was made with another `cache_size`");
  }
  manager.restore(read_snapshot(*this, index, data));
  manager.take_waypoint();
} catch (const Damage& how) {
  throw stale_prompt(path, std::string("is damaged or cut off: ") + how.what());
}

}  // namespace ane_llama
