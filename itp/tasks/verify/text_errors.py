"""Errors in a column's texts that the column alone reveals: broken patterns, placeholders and typos."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from rapidfuzz.distance import OSA, Levenshtein

from itp.columns.series import RawColumn
from itp.stored import stored
from itp.tasks.verify.error_kinds import ErrorKind, RepairCandidates, compute_rarity_odds
from itp.tasks.verify.spelling import (
    MAX_EDITS_PER_CHARACTER,
    PRIOR_TYPO_RATES,
    Vocabulary,
    count_edits,
    describe_edit,
    fit_typo_rates,
)

MIN_SHAPE_FRACTION = 0.04  # of the cells, for a shape to belong to the pattern
MIN_SHAPE_COVERAGE = 0.9  # of the cells, for the pattern's shapes together
MAX_SHAPES = 4
MAX_CODE_LENGTH = 40
LETTER_TO_DIGIT = str.maketrans("OoIlZSB", "0011258")
PLACEHOLDER_PATTERN = re.compile(
    r"(?i)\s*(#?n[./]? ?a\.?|nan|null|missing|unknown|undefined|tb[acd]|x{3,}|\?{2,}|-+|#[a-z/0]+[!?])\s*"
)
_DIGIT, _UPPER, _LOWER = re.compile(r"\d"), re.compile(r"[A-Z]"), re.compile(r"[^\W\dA-Z_]")
MIN_CLUSTER_ROWS = 3
# Odds that a rare text is a misspelling, given only its distance to a frequent text.
ONE_EDIT_ODDS, SIMILAR_ODDS, DISSIMILAR_ODDS = 1.0, 0.2, 0.02
MAX_PATTERN_TEXTS = 20_000  # that a pattern is learned from


@stored("tasks.code_pattern")
@dataclass
class CodePattern:
    """Shapes have 9 for a digit, A for a capital and a for a small letter."""

    keeps_letters: bool  # only digits are masked: "9 patients"
    any_length: bool  # a run of one symbol counts as one
    shapes: list[str]  # the accepted shapes, by descending count
    rare_shapes: dict[str, int]  # other shapes that more than one cell had
    support_count: int
    tested_count: int

    def compute_shape(self, text: str) -> str:
        shape = _DIGIT.sub("9", text.strip())
        if not self.keeps_letters:
            shape = _LOWER.sub("a", _UPPER.sub("A", shape))
        return re.sub("(9)9+" if self.keeps_letters else r"([9Aa])\1+", r"\1", shape) if self.any_length else shape

    def find_nearest_shape(self, text: str) -> tuple[str, int]:
        shape = self.compute_shape(text)
        return min(
            ((pattern_shape, Levenshtein.distance(shape, pattern_shape)) for pattern_shape in self.shapes),
            key=lambda pair: pair[1],
        )

    def compute_error_odds(self, text: str) -> float:
        shape = self.compute_shape(text)
        if shape in self.shapes:
            return 0.0
        pattern_shape, edits = self.find_nearest_shape(text)
        # A text far from every shape is more likely another kind of entry than a typo.
        near = edits <= max(1, len(pattern_shape) // 3) or shape == re.sub(r"\W", "", pattern_shape)
        if not near:
            return (
                0.0
                if self.keeps_letters
                else float(compute_rarity_odds(self.tested_count - self.support_count, self.tested_count)) / 5
            )
        return float(compute_rarity_odds(self.rare_shapes.get(shape, 1) * 0.5, self.tested_count))

    def repair_text(self, text: str) -> str | None:
        """Return `text` in its nearest shape, or None if that would need a digit to be guessed."""
        text = text.strip()
        if self.keeps_letters:
            pattern_shape, runs = (
                self.find_nearest_shape(text)[0],
                re.findall(r"\d+" if self.any_length else r"\d", text),
            )
            parts = pattern_shape.split("9")
            # A letter beside the digits may stand for one of them.
            is_unambiguous = len(parts) == len(runs) + 1 and len(self.compute_shape(text)) == len(pattern_shape)
            return "".join(part + run for part, run in zip(parts, [*runs, ""], strict=True)) if is_unambiguous else None
        for pattern_shape in self.shapes if not self.any_length else ():
            symbols = iter(filter(str.isalnum, text))
            if sum(map(str.isalnum, text)) == sum(map(str.isalnum, pattern_shape)):
                converters = {"9": lambda symbol: symbol.translate(LETTER_TO_DIGIT), "A": str.upper, "a": str.lower}
                repaired = "".join(
                    converters.get(slot, str)(next(symbols)) if slot.isalnum() else slot for slot in pattern_shape
                )
                if self.compute_shape(repaired) == pattern_shape:
                    return repaired
        return None


def fit_patterns(texts: Sequence[str], counts: np.ndarray, may_keep_letters: bool) -> list[CodePattern]:
    """Return the patterns of a column of codes: with letters masked, and if `may_keep_letters` also with them."""
    total = int(counts.sum())
    is_code = np.array([len(text) <= MAX_CODE_LENGTH and bool(_DIGIT.search(text)) for text in texts], bool)
    if total < 20 or len(texts) < 10 or counts[is_code].sum() < total / 2:
        return []
    found = []
    for keeps_letters in (True, False) if may_keep_letters else (False,):
        loose = CodePattern(keeps_letters, True, [], {}, 0, total)
        for pattern in (CodePattern(keeps_letters, False, [], {}, 0, total), loose):
            shape_counts: Counter[str] = Counter()
            for text, count in zip(texts, counts.tolist(), strict=True):
                shape_counts[pattern.compute_shape(text)] += count
            frequent_shapes = {
                shape: count
                for shape, count in shape_counts.most_common(MAX_SHAPES)
                if count >= max(MIN_SHAPE_FRACTION * total, 3)
            }
            # If the frequent shapes differ only in length, any length is accepted.
            fixed = pattern.any_length or len({loose.compute_shape(shape) for shape in frequent_shapes}) == len(
                frequent_shapes
            )
            if fixed and sum(frequent_shapes.values()) >= MIN_SHAPE_COVERAGE * total:
                pattern.shapes, pattern.support_count = list(frequent_shapes), sum(frequent_shapes.values())
                pattern.rare_shapes = {
                    shape: count for shape, count in shape_counts.items() if count > 1 and shape not in frequent_shapes
                }
                found.append(pattern)
                break
    return found


@dataclass
class TextScores:
    """A column's distinct texts, with the odds that each is an error."""

    codes: np.ndarray  # (rows,) which text each cell holds; -1 for none
    texts: list[str]
    odds: np.ndarray  # (n_texts + 1, 2): broken pattern, placeholder; the last row is for code -1
    typos: RepairCandidates  # to the vocabulary's texts

    @cached_property
    def total_odds(self) -> np.ndarray:
        """(rows,) the odds from all of these."""
        return (self.odds.sum(1) + np.bincount(self.typos.cells, self.typos.weights, len(self.odds)))[self.codes]


@stored("tasks.text_error_model")
@dataclass
class TextErrorModel:
    vocabulary: Vocabulary  # empty for ids and free text, in a verifier that can be saved
    typo_rates: np.ndarray
    patterns: list[CodePattern]
    placeholder_count: int  # in the training rows
    text_count: int
    genuine_texts: list[str] = field(default_factory=list)  # texts that only look like typos
    edit_counts: dict[str, float] = field(default_factory=dict)  # of the whole table: see `count_edits`

    @cached_property
    def counts(self) -> dict[str, int]:
        return dict(zip(self.vocabulary.texts, self.vocabulary.counts.tolist(), strict=True))

    def score_texts(self, raw: RawColumn, unmasked: np.ndarray) -> TextScores:
        codes, texts = _factorize_texts(raw, unmasked)
        counts = np.array([self.counts.get(text, 1) for text in texts], int)
        odds = np.zeros((len(texts) + 1, 2))
        for pattern in self.patterns:
            odds[:-1, 0] = np.maximum(odds[:-1, 0], [pattern.compute_error_odds(text) for text in texts])
        odds[:-1, 0] /= counts  # a repeated text is probably a real code
        odds[:-1, 1] = compute_rarity_odds(self.placeholder_count, self.text_count) * np.array(
            [bool(PLACEHOLDER_PATTERN.fullmatch(t)) for t in texts]
        )
        typos = self.vocabulary.find_similar(texts, counts).to_candidates(self.typo_rates)
        genuine = np.array([text in self.genuine_texts for text in texts], bool)
        return TextScores(codes, texts, odds, typos[~genuine[typos.cells] | (typos.kinds == ErrorKind.VARIANT)])

    def exempt_clustered_texts(self, texts: TextScores, values: np.ndarray) -> None:
        """Mark as genuine the suspected typos whose rows all share an unusual value in another column."""
        for code in np.unique(texts.typos.cells[texts.typos.weights > 0.01]).tolist():
            if self.counts[texts.texts[code]] >= MIN_CLUSTER_ROWS:
                own = texts.codes == code
                candidates = texts.typos[texts.typos.cells == code]
                common = texts.codes == texts.texts.index(
                    self.vocabulary.texts[int(candidates.values[candidates.weights.argmax()])]
                )
                medians = np.sort(values[own], 0)[own.sum() // 2]
                is_distinctive = ((values[own] == medians).mean(0) >= 0.8) & (
                    (values[common] == medians).mean(0) < 0.02
                )
                if is_distinctive.sum() > 1:  # the text's own column is one of them
                    self.genuine_texts.append(texts.texts[code])

    def compute_typo_odds(self, text: str, source: str) -> float:
        """The odds that `text` is a misspelling of `source`, given how often the same edit recurs in the table."""
        distance = OSA.distance(text, source)
        other_count = max(self.edit_counts.get(describe_edit(source, text)[0], 0) - 1, 0)
        # Shared words do not make texts similar: "Vehicle Hire" is no misspelling of "Vehicle Fuel".
        changed_length = sum(map(len, set(source.split()) - set(text.split())))
        odds = SIMILAR_ODDS if distance <= MAX_EDITS_PER_CHARACTER * changed_length else DISSIMILAR_ODDS
        return (ONE_EDIT_ODDS if distance == 1 else odds) * (1 + other_count**3 / 2)

    def compute_spelling_share(self, text: str, common: str) -> float:
        """The share of `common` among the cells with either spelling. Without a clear majority, either may be right."""
        common_count = self.counts.get(common, 1)
        return common_count / (common_count + self.counts.get(text, 0))

    def find_violated_pattern(self, text: str) -> CodePattern:
        return max(self.patterns, key=lambda pattern: pattern.compute_error_odds(text))

    def repair_text(self, text: str) -> str | None:
        return next(
            filter(None, (pattern.repair_text(text) for pattern in self.patterns if pattern.compute_error_odds(text))),
            None,
        )


TEXT_ERROR_KINDS = [ErrorKind.PATTERN, ErrorKind.TEXT_PLACEHOLDER]


def fit_text_models(columns: Sequence[tuple[RawColumn, np.ndarray, bool]]) -> list[TextErrorModel]:
    """Fit a model for each (raw column, unmasked cells, whether its texts may be stored)."""
    text_models = []
    for raw, unmasked, may_store in columns:
        codes, texts = _factorize_texts(raw, unmasked)
        counts = np.bincount(codes[codes >= 0], minlength=len(texts))
        order = np.argsort(-counts, kind="stable")
        texts, counts = [texts[index] for index in order.tolist()], counts[order]
        placeholder_count = sum(
            count for text, count in zip(texts, counts.tolist(), strict=True) if PLACEHOLDER_PATTERN.fullmatch(text)
        )
        stride = -(-max(len(texts), 1) // MAX_PATTERN_TEXTS)
        patterns = fit_patterns(texts[::stride], counts[::stride], may_store)
        vocabulary = Vocabulary(texts, counts) if may_store else Vocabulary([], counts[:0])
        text_models.append(TextErrorModel(vocabulary, PRIOR_TYPO_RATES, patterns, placeholder_count, int(counts.sum())))
    share_typo_rates(text_models)
    return text_models


def share_typo_rates(text_models: Sequence[TextErrorModel]) -> None:
    """Fit the typo rates and the edit counts to all vocabularies, and set them in each of `text_models`."""
    vocabularies = [
        text_model.vocabulary for text_model in text_models if text_model.vocabulary.counts.max(initial=0) > 1
    ]
    similar_pairs = [own.find_similar(own.texts, own.counts) for own in vocabularies]
    rates = fit_typo_rates(vocabularies, similar_pairs)
    edit_counts = count_edits(vocabularies, similar_pairs, rates)
    for text_model in text_models:
        text_model.typo_rates, text_model.edit_counts = rates, edit_counts


def _factorize_texts(raw: RawColumn, unmasked: np.ndarray) -> tuple[np.ndarray, list[str]]:
    if raw.is_native:
        return np.full(len(unmasked), -1), []
    codes = raw.broadcast_to_rows([index if text else -1 for index, text in enumerate(raw.texts)], -1)
    used, codes = np.unique(np.append(np.where(unmasked, codes, -1), -1), return_inverse=True)
    return codes[:-1] - 1, [str(raw.distinct[index]) for index in used[1:].tolist()]
