"""Typos and variant spellings: rare texts that lie near a common one.

The odds compare two counts: how many misspellings of the common text should be this frequent, at the table's own rate
of typos, and how many real names this close and this frequent should be there anyway.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from rapidfuzz.distance import OSA, Levenshtein
from rapidfuzz.process import cdist

from itp.stored import stored
from itp.tasks.verify.error_kinds import ErrorKind, RepairCandidates

ONE_EDIT, MORE_EDITS, DIGITS, VARIANT = range(4)
PRIOR_TYPO_RATES = np.array([3e-4, 3e-5, 5e-5, 5e-4])  # of cells, by the four classes above
PRIOR_CELLS = 5000  # the weight of those rates
MAX_COMMON_TEXTS = 1000  # texts that others are compared with
MAX_EDITS_PER_CHARACTER = 0.4
MAX_COMPARED_LENGTH = 300
MIN_CLEAR_SIMILARITY, MAX_UNRELATED_SIMILARITY = 0.75, 0.5
COINCIDENTAL_EDIT_SHARE = 0.05  # of a column's true rare texts that differ from a frequent text by any one given edit
_DIGIT = re.compile(r"\d")
_WORD = re.compile(r"[^\W\d]+")
_SEPARATOR = re.compile(r"\s+|(?<=[^\W\d])(?:[.,']|[-_/](?=\w))")


@dataclass
class SimilarStrings:
    """Pairs of a text and a more frequent one that it resembles."""

    text: np.ndarray
    common: np.ndarray
    difference: np.ndarray  # its class
    count: np.ndarray  # cells that hold the text,
    common_count: np.ndarray  # and the common one
    forms: np.ndarray  # about how many different results such typos have
    genuine: np.ndarray  # expected number of real names this close and this frequent

    def compute_odds(self, rates: np.ndarray) -> np.ndarray:
        typo_counts = self.common_count * rates[self.difference]
        # The count of each misspelling follows a logarithmic series. Its skew is averaged over, as one faulty key
        # repeats the same misspelling.
        forms = self.forms ** np.array([[1], [0.5], [0]])
        odds = (forms / self.count * (typo_counts / (typo_counts + forms)) ** self.count).mean(0) / self.genuine
        # A variant may be one author's convention, so no rate bounds its count.
        return np.where(self.difference == VARIANT, 0.01 * self.common_count / self.count**2 / self.genuine, odds)

    def to_candidates(self, rates: np.ndarray) -> RepairCandidates:
        kinds = np.where(self.difference == VARIANT, ErrorKind.VARIANT, ErrorKind.TYPO)
        return RepairCandidates(self.text, self.common.astype(float), kinds, self.compute_odds(rates))


@stored("tasks.vocabulary")
@dataclass
class Vocabulary:
    texts: list[str]  # by descending count
    counts: np.ndarray

    @cached_property
    def _common(self) -> list[str]:
        return [text[:MAX_COMPARED_LENGTH] for text in self.texts[: min(MAX_COMMON_TEXTS, (self.counts > 1).sum())]]

    @cached_property
    def _words(self) -> dict[str, int]:
        words: dict[str, int] = {}
        for text, count in zip(self.texts, self.counts.tolist(), strict=True):
            for word in _WORD.findall(text.casefold()):
                words[word] = words.get(word, 0) + count
        return words

    @cached_property
    def _neighbour_density(self) -> np.ndarray:
        """Mean number of frequent texts near a frequent text, by class of difference."""
        frequent_count = int((self.counts[: len(self._common)] >= max(3, self.counts[0] / 10)).sum())
        texts, common, difference, _ = self._find_nearest(self._common[:frequent_count])
        pairs = np.bincount(difference[(common < frequent_count) & (texts != common)], minlength=4)
        return pairs / (frequent_count + 2)

    def find_similar(self, texts: Sequence[str], counts: np.ndarray) -> SimilarStrings:
        """`counts` are those at fit; a new text counts once."""
        text, common, difference, edits = self._find_nearest([text[:MAX_COMPARED_LENGTH] for text in texts])
        is_more_frequent = self.counts[common] > counts[text]
        text, common, difference, edits = (part[is_more_frequent] for part in (text, common, difference, edits))
        count, length = counts[text], np.array([len(self._common[index]) for index in common.tolist()])
        # Short codes resemble each other by chance, long names seldom.
        probability = np.maximum(0.5 * 0.4 ** np.clip(length - 2.5 * edits, 0, 50), 0.002)
        probability = np.where(difference == VARIANT, np.where(length > 2, 0.005, 0.05), probability)
        probability = np.where(difference == DIGITS, 0.3, probability)
        known = [
            self._has_only_known_words(texts[index], own_count)
            for index, own_count in zip(text.tolist(), count.tolist(), strict=True)
        ]
        probability = np.where(np.array(known, bool) & (difference < DIGITS), np.maximum(probability, 0.5), probability)
        genuine = (
            probability + self._neighbour_density[difference] if len(text) else probability
        ) * self._estimate_count_frequency(count)
        min_edits = np.full(len(texts), MAX_COMPARED_LENGTH)
        np.minimum.at(min_edits, text, edits)
        genuine = genuine * np.where(edits > min_edits[text], 20, 1)  # a closer text is the likelier source
        forms = np.maximum(np.where(difference == MORE_EDITS, 4, 2) * length, 1.0)
        return SimilarStrings(text, common, difference, count, self.counts[common], forms, genuine)

    def _estimate_count_frequency(self, counts: np.ndarray) -> np.ndarray:
        """Return the expected fraction of real names that have exactly each of `counts`."""
        singleton_fraction = (self.counts == 1).sum() / max(self.counts.sum(), 1)
        return (
            np.minimum(1 / np.log(self.counts.sum() + 2) + 5 * singleton_fraction * (singleton_fraction > 0.05), 1)
            / counts
        )

    def _has_only_known_words(self, text: str, count: int) -> bool:
        """Whether the text is only a new arrangement of words that the column uses elsewhere."""
        words = _WORD.findall(text.casefold())
        return bool(words) and all(self._words.get(word, 0) > 3 * count + 3 for word in words)

    def _find_nearest(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Each text's nearest common ones: both positions, the class of their difference, and the edits."""
        matches: list[tuple[int, int, int, int]] = []
        lengths = np.array([len(text) for text in self._common])
        limits = np.where(lengths > 1, np.maximum(MAX_EDITS_PER_CHARACTER * lengths, 1), 0).astype(int)
        index_by_normalized: dict[str, int] = {}
        for index, text in enumerate(self._common):
            index_by_normalized.setdefault(_normalize_text(text), index)
        for start in range(0, len(texts) * bool(self._common), 4096):
            block = texts[start : start + 4096]
            edits = cdist(block, self._common, scorer=OSA.distance, score_cutoff=int(limits.max()), dtype=np.int16)
            edits[(edits == 0) | (edits > limits)] = MAX_COMPARED_LENGTH
            nearest = edits.min(1)
            for index, text in enumerate(block):
                variant_index = self._find_variant(text, index_by_normalized)
                if variant_index is not None:
                    matches.append((start + index, variant_index, VARIANT, 0))
                elif nearest[index] < MAX_COMPARED_LENGTH:
                    for other in np.flatnonzero(edits[index] <= nearest[index] + 1)[:12].tolist():
                        distance = int(edits[index, other])
                        if _DIGIT.sub("", text) != _DIGIT.sub("", self._common[other]):
                            matches.append((start + index, other, ONE_EDIT if distance == 1 else MORE_EDITS, distance))
                        elif distance == 1:
                            matches.append((start + index, other, DIGITS, distance))
        text, common, difference, distance = np.array(matches, int).reshape(-1, 4).T
        return text, common, difference, distance

    def _find_variant(self, text: str, index_by_normalized: dict[str, int]) -> int | None:
        """The common text that this is in other letter case or punctuation, or truncated with a full stop."""
        key = _normalize_text(text)
        variant_index = index_by_normalized.get(key)
        if (variant_index is None or self._common[variant_index] == text) and len(key) > 2 and text.endswith("."):
            variant_index = next(
                (index for other, index in index_by_normalized.items() if other.startswith(key) and other != key), None
            )
            if variant_index is not None and self._common[variant_index].startswith(
                text
            ):  # the full stop is part of both texts
                return None
        return None if variant_index is None or self._common[variant_index] == text else variant_index


def _normalize_text(text: str) -> str:
    letters = text if text.isascii() else re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text))
    return _SEPARATOR.sub("", letters.casefold())


def fit_typo_rates(vocabularies: Sequence[Vocabulary], matches: Sequence[SimilarStrings]) -> np.ndarray:
    """Fit one set of typo rates for the table, so that clear typos in one column inform the others."""
    rates, cells = PRIOR_TYPO_RATES, sum(int(vocabulary.counts.sum()) for vocabulary in vocabularies)
    for _ in range(8):
        typo_counts = np.zeros(len(rates))
        for pairs in matches:
            odds = pairs.compute_odds(rates)
            fractions = odds / (1 + np.bincount(pairs.text, odds)[pairs.text]) if len(odds) else odds
            typo_counts += np.bincount(pairs.difference, fractions * pairs.count, len(rates))
        rates = (typo_counts + PRIOR_CELLS * PRIOR_TYPO_RATES) / (cells + PRIOR_CELLS)
    return rates


def is_unrelated_repair(text: str, source: str, repair: str) -> bool:
    """Whether `text` is clearly a misspelling of `source`, and bears no resemblance to `repair`."""
    own, other = (OSA.normalized_similarity(text.casefold(), each.casefold()) for each in (source, repair))
    return own >= MIN_CLEAR_SIMILARITY and other < MAX_UNRELATED_SIMILARITY


def describe_edit(source: str, text: str) -> tuple[str, bool]:
    """The one kind of edit that turns `source` into `text`, such as "replace x", and whether it only ends a word.

    The kind is "" if the edits differ or write a digit. Only a replacement may occur more than once.
    """
    operations = [(edit.tag, edit.src_pos, edit.dest_pos) for edit in Levenshtein.editops(source, text)]
    if len(operations) == 2 and OSA.distance(source, text) == 1:
        kinds = {"transpose" if _DIGIT.sub("", source) != _DIGIT.sub("", text) else ""}
    else:
        kinds = set()
        for tag, source_index, index in operations:
            character = source[source_index] if tag == "delete" else text[index]
            if character.isdigit() or (tag != "replace" and len(operations) > 1):
                return "", False
            is_repeat = tag == "insert" and character in text[max(index - 1, 0) : index] + text[index + 1 : index + 2]
            kinds.add("repeat" if is_repeat else tag if tag == "delete" else f"{tag} {character}")
    if len(kinds) != 1:
        return "", False
    tag, _, index = operations[0]
    return kinds.pop(), not text[index + (tag != "delete") :][:1].isalpha()


def count_edits(
    vocabularies: Sequence[Vocabulary], matches: Sequence[SimilarStrings], rates: np.ndarray
) -> dict[str, float]:
    """For each kind of edit, the number of distinct misspellings that show it, beyond those expected by chance.

    Edits that only end a word are not counted, because true names differ in that way: Daniel and Daniela.
    """
    totals: dict[str, float] = defaultdict(float)
    for vocabulary, pairs in zip(vocabularies, matches, strict=True):
        odds = pairs.compute_odds(rates)
        probabilities = odds / (1 + np.bincount(pairs.text, odds)[pairs.text]) if len(odds) else odds
        is_typo = (probabilities > 0.5) & (pairs.difference < DIGITS)
        edits = [
            describe_edit(vocabulary.texts[common][:MAX_COMPARED_LENGTH], vocabulary.texts[text][:MAX_COMPARED_LENGTH])
            for common, text in zip(pairs.common[is_typo].tolist(), pairs.text[is_typo].tolist(), strict=True)
        ]
        true_rare_count = max((vocabulary.counts == 1).sum() - probabilities[pairs.count == 1].sum(), 0)
        for kind, count in Counter(kind for kind, is_suffix in edits if kind and not is_suffix).items():
            totals[kind] += max(count - COINCIDENTAL_EDIT_SHARE * true_rare_count, 0)
    return {kind: float(count) for kind, count in totals.items() if count > 1}
