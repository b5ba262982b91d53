"""What the drafter knows of the tokens that may follow a node of its tree.

`pte/draft_scorer.py` lists the features, in the order in which they are made here.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ane_llama.pte.draft_scorer import CANDIDATE_FEATURES, NODE_FEATURES, SOURCES
from ane_llama.pte.ngram_table import (
    FULL_STRENGTH,
    STRENGTH_BITS,
    WIDTH,
    NgramTable,
    as_proposals,
    draft_probs,
)
from ane_llama.runtime.draft_copies import Copies
from ane_llama.runtime.draft_places import Places
from ane_llama.runtime.draft_sources import CONTEXT_LENGTH, Sources
from ane_llama.runtime.top_logits import top_logits

TOKEN_BITS = 24
_LOGIT_UNIT = 15  # a logit's feature runs from -1, two of these below the best, to 1
_DEEPEST = 8
# Each prediction adds its probability to its token's interest, which loses a sixteenth each step.
_INTEREST_SHIFT = 22  # from a strength's fourth power
_FADING_SHIFT = 4
_FULL_INTEREST = 1 << 14


class Level(NamedTuple):
    """Nodes of one depth."""

    contexts: np.ndarray
    alignments: np.ndarray
    depth: int


class Candidates(NamedTuple):
    nodes: np.ndarray  # the parent's index in its level
    tokens: np.ndarray
    features: np.ndarray
    node_features: np.ndarray  # for each node of the level


class Evidence:
    def __init__(self, table: NgramTable | None):
        self._sources, self._places, self._copies = Sources(table), Places(), Copies()
        self._context = np.zeros((1, CONTEXT_LENGTH), np.int64)
        # For each id, once a step has shown how many there are.
        self._interest: np.ndarray | None = None
        self._root_logits = np.zeros(0)  # of the row that the root was sampled from
        self._best_logit = 0.0

    def extend(self, tokens: Sequence[int]) -> None:
        """Add a prompt's tokens to the text."""
        for token in tokens:
            self._add_to_context(token)
            self._copies.add(token)

    def _add_to_context(self, token: int) -> None:
        self._sources.add_text(self._context[0], token)
        self._context = _after(self._context, np.array([token]))

    def learn(
        self,
        tokens: Sequence[int],
        parents: Sequence[int],
        parts: Sequence[Tensor],
        path: Sequence[int],
    ) -> None:
        """Remember a step's logits, and add the rows that were kept to the text."""
        logits, ids = top_logits(parts, WIDTH)
        probs = draft_probs(logits).nan_to_num(0).numpy()
        proposals = as_proposals(ids.numpy(), probs)
        self._places.learn(parents, ids.numpy(), probs, len(path))
        self._sources.add_predictions(self.contexts_of(tokens, parents), proposals)
        self._root_logits = torch.cat([part[path[-1]] for part in parts]).numpy()
        self._best_logit = float(logits[path[-1], 0])
        self._add_interest(proposals.ravel().astype(np.int64))
        for row in path:
            self._add_to_context(tokens[row])
            self._copies.follow(tokens[row])

    def contexts_of(self, tokens: Sequence[int], parents: Sequence[int]) -> np.ndarray:
        # The text's last tokens go before the rows, as the root's ancestors.
        nodes = np.concatenate([self._context[0, ::-1], np.add(tokens, 1)])
        text_parents = np.arange(-1, CONTEXT_LENGTH - 1)
        parent_of = np.concatenate([text_parents, np.add(parents, CONTEXT_LENGTH)])
        ancestors = [np.arange(CONTEXT_LENGTH, len(nodes))]
        while len(ancestors) < CONTEXT_LENGTH:
            ancestors.append(parent_of[ancestors[-1]])
        return nodes[np.stack(ancestors, axis=1)]

    def _add_interest(self, proposals: np.ndarray) -> None:
        if self._interest is None:
            self._interest = np.zeros(len(self._root_logits), np.int32)
        self._interest += -self._interest >> _FADING_SHIFT
        added = (proposals & FULL_STRENGTH) ** 4 >> _INTEREST_SHIFT
        np.add.at(self._interest, proposals >> STRENGTH_BITS, added.astype(np.int32))

    def root(self, token: int) -> Level:
        text = Level(self._context, self._copies.scores, -1)
        return self.below(text, np.array([0]), np.array([token]))

    def below(self, level: Level, parents: np.ndarray, tokens: np.ndarray) -> Level:
        alignments = self._copies.after(level.alignments[parents], tokens)
        return Level(_after(level.contexts[parents], tokens), alignments, level.depth + 1)

    def candidates(self, level: Level) -> Candidates:
        """Every token that a source proposes after one of the nodes."""
        found = (
            self._sources.propose(level.contexts),
            self._places.propose(level.depth)[None].repeat(len(level.contexts), axis=0),
            self._copies.propose(level.alignments),
        )
        proposals = np.concatenate(found, axis=1)
        strengths = (proposals & FULL_STRENGTH).astype(np.float32) / FULL_STRENGTH
        proposed = nodes, sources, _ = strengths.nonzero()
        pairs = nodes << TOKEN_BITS | proposals[proposed] >> STRENGTH_BITS
        pairs, candidate_of = np.unique(pairs, return_inverse=True)
        nodes, tokens = np.divmod(pairs, 1 << TOKEN_BITS)

        features = np.zeros((len(pairs), len(CANDIDATE_FEATURES)), np.float32)
        np.add.at(features.ravel(), candidate_of * features.shape[1] + sources, strengths[proposed])
        features[:, len(SOURCES) :] = np.stack(self._traits(level, nodes, tokens), axis=1)
        return Candidates(nodes, tokens, features, self._node_features(level, strengths))

    def _traits(self, level: Level, nodes: np.ndarray, tokens: np.ndarray) -> list[np.ndarray]:
        logits = interest = np.zeros(len(tokens))
        if self._interest is not None:
            below_best = self._root_logits[tokens].astype(np.float32) - self._best_logit
            logits = np.maximum(below_best / _LOGIT_UNIT + 1, -1)
            interest = np.sqrt(np.sqrt(self._interest[tokens] / _FULL_INTEREST))
        repeats = level.contexts[nodes] == tokens[:, None] + 1
        by_depth = [logits * (level.depth == 0), logits * (level.depth > 0)]
        return [*by_depth, interest, repeats[:, 0], repeats[:, 1], repeats[:, 2:].any(1)]

    def _node_features(self, level: Level, strengths: np.ndarray) -> np.ndarray:
        features = np.empty((len(strengths), len(NODE_FEATURES)), np.float32)
        features[:, : len(SOURCES)] = strengths[:, :, 0]
        depth = min(level.depth / _DEEPEST, 1)
        features[:, len(SOURCES) :] = self._copies.hit_rate, level.depth == 0, depth
        return features


def _after(contexts: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    return np.concatenate([tokens[:, None] + 1, contexts[:, :-1]], axis=1)
