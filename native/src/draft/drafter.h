// A tree of guesses for the rows that a decode step would leave idle. ane_llama/runtime/drafting.py
// is the reference.
#pragma once

#include "draft/guesses.h"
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
    double chance;
    uint32_t number, parent;  // in the order of their finding
  };
  void add_children(const Node& parent);

  Guesses guesses_;
  size_t rows_;
  Context text_{};
  uint32_t found_ = 0;
  std::vector<Node> best_, growing_;
  std::vector<Context> contexts_;
};

}  // namespace ane_llama
