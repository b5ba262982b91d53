"""A tree of draft tokens for the rows that a decode step would leave idle.

A small network weighs the evidence on what follows each node, and the tree holds the nodes that
are likeliest to be reached. A wrong draft token costs nothing but its row. A draft model, if
there is one, looks over that tree in one call, and the tree is grown again with its forecasts.
"""

from typing import NamedTuple

import numpy as np

from ane_llama.pte.draft_scorer import (
    BEST_COPY,
    CANDIDATE_FEATURES,
    HIT_RATE,
    NODE_FEATURES,
    fitted_scorer,
)
from ane_llama.pte.ngram_table import NgramTable
from ane_llama.runtime.draft_evidence import TOKEN_BITS, Candidates, Evidence, Level
from ane_llama.runtime.draft_model import DraftModel
from ane_llama.runtime.draft_places import depths_of
from ane_llama.runtime.grammar import Grammar

_MOST_LOG_ODDS = 30  # against the unknown
_TILE = 4  # rows that a CPU's kernels compute at once, so that fewer take as long
_TRUST_POWER = 4  # a copy then has half of the chance after about 26 hits
_MODEL_SHARE = 0.7  # of a chance, where the draft model has a forecast
_ENOUGH_TOKENS = 8  # a tree that is expected to give more, as in a copy, needs no forecast

# Where a grammar allows only this many tokens, all are drafted, each with a share of the chance
# that no source accounts for.
_FEW_CHOICES = 64
_SHARE_PER_CHOICE = 0.05


class _Children(NamedTuple):
    """Candidates to follow the nodes of one level."""

    nodes: np.ndarray  # the parent's index in its level
    tokens: np.ndarray
    chances: np.ndarray  # of following the parent


# By a node's depth and context: the ids that the draft model expects next, and their chances.
_Forecasts = dict[tuple[int, bytes], tuple[np.ndarray, np.ndarray]]


class _Tree:
    """Every node found so far, of which the likeliest `rows` will be drafted."""

    def __init__(self, root: int, rows: int, row_cost: float):
        self.tokens = np.array([root])
        self._parents = np.array([-1])
        self._chances = np.ones(1)  # of being reached
        self._best = np.array([0])
        self._rows, self._row_cost = rows, row_cost
        self.level = np.array([0])  # the nodes whose children come next

    def grow(self, children: _Children) -> np.ndarray:
        """Add the next level. Returns the index of each of its nodes' parent in the level above."""
        parents = self.level[children.nodes]
        chances = children.chances * self._chances[parents]
        is_full = len(self._best) == self._rows
        to_beat = self._chances[self._best[-1]] if is_full else self._row_cost / _TILE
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

    @property
    def expected_tokens(self) -> float:
        return self._chances[self._paying()].sum()

    def _paying(self) -> np.ndarray:
        """The first tile, and those that are expected to give more tokens than they cost."""
        count = _TILE
        while self._chances[self._best[count : count + _TILE]].sum() > _TILE * self._row_cost:
            count += _TILE
        return self._best[:count]

    def as_rows(self) -> tuple[list[int], list[int]]:
        nodes = self._paying()
        row_of_node = np.full(len(self.tokens) + 1, -1)  # the spare last one is the root's parent
        row_of_node[nodes] = np.arange(len(nodes))
        return self.tokens[nodes].tolist(), row_of_node[self._parents[nodes]].tolist()


class Drafter:
    """Its `evidence` is shown the prompt and every step."""

    def __init__(
        self,
        shipped: NgramTable | None = None,
        row_cost: float = 0.0,
        model: DraftModel | None = None,
    ):
        """With a `row_cost`, a draft has only the rows that are likely to pay."""
        self._scorer = shipped.scorer if shipped else fitted_scorer()
        self._row_cost, self._model = row_cost, model
        self.evidence = Evidence(shipped)

    @property
    def bytes_read(self) -> int:
        """A count that its draft model's calls add to."""
        return self._model.bytes_read if self._model else 0

    def draft(
        self, root: int, rows: int, room: int, grammar: Grammar | None = None
    ) -> tuple[list[int], list[int]]:
        """A likely tree of at most `rows` tokens and `room` levels: its tokens, and their parents.

        `grammar` is the state after the root. The tokens that it forces cannot miss.
        """
        tree = self._grown(root, rows, room, grammar, {})
        if self._model and min(rows, room) > 1 and tree.expected_tokens < _ENOUGH_TOKENS:
            forecasts = self._forecasts(self._model, *tree.as_rows())
            tree = self._grown(root, rows, room, grammar, forecasts)
        return tree.as_rows()

    def _forecasts(self, model: DraftModel, tokens: list[int], parents: list[int]) -> _Forecasts:
        contexts = (context.tobytes() for context in self.evidence.contexts_of(tokens, parents))
        nodes = zip(depths_of(parents), contexts, strict=True)
        return dict(zip(nodes, zip(*model.forecast(tokens, parents), strict=True), strict=False))

    def _grown(
        self, root: int, rows: int, room: int, grammar: Grammar | None, forecasts: _Forecasts
    ) -> _Tree:
        tree = _Tree(root, rows, self._row_cost)
        level = self.evidence.root(root)
        states = [grammar]
        for _ in range(min(room, rows) - 1):
            children = self._children(level)
            if forecasts:
                children = _blended(children, level, forecasts)
            if grammar:
                children = _constrained(children, states)
            above = tree.grow(children)
            if len(above) == 0:
                break
            tokens = tree.tokens[tree.level]
            level = self.evidence.below(level, above, tokens)
            if grammar:
                steps = zip(above.tolist(), tokens.tolist(), strict=True)
                states = [_advanced(states[node], token) for node, token in steps]
        return tree

    def _children(self, level: Level) -> _Children:
        nodes, tokens, features, node_features = found = self.evidence.candidates(level)
        scores, of_unknown = self._scorer.scores(features, nodes, node_features)
        odds = np.exp(np.minimum(scores - of_unknown[nodes], _MOST_LOG_ODDS))
        chances = odds / (np.bincount(nodes, odds)[nodes] + 1)
        trust = _trust_in_copy(found)
        return _Children(nodes, tokens, chances * (1 - np.bincount(nodes, trust)[nodes]) + trust)


def _trust_in_copy(found: Candidates) -> np.ndarray:
    """The share of each node's chances that goes to a long copy, whatever the scorer says.

    The scorer believes a model that is sure on rejected rows, even against a hundred hits.
    """
    strengths = found.features[:, CANDIDATE_FEATURES.index(BEST_COPY)]
    hit_rates = found.node_features[found.nodes, NODE_FEATURES.index(HIT_RATE)]
    return (strengths * hit_rates) ** _TRUST_POWER


def _blended(children: _Children, level: Level, forecasts: _Forecasts) -> _Children:
    shares, found = np.ones(len(level.contexts)), []
    for node, context in enumerate(level.contexts):
        forecast = forecasts.get((level.depth, context.tobytes()))
        if forecast:
            ids, chances = forecast
            shares[node] -= _MODEL_SHARE
            found.append(_Children(np.full(len(ids), node), ids, _MODEL_SHARE * chances))
    own = children._replace(chances=children.chances * shares[children.nodes])
    nodes, tokens, chances = map(np.concatenate, zip(own, *found, strict=True))
    pairs, places = np.unique(nodes << TOKEN_BITS | tokens, return_inverse=True)
    return _Children(*np.divmod(pairs, 1 << TOKEN_BITS), np.bincount(places, chances))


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
