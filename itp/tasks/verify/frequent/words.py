"""Typos in the words of free text and codes, by a noisy-channel model that is fitted to each column.

A rare word one edit away from a frequent one has three explanations: a typo, whose rate grows with the count of the
frequent word; a related real word, whose rate does not; and a coincidence, whose rate a character model gives. The
first two rates are fitted by EM, so a column without typos yields no findings.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from math import exp, log
from typing import NamedTuple

import numpy as np
import pandas as pd
from rapidfuzz.distance import OSA
from rapidfuzz.process import cdist
from scipy.special import gammaln

from itp.tasks.explain import quote_text
from itp.tasks.verify.error_kinds import MAX_UNCONFIRMED_SHARE, FindingKind
from itp.tasks.verify.frequent.table import CodedColumn, Suspect

INSERT, DELETE, REPLACE, TRANSPOSE = range(4)
MAX_WORD_LENGTH, MAX_CHARACTERS = 40, 1_000_000  # of a word, and of a column's distinct texts
MAX_SOURCE_WORDS, MAX_RARE_WORDS, MAX_SINGLETONS, MAX_TYPO_COUNT = 1000, 3000, 1500, 20
PRIOR_TYPO_RATE, PRIOR_RELATED_RATE = 2e-5, 1e-3  # for each kind of edit, per character
ALPHABET_SIZE = 40
CLEAR_PROBABILITY, MIN_CLEAR_SHARE = 0.9, 0.3  # of a clear typo, and the share of typos that must be clear
MIN_TYPO_WORDS, MIN_TYPO_SHARE = 5, 0.005  # distinct clear typos, and their share of the column's cells
WORDS_PER_CELL = 4  # a longer text counts as several cells
EM_ITERATIONS, CHARACTER_MODEL_ROUNDS = 10, 2
SMOOTHING = 3.0  # the weight, in counts, of the next shorter context
_DIGITS = str.maketrans("012345678", "9" * 9)  # all numbers of one length count as one word
_WORD = re.compile(r"\S+")


class Edit(NamedTuple):
    """The edit of kind `kind` at `position` that turns `source` into `word`."""

    word: str
    source: str
    kind: int
    position: int

    @property
    def typed_character(self) -> str:
        return self.word[self.position] if self.kind in (INSERT, REPLACE) else ""

    def revert(self, text: str) -> str | None:
        """Undo the edit in `text`, which is `word` with its own digits. Return None if a digit would be guessed."""
        start, end = text[: self.position], text[self.position + (self.kind != DELETE) :]
        if self.kind == TRANSPOSE:
            return start + end[0] + text[self.position] + end[1:]
        restored = "" if self.kind == INSERT else self.source[self.position]
        return None if restored.isdigit() else start + restored + end


class CharacterModel:
    """An interpolated character trigram model of distinct words, each with a weight."""

    def __init__(self, weights: dict[str, float]) -> None:
        self._weights = weights
        self._counts: dict[str, float] = defaultdict(float)
        self._context_counts: dict[str, float] = defaultdict(float)
        for word, weight in weights.items():
            for gram in _list_grams(word):
                self._counts[gram] += weight
                self._context_counts[gram[:-1]] += weight

    def compute_log_probabilities(self, word: str, texts: list[str]) -> list[float]:
        """Return the log probability of each of `texts` under the model without `word`."""
        own, weight = Counter(_list_grams(word)), self._weights.get(word, 0.0)
        own_contexts = Counter(gram[:-1] for gram in own.elements())
        cache: dict[str, float] = {}

        def score_trigram(trigram: str) -> float:
            if trigram not in cache:
                probability = 0.1 / ALPHABET_SIZE
                for gram in (trigram[2:], trigram[1:], trigram):
                    count = self._counts.get(gram, 0) - weight * own[gram]
                    total = self._context_counts.get(gram[:-1], 0) - weight * own_contexts[gram[:-1]]
                    smoothing = SMOOTHING + total**0.5 if total > 0 else SMOOTHING
                    probability = (max(count, 0) + smoothing * probability) / (total + smoothing)
                cache[trigram] = log(probability)
            return cache[trigram]

        padded_texts = (f"\n\n{text}\n" for text in texts)
        return [sum(score_trigram(padded[i : i + 3]) for i in range(len(padded) - 2)) for padded in padded_texts]


def _list_grams(word: str) -> list[str]:
    padded = f"\n\n{word}\n"
    return [padded[end - length : end] for end in range(3, len(padded) + 1) for length in (1, 2, 3)]


@dataclass
class TypoRates:
    kinds: np.ndarray  # per character, by kind of edit
    characters: dict[str, float]  # the expected count of each typed character

    def compute_rates(self, edits: list[Edit]) -> np.ndarray:
        total = sum(self.characters.values()) + ALPHABET_SIZE / 4
        shares = [
            (self.characters.get(character, 0) + 0.25) / total if (character := edit.typed_character) else 1
            for edit in edits
        ]
        return self.kinds[[edit.kind for edit in edits]] * shares


def find_typos(column: CodedColumn) -> Iterator[Suspect]:
    cell_counts, word_counts, pair_counts = column.count_codes().tolist(), Counter[str](), Counter[str]()
    texts = {code: text for code, text in enumerate(column.texts) if text and cell_counts[code]}
    if len(texts) <= MIN_TYPO_WORDS or sum(map(len, texts.values())) > MAX_CHARACTERS:
        return
    for code, text in texts.items():
        words = [word for word in text.translate(_DIGITS).split() if len(word) <= MAX_WORD_LENGTH]
        for word in words:
            word_counts[word] += cell_counts[code]
        for pair in pairwise(words):
            pair_counts[" ".join(pair)] += cell_counts[code]
    typos = _fit_typos(word_counts, pair_counts, sum(cell_counts))
    findings = {}
    for code, text in texts.items() if typos else ():
        matches = [match for match in _WORD.finditer(text.translate(_DIGITS)) if match[0] in typos]
        if matches:
            match = max(matches, key=lambda match: typos[match[0]][0])
            (probability, share, edit), word = typos[match[0]], text[match.start() : match.end()]
            source = edit.revert(word)
            repair = source and text[: match.start()] + source + text[match.end() :]
            subject = "which" if word == text else f"in which {quote_text(word)}"
            reason = f"{column.label} is {quote_text(text)}, {subject} looks like a typo"
            reason += f" of {quote_text(source)}" if source else ""
            findings[code] = probability, reason, repair, min(share, MAX_UNCONFIRMED_SHARE) if repair else 0.0
    for row in np.flatnonzero(np.isin(column.codes, list(findings))).tolist():
        yield replace(column.build_suspect(row, FindingKind.TYPO, *findings[column.codes[row]]), may_be_exception=True)


def _fit_typos(
    counts: Counter[str], pair_counts: Counter[str], cell_count: int
) -> dict[str, tuple[float, float, Edit]]:
    """Return the probable typos: each word's probability, the share of its likeliest edit, and that edit."""
    rare = [word for word, count in counts.most_common()[::-1][:MAX_RARE_WORDS] if count <= MAX_TYPO_COUNT]
    sources = {word: count for word, count in (counts + pair_counts).most_common(MAX_SOURCE_WORDS) if count > 1}
    edits = _find_edits(rare, sources, counts)
    if len({edit.word for edit in edits}) < MIN_TYPO_WORDS:
        return {}
    typos: dict[str, tuple[float, float, Edit]] = {}
    for _ in range(CHARACTER_MODEL_ROUNDS):
        weights = {word: 1 - typos[word][0] if word in typos else 1.0 for word in counts}
        model, word_count = CharacterModel(weights), sum(weights.values())
        coincidences = {
            word: word_count * exp(model.compute_log_probabilities(word, [word])[0])
            for word in {edit.word for edit in edits}
        }
        rates, typos = _fit_typo_rates(edits, sources, counts, coincidences)
        # Names have many real variants, each of which is a borderline case. Typing leaves clear ones too.
        clear = [word for word, (probability, _, _) in typos.items() if probability > CLEAR_PROBABILITY]
        min_count = MIN_TYPO_SHARE * max(cell_count, counts.total() / WORDS_PER_CELL)
        if (
            len(clear) < max(MIN_TYPO_WORDS, MIN_CLEAR_SHARE * len(typos))
            or sum(map(counts.__getitem__, clear)) < min_count
        ):
            return {}
        singletons = [word for word in rare if counts[word] == 1 and word not in coincidences][:MAX_SINGLETONS]
        typos |= _find_improbable_words(singletons, model, rates)
    return typos


def _find_edits(words: list[str], sources: dict[str, int], counts: Counter[str]) -> list[Edit]:
    """Return each edit that turns one of `sources` into one of `words` that is at most half as frequent."""
    edits, source_list = [], list(sources)
    distances = cdist(words, source_list, scorer=OSA.distance, score_cutoff=1, dtype=np.int8)
    for word_index, source_index in np.argwhere(distances == 1).tolist():
        word, source = words[word_index], source_list[source_index]
        index = next((i for i, pair in enumerate(zip(word, source, strict=False)) if len(set(pair)) > 1), None)
        index = min(len(word), len(source)) if index is None else index
        kind = INSERT if len(word) > len(source) else DELETE if len(word) < len(source) else REPLACE
        edit = Edit(
            word, source, TRANSPOSE if kind == REPLACE and word[index + 1 :] != source[index + 1 :] else kind, index
        )
        if sources[source] >= 2 * counts[word] and not _is_natural_variation(edit):
            edits.append(edit)
    return edits


def _is_natural_variation(edit: Edit) -> bool:
    """Whether the words differ only in letter case, in the length of a number, or in punctuation at an end."""
    word, source = (text.casefold().strip(".,:;!?\"'()") for text in (edit.word, edit.source))
    return re.sub("9+", "9", word) == re.sub("9+", "9", source)


def _fit_typo_rates(
    edits: list[Edit], sources: dict[str, int], counts: Counter[str], coincidences: dict[str, float]
) -> tuple[TypoRates, dict[str, tuple[float, float, Edit]]]:
    """Fit the rates by EM. `coincidences` is the expected number of real words that are spelt like each word."""
    word_indices, words = pd.factorize(np.array([edit.word for edit in edits], object))
    word_counts, coincidence = (np.array([table[word] for word in words]) for table in (counts, coincidences))
    kinds, source_counts = (
        np.array([edit.kind for edit in edits]),
        np.array([sources[edit.source] - 1 for edit in edits]),
    )
    # Real words differ most often at their end, so such edits have a rate of their own.
    classes = 2 * kinds + [edit.position >= max(len(edit.word), len(edit.source)) - 1 for edit in edits]
    single = {word: count for word, count in sources.items() if " " not in word}
    cell_characters = sum(count * (len(word) + 1) for word, count in single.items())
    class_characters = np.tile([sum(map(len, single)), len(single)], 4) + 1 / PRIOR_RELATED_RATE
    forms = np.where(np.isin(kinds, (INSERT, REPLACE)), ALPHABET_SIZE / 4, 1)
    rates = TypoRates(np.full(4, 50 * PRIOR_TYPO_RATE), {})
    related_rates = np.full(8, PRIOR_RELATED_RATE)
    for _ in range(EM_ITERATIONS):
        expected, related = source_counts * rates.compute_rates(edits), related_rates[classes] / forms
        mean = np.bincount(word_indices, expected)
        # The count of a typo is geometric, as some mistakes are commoner than others. That of a real word is Zipfian.
        p_typo = np.exp(word_counts * np.log(mean / (1 + mean)) - np.log1p(mean) - gammaln(word_counts + 1) / 2)
        zipf = 1 / (word_counts * (word_counts + 1))
        totals = p_typo + zipf * (np.bincount(word_indices, related) + coincidence)
        shares = expected / mean[word_indices]
        typo_weights = shares * (p_typo / totals)[word_indices]
        typed: dict[str, float] = defaultdict(float)
        for edit, weight in zip(edits, typo_weights.tolist(), strict=True):
            typed[edit.typed_character] += weight
        typed.pop("", None)
        typo_counts = np.bincount(kinds, typo_weights * word_counts[word_indices], 4)
        rates = TypoRates((typo_counts + 0.1) / (cell_characters + 0.1 / PRIOR_TYPO_RATE), typed)
        related_rates = (np.bincount(classes, related * (zipf / totals)[word_indices], 8) + 1) / class_characters
    probabilities = (p_typo / totals)[word_indices]
    ranked = (index for index in np.argsort(shares).tolist() if probabilities[index] > 0.5)
    return rates, {edits[i].word: (min(float(probabilities[i]), 0.99), float(shares[i]), edits[i]) for i in ranked}


def _find_improbable_words(
    words: list[str], model: CharacterModel, rates: TypoRates
) -> dict[str, tuple[float, float, Edit]]:
    """Return the `words` that fit `model` far better with one character removed, or with two exchanged."""
    typos = {}
    for word in words:
        edits = [Edit(word, word[:i] + word[i + 1 :], INSERT, i) for i in range(len(word))]
        edits += [
            Edit(word, word[:i] + word[i + 1] + word[i] + word[i + 2 :], TRANSPOSE, i) for i in range(len(word) - 1)
        ]
        edits = [edit for edit in edits if edit.source and not _is_natural_variation(edit)]
        own, *others = model.compute_log_probabilities(word, [word, *(edit.source for edit in edits)])
        odds = rates.compute_rates(edits) * np.exp(np.array(others) - own)
        if (total := float(odds.sum())) > 1:
            typos[word] = min(total / (1 + total), 0.99), float(odds.max() / total), edits[odds.argmax()]
    return typos
