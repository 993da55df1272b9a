"""The values of one column that best match each question, by BM25.

Prompts hold the result, so the arithmetic and the order among ties must not drift.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rollmill.environments.sql.schema.words import words

_K1, _B = 1.2, 0.75  # BM25's usual constants
_MARKS_TO_SPACES = bytes(byte if byte > 127 or chr(byte).isalnum() else ord(" ") for byte in range(256))


class _Postings(NamedTuple):
    positions: NDArray[np.int64]  # of the values that hold a term
    weights: NDArray[np.float64]


def best_matches(
    texts: pa.Array, questions: Sequence[frozenset[str]], count: int
) -> dict[int, tuple[str, ...]]:
    """By position of the question, best first. Of equals, the earlier text wins."""
    postings = _term_weights(texts, list(frozenset().union(*questions))) if len(texts) else {}
    known, scores = frozenset(postings), np.zeros(len(texts))
    ranked: dict[frozenset[str], tuple[str, ...]] = {}
    matches = {}
    for position, terms in enumerate(questions):
        if shared := terms & known:
            if shared not in ranked:
                # Sorted, as a sum of floats depends on its order.
                best = _best_positions([postings[term] for term in sorted(shared)], scores, count)
                ranked[shared] = tuple(texts[at].as_py() for at in best)
            matches[position] = ranked[shared]
    return matches


def _best_positions(postings: Sequence[_Postings], scores: NDArray[np.float64], count: int) -> list[int]:
    """`scores` is scratch space, all zero before and after."""
    for positions, weights in postings:
        scores[positions] += weights
    holders = np.concatenate([each.positions for each in postings])
    totals = scores[holders]
    scores[holders] = 0
    best: list[int] = []
    while len(best) < count and (highest := totals.max()):
        best.append(int(holders[totals == highest].min()))
        totals[holders == best[-1]] = 0
    return best


def _term_weights(texts: pa.Array, vocabulary: list[str]) -> dict[str, _Postings]:
    """BM25 weights of the terms that some question uses."""
    found, owners = _words_and_owners(texts)
    terms = pc.index_in(found, pa.array(vocabulary, pa.string())).fill_null(-1).to_numpy().astype(np.int64)
    lengths = np.bincount(owners, minlength=len(texts))
    per_word = _K1 * _B * len(texts) / max(1, len(owners))
    pairs, repeats = np.unique(terms[terms >= 0] * len(texts) + owners[terms >= 0], return_counts=True)
    terms, positions = np.divmod(pairs, len(texts))
    saturation = repeats + _K1 * (1 - _B) + per_word * lengths[positions]
    postings = {}
    for term, start, holders in zip(*np.unique(terms, return_index=True, return_counts=True), strict=True):
        rarity = math.log(1 + (len(texts) - holders + 0.5) / (holders + 0.5))
        own = slice(start, start + holders)
        postings[vocabulary[term]] = _Postings(positions[own], rarity * repeats[own] / saturation[own])
    return postings


def _words_and_owners(texts: pa.Array) -> tuple[pa.Array, NDArray[np.int64]]:
    """The `words` of all the texts, and the position of the text that each came from."""
    lowered = pc.ascii_lower(texts)
    _, offsets, letters = lowered.buffers()
    plain = pa.py_buffer(letters.to_pybytes().translate(_MARKS_TO_SPACES))
    split = pc.ascii_split_whitespace(
        pa.StringArray.from_buffers(len(texts), offsets, plain, offset=lowered.offset)
    )
    pieces, owners = split.values, pc.list_parent_indices(split)
    is_foreign = pc.invert(pc.string_is_ascii(pieces))
    is_word = pc.and_not(pc.not_equal(pieces, ""), is_foreign)
    # Only Python can split a piece that is not ASCII, so it sees each distinct one once.
    foreign = pieces.filter(is_foreign).dictionary_encode()
    resplit = pa.array(map(words, foreign.dictionary.to_pylist()), pa.list_(pa.string())).take(
        foreign.indices
    )
    foreign_owners = owners.filter(is_foreign).take(pc.list_parent_indices(resplit))
    return (
        pa.concat_arrays([pieces.filter(is_word), resplit.flatten()]),
        pa.concat_arrays([owners.filter(is_word), foreign_owners]).to_numpy(),
    )
