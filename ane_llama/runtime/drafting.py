"""A tree of draft tokens for the rows that a decode step would leave idle. No draft model.

The sources in `draft_sources.py` vote on what follows each node, and the tree holds the nodes
that are likeliest to be reached. A wrong draft token costs nothing but its row.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ane_llama.pte.draft_votes import FITTED_VOTES
from ane_llama.pte.ngram_table import (
    FULL_STRENGTH,
    STRENGTH_BITS,
    WIDTH,
    NgramTable,
    as_proposals,
    draft_probs,
)
from ane_llama.runtime.draft_sources import CONTEXT_LENGTH, Sources
from ane_llama.runtime.grammar import Grammar
from ane_llama.runtime.top_logits import top_logits

# A ballot is one integer: a node, a token and its votes. So a plain sort groups a token's votes.
_TOKEN_BITS = 24
_VOTE_BITS = 16
_TOKEN_MASK = (1 << _TOKEN_BITS) - 1
_VOTE_MASK = (1 << _VOTE_BITS) - 1

# Where a grammar allows only this many tokens, all are drafted, each with a share of the chance
# that no source accounts for.
_FEW_CHOICES = 64
_SHARE_PER_CHOICE = 0.05


class _Children(NamedTuple):
    """Candidates to follow the nodes of one level."""

    nodes: np.ndarray  # the parent's index in its level
    tokens: np.ndarray
    chances: np.ndarray  # of following the parent


class _Tree:
    """Every node found so far, of which the likeliest `rows` will be drafted."""

    def __init__(self, root: int, rows: int):
        self.tokens = np.array([root])
        self._parents = np.array([-1])
        self._chances = np.ones(1)  # of being reached
        self._best = np.array([0])
        self._rows = rows
        self.level = np.array([0])  # the nodes whose children come next

    def grow(self, children: _Children) -> np.ndarray:
        """Add the next level. Returns the index of each of its nodes' parent in the level above."""
        parents = self.level[children.nodes]
        chances = children.chances * self._chances[parents]
        to_beat = self._chances[self._best[-1]] if len(self._best) == self._rows else 0
        added = np.flatnonzero(chances > to_beat)

        first_added = len(self.tokens)
        self.tokens = np.concatenate([self.tokens, children.tokens[added]])
        self._parents = np.concatenate([self._parents, parents[added]])
        self._chances = np.concatenate([self._chances, chances[added]])
        # No child is likelier than its parent, so a stable sort puts every node after its parent.
        self._best = (-self._chances).argsort(stable=True)[: self._rows]

        # The children of a level's least likely nodes would seldom get a row.
        widest_level = max(self._rows // 3, 2)
        self.level = self._best[self._best >= first_added][:widest_level]
        return children.nodes[added[self.level - first_added]]

    def as_rows(self) -> tuple[list[int], list[int]]:
        row_of_node = np.full(len(self.tokens) + 1, -1)  # the spare last one is the root's parent
        row_of_node[self._best] = np.arange(len(self._best))
        parent_rows = row_of_node[self._parents[self._best]]
        return self.tokens[self._best].tolist(), parent_rows.tolist()


class Drafter:
    def __init__(self, shipped: NgramTable | None = None):
        votes = shipped.votes if shipped else FITTED_VOTES
        self._votes = np.repeat(votes.by_source, WIDTH)
        self._unknown_score = float(votes.unknown) ** 2
        self._sources = Sources(shipped)
        self._context = np.zeros((1, CONTEXT_LENGTH), np.int64)

    def extend(self, tokens: Sequence[int]) -> None:
        """Add tokens to the text."""
        for token in tokens:
            self._sources.add_text(self._context[0], token)
            self._context = _after(self._context, np.array([token]))

    def learn(self, tokens: Sequence[int], parents: Sequence[int], parts: Sequence[Tensor]) -> None:
        """Remember the predictions of a step whose root follows the text. `parts` are logits."""
        logits, ids = top_logits(parts, WIDTH)
        probs = draft_probs(logits).nan_to_num(0)
        self.remember(tokens, parents, as_proposals(ids.numpy(), probs.numpy()))

    def remember(
        self, tokens: Sequence[int], parents: Sequence[int], proposals: np.ndarray
    ) -> None:
        """`proposals` holds each row's proposals."""
        # The text's last tokens go before the rows, as the root's ancestors.
        nodes = np.concatenate([self._context[0, ::-1], np.add(tokens, 1)])
        text_parents = np.arange(-1, CONTEXT_LENGTH - 1)
        parent_of = np.concatenate([text_parents, np.add(parents, CONTEXT_LENGTH)])
        ancestors = [np.arange(CONTEXT_LENGTH, len(nodes))]
        while len(ancestors) < CONTEXT_LENGTH:
            ancestors.append(parent_of[ancestors[-1]])
        contexts = nodes[np.stack(ancestors, axis=1)]
        self._sources.add_predictions(contexts, proposals)

    def draft(
        self, root: int, rows: int, room: int, grammar: Grammar | None = None
    ) -> tuple[list[int], list[int]]:
        """A likely tree of at most `rows` tokens and `room` levels: its tokens, and their parents.

        `grammar` is the state after the root. The tokens that it forces cannot miss.
        """
        tree = _Tree(root, rows)
        contexts = _after(self._context, tree.tokens)
        states = [grammar]
        for _ in range(min(room, rows) - 1):
            children = self._children(contexts)
            if grammar:
                children = _constrained(children, states)
            above = tree.grow(children)
            if len(above) == 0:
                break
            tokens = tree.tokens[tree.level]
            contexts = _after(contexts[above], tokens)
            if grammar:
                steps = zip(above.tolist(), tokens.tolist(), strict=True)
                states = [_advanced(states[node], token) for node, token in steps]
        return tree.as_rows()

    def _children(self, contexts: np.ndarray) -> _Children:
        """Count the sources' votes on what follows each context."""
        proposals = self._sources.propose(contexts).reshape(len(contexts), -1).astype(np.int64)
        votes = (proposals & FULL_STRENGTH) * self._votes[: proposals.shape[1]]
        nodes = np.arange(len(contexts))[:, None]
        candidates = nodes << _TOKEN_BITS | proposals >> STRENGTH_BITS
        ballots = (candidates << _VOTE_BITS | votes).ravel().compress(votes.ravel() > 0)
        ballots.sort()

        candidates = ballots >> _VOTE_BITS
        previous = np.concatenate([[-1], candidates[:-1]])
        starts = np.flatnonzero(candidates != previous)
        scores = np.square(np.add.reduceat(ballots & _VOTE_MASK, starts))
        candidates = candidates[starts]

        nodes = candidates >> _TOKEN_BITS
        totals = np.bincount(nodes, scores) + self._unknown_score
        return _Children(nodes, candidates & _TOKEN_MASK, scores / totals[nodes])


def _after(contexts: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    return np.concatenate([tokens[:, None] + 1, contexts[:, :-1]], axis=1)


def _advanced(state: Grammar | None, token: int) -> Grammar | None:
    return state.after(token) if state else None


def _constrained(children: _Children, states: list[Grammar | None]) -> _Children:
    """The children that the grammar leaves, given its state at each node."""
    nodes, tokens, chances = [], [], []
    for node, state in enumerate(states):
        own = children.nodes == node
        allowed, allowed_chances = _allowed(state, children.tokens[own], children.chances[own])
        nodes.append(np.full(len(allowed), node))
        tokens.append(allowed)
        chances.append(allowed_chances)
    return _Children(np.concatenate(nodes), np.concatenate(tokens), np.concatenate(chances))


def _allowed(
    state: Grammar | None, tokens: np.ndarray, chances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """One node's children under the grammar, and their chances."""
    if state is None or state.finished:
        return tokens[:0], chances[:0]
    forced = state.forced()
    if forced:
        return np.array(forced[:1]), np.ones(1)
    mask = state.draftable()
    kept = (tokens < len(mask)) & mask[tokens.clip(max=len(mask) - 1)]
    unknown = max(1 - chances.sum(), 1e-6)
    if np.count_nonzero(mask) > _FEW_CHOICES:
        return tokens[kept], chances[kept] / (chances[kept].sum() + unknown)
    choices = np.flatnonzero(mask)  # such as an enum's: one of them must come
    shares = np.full(len(choices), _SHARE_PER_CHOICE * unknown)
    shares[choices.searchsorted(tokens[kept])] += chances[kept]
    return choices, shares / (shares.sum() or 1)
