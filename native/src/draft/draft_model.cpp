#include "draft/draft_model.h"

#include <algorithm>

#include "params.h"

namespace ane_llama {

DraftModel::DraftModel(Session& session, const InputManager& large)
    : session_(session), large_(large), all_ids_(whole_parts(session.signature())) {
  const size_t rows = session.signature().most_rows;
  for (Ids* ids : {&path_, &rows_.tokens, &rows_.parents}) ids->reserve(rows);
  tops_.reserve(rows);
}

int32_t DraftModel::own(int32_t token) const {
  return std::min(token, static_cast<int32_t>(session_.signature().vocab_size - 1));
}

size_t DraftModel::step_rows() const {
  return std::min(session_.signature().seq_length, session_.manager().room());
}

void DraftModel::start(size_t expected_tokens) {
  const ane_llama_params defaults = resolved(ane_llama_default_params(), session_.signature());
  session_.manager().reuse(large_.ids(), {static_cast<size_t>(defaults.n_sinks)});
  session_.manager().reserve(large_.ids().size() + expected_tokens);
}

void DraftModel::take_chain(size_t count) {
  const size_t position = session_.manager().ids().size();
  for (Ids* ids : {&path_, &rows_.tokens, &rows_.parents}) ids->clear();
  for (int32_t row = 0; row < static_cast<int32_t>(count); ++row) {
    rows_.tokens.push_back(own(large_.ids()[position + row]));
    rows_.parents.push_back(row - 1);
    path_.push_back(row);
  }
}

const std::vector<Top>& DraftModel::forecast(const Rows& tree) {
  InputManager& manager = session_.manager();
  // The text's last few tokens share the tree's call.
  while (2 * left() >= step_rows()) {
    take_chain(manager.prompt_step(left()));
    manager.commit(session_.run_body(rows_), path_);
  }
  const size_t lead = left();
  const size_t count = std::min(tree.tokens.size(), step_rows() - lead);
  take_chain(lead);
  for (size_t row = 0; row < count; ++row) {
    rows_.tokens.push_back(own(tree.tokens[row]));
    rows_.parents.push_back(tree.parents[row] + static_cast<int32_t>(lead));
  }
  path_.push_back(static_cast<int32_t>(lead));
  const Tensors& body_outputs = session_.run_body(rows_);
  const Tensors& outputs = session_.run_head(body_outputs, 0, lead + count);
  manager.commit(body_outputs, path_);

  tops_.clear();
  for (size_t row = lead; row < lead + count; ++row) {
    tops_.push_back(top_logits(session_.signature(), outputs, row, row, all_ids_));
  }
  return tops_;
}

}  // namespace ane_llama
