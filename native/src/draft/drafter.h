// A tree of draft tokens for the rows that a decode step would leave idle.
// ane_llama/runtime/drafting.py is the reference.
#pragma once

#include "draft/sources.h"
#include "step/input_manager.h"

namespace ane_llama {

class Drafter {
 public:
  Drafter(NgramTable shipped, size_t rows);
  // Forgets all but the file's table. Call it before the first step.
  void reset();
  void extend(int32_t token);
  // Remembers a step's predictions, and extends the text by the rows that were kept.
  void learn(const Signature& signature, const Tensors& outputs, const Rows& rows, const Ids& path);
  // The likeliest tree of at most `room` levels.
  void draft(int32_t root, size_t room, Rows& rows);

 private:
  struct Node {
    Context context;  // through its own token
    double chance;    // of being reached
    uint32_t number;  // in the order of their finding
    uint32_t parent;  // its number
  };
  void choose_level(uint32_t first_number);
  void add_children(const Node& parent);
  int32_t row_of(uint32_t number) const;

  Sources sources_;
  size_t rows_;
  Context text_{};
  uint32_t found_ = 0;
  // These keep their memory from step to step.
  std::vector<Node> best_;   // the likeliest first
  std::vector<Node> level_;  // the nodes whose children come next
  std::vector<Context> contexts_;
};

}  // namespace ane_llama
