"""Rule learning: screening of column pairs, tolerance of wrong examples, conditionals and validation."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import combinations
from math import comb, log2
from typing import NamedTuple

import numpy as np
import pandas as pd

from itp.engine.rules import string_formats
from itp.engine.rules.string_programs import (
    TOKEN_PATTERNS,
    Branch,
    Condition,
    Evaluator,
    Padding,
    Program,
    StringRule,
    convert_to_texts,
    vote_on_outputs,
)
from itp.engine.rules.string_search import ProgramSearch, compute_constant_cost, measure_common_prefix

MIN_EXAMPLE_COUNT = 3
SUBSET_SIZES = (6, 4, 4, 3, 3, 2, 2, 2)
SCREEN_ROW_COUNT = 12
PROBE_ROW_COUNT = 48
TRAINING_ROW_COUNT = 120
VALIDATION_ROW_COUNT = 2000
MAX_TEXT_LENGTH = 400
MAX_SOURCE_COUNT = 6
MAX_BRANCH_COUNT = 3
MAX_ALTERNATIVE_COUNT = 6
MISMATCH_COST = 5.0  # bits per example that a program does not reproduce
TABLE_WORK_BUDGET = 800_000  # in the units of `WORK_BUDGET`; no search starts once it is spent
MIN_EVIDENCE = 3.0  # bits


class ColumnProfile:
    """The features of a few cells of one column that `score_dependence` compares."""

    def __init__(self, cells: Sequence[str]) -> None:
        self.texts = [cell[:MAX_TEXT_LENGTH].lower() for cell in cells]
        prefix, suffix = _measure_affixes(self.texts)
        self.ngrams, self.contrast_rows, characters, numbers = [], [], [], []
        for row, text in enumerate(self.texts):
            words, core = re.findall(r"[^\W\d_]+|\d+", text), text[prefix : len(text) - suffix]
            self.ngrams.append({text[i : i + size] for size in (2, 3) for i in range(len(text) - size + 1)})
            following = (*range(row + 1, len(cells)), *range(row))
            self.contrast_rows.append([other for other in following if self.texts[other] != text][:3])
            initials = "".join(word[0] for word in words)
            parsed, seconds = (
                string_formats.parse_date(text, "mdy") if len(words) < 16 else None,
                string_formats.parse_time(text),
            )
            fields = [
                string_formats.format_date(parsed, symbol).lower() or " " for symbol in ("MMM", "EEE", "M", "Q", "d")
            ]
            slots = (
                core[:3],
                core[:-3:-1],
                initials[:4],
                initials[:-3:-1],
                "".join(field[0] for field in fields),
                core[3:9],
            )
            padded = "".join(slot.ljust(size) for slot, size in zip(slots, (3, 2, 4, 2, 5, 6), strict=True))
            characters.append(list(map(ord, padded)))
            values = [float(number) for number in string_formats.parse_numbers(text)[:1]] or [np.nan]
            values += [seconds, seconds % 3600, (seconds - 3600) % 43200] if seconds is not None else [np.nan] * 3
            calendar = (string_formats.format_date(parsed, symbol) for symbol in ("D", "yyyy"))
            numbers.append(values + [float(value or "nan") for value in calendar])
        self.characters = np.array(characters)  # (n_rows, n_slots); a space marks an absent character
        # Bits of evidence if a source matches this character: none if the slot is constant.
        frequencies = (self.characters[:, None] == self.characters).sum(axis=1) - 1
        probabilities = np.maximum(frequencies / (len(cells) - 1), np.where(self.characters < ord("a"), 0.1, 0.06))
        self.surprisal = np.where(self.characters == ord(" "), 0.0, -np.log2(probabilities))[:, :11]
        values_array = np.array(numbers)
        self.comparisons = (values_array[:, None] > values_array).astype(int) - (values_array[:, None] < values_array)


def _measure_affixes(texts: Sequence[str]) -> tuple[int, int]:
    """Return the lengths of the common prefix and of the common suffix after it."""
    prefix = measure_common_prefix(texts)
    return prefix, measure_common_prefix([text[prefix:][::-1] for text in texts])


def score_dependence(source: ColumnProfile, target: ColumnProfile) -> float:
    """Score the evidence that `target` derives from `source`; unrelated columns rarely reach 1.

    The score is the largest of three tests: a cell shares more n-grams with its own row than with other rows; a
    character at a fixed slot is copied; or a number or time has the same rank order.
    """
    row_count, hit_count = len(target.texts), 0
    for ngrams, own, rows in zip(target.ngrams, source.ngrams, target.contrast_rows, strict=True):
        shared, baselines = len(ngrams & own), [len(ngrams & source.ngrams[row]) for row in rows] or [0]
        hit_count += shared >= max(baselines) and shared > min(baselines)
    is_equal = source.characters[:, :, None] == target.characters[:, None, :11]
    copy_bits = np.where(is_equal, target.surprisal[:, None], -1.5).sum(axis=0).max()
    order = target.comparisons[:, :, 0]
    concordance = np.tensordot(order, source.comparisons).max() / max(np.abs(order).sum(), row_count)
    return max(hit_count / row_count / 0.65, copy_bits / min(11.0, 2.0 * row_count), concordance / 0.72)


class BranchFit(NamedTuple):
    """A branch, the training rows that its best program reproduces, and the bits by which it compresses them."""

    branch: Branch
    is_match: np.ndarray
    evidence: float


def _list_columns(programs: Sequence[Program]) -> set[str]:
    return {part.column for program in programs for part in program if not isinstance(part, str | Padding)}


def _compute_evidence(search: ProgramSearch, program: Program, cost: float, is_match: np.ndarray) -> float:
    """Return the information in the outputs that `program` reproduces, less its description length, in bits."""
    cells = zip(*(search.examples.columns[name][is_match] for name in _list_columns([program])), strict=True)
    outputs = list(dict(zip(cells, search.outputs[is_match], strict=False)).values())
    if len(distinct := list(dict.fromkeys(outputs))) < 2:
        return -np.inf
    constants = [part for part in program if isinstance(part, str)]
    fixed_length = max(sum(_measure_affixes(distinct)), sum(map(len, constants)))
    bits = sum(max(len(output) - fixed_length, 0) * (4.7 if output.isalpha() else 3.3) for output in distinct)
    # A constant is read from the examples, not selected among alternatives, so it cannot overfit.
    return bits + len(outputs) - len(distinct) - 1.6 * (cost - sum(map(compute_constant_cost, constants)))


def _fit_subset(search: ProgramSearch, subset: Sequence[int], is_pending: np.ndarray) -> BranchFit | None:
    """Rank the programs that reproduce `subset` on all pending rows, and merge those equal on the probe rows."""
    ranked = []
    for cost, program in search.find_programs(subset):
        is_match = (search.examples.evaluate_program(program) == search.outputs) & is_pending
        ranked.append((cost - MISMATCH_COST * is_match.sum(), cost, program, is_match))
        search.work += len(is_match)
    if not ranked:
        return None
    ranked.sort(key=lambda item: item[0])
    best_loss, cost, program, is_match = ranked[0]
    evidence = _compute_evidence(search, program, cost, is_match) - log2(comb(is_pending.sum(), is_match.sum()))
    if evidence < MIN_EVIDENCE:
        return None
    distinct: dict[tuple[str, ...], tuple[Program, float]] = {}
    for loss, _, program, _ in ranked:
        if (weight := 2.0 ** (best_loss - loss)) > 0.03:
            distinct.setdefault(tuple(search.probes.evaluate_program(program)), (program, float(weight)))
    programs, weights = zip(*list(distinct.values())[:MAX_ALTERNATIVE_COUNT], strict=True)
    return BranchFit(Branch(list(programs), [weight / sum(weights) for weight in weights], []), is_match, evidence)


def _generate_rounds(rows: list[int], rng: np.random.Generator) -> Iterator[Sequence[Sequence[int]]]:
    """Yield groups of subsets of `rows` in order of decreasing size: all subsets of a few rows, else random ones."""
    if len(rows) <= SUBSET_SIZES[0]:
        yield from (list(combinations(rows, size)) for size in range(len(rows), 1, -1))
    else:
        yield [rows[: SUBSET_SIZES[0]]]
        yield from ([rng.choice(rows, size, replace=False).tolist()] for size in SUBSET_SIZES)


def _fit_branch(search: ProgramSearch, is_pending: np.ndarray, rng: np.random.Generator) -> BranchFit | None:
    """Fit ever smaller subsets of the pending rows until one succeeds, then add counterexamples to that subset."""
    rows = np.flatnonzero(is_pending).tolist()
    for subsets in _generate_rounds(rows, rng):
        fits = [(_fit_subset(search, subset, is_pending), subset) for subset in subsets]
        if successes := [(fit, subset) for fit, subset in fits if fit and fit.is_match.sum() >= len(rows) / 4]:
            best, subset = max(successes, key=lambda item: (item[0].is_match.sum(), item[0].evidence))
            break
    else:
        return None
    for row in rng.permutation(np.flatnonzero(is_pending & ~best.is_match))[: 4 * (len(rows) > SUBSET_SIZES[0])]:
        fit = None if best.is_match[row] else _fit_subset(search, [*subset, row], is_pending)
        if fit and fit.is_match.sum() > best.is_match.sum():
            best, subset = fit, [*subset, row]
    return best


def _find_conditions(examples: Evaluator, is_positive: np.ndarray, is_negative: np.ndarray) -> list[Condition]:
    """Return the cheapest conditions that separate the positive from the negative rows, within 5% of each."""
    ranked = []
    for column, texts in examples.columns.items():
        frequencies = Counter(word for text in set(texts) for word in sorted(set(re.findall(r"[^\W\d_]{2,}", text))))
        costs = {word: 3.0 for word, count in frequencies.items() if count >= max(2, len(texts) // 10)}
        costs |= dict.fromkeys(map(re.escape, re.findall(r"[\W_]", "".join(texts))), 1.0)
        costs |= dict.fromkeys(TOKEN_PATTERNS.values(), 1.5) | {r"^\d": 2.0, r"\d$": 2.0, ".": 2.5}
        for pattern, cost in costs.items():
            counts = examples.count_matches(column, pattern)
            for count in np.unique(counts)[1:].tolist():
                for is_negated in (False, True):
                    holds = (counts >= count) != is_negated
                    error = max((~holds[is_positive]).mean(), holds[is_negative].mean())
                    if error <= 0.05:
                        ranked.append((cost + 2 * (count > 1) + 200 * error, column, pattern, count, is_negated))
    # Some complex condition isolates almost any single row, which would hide a wrong example from verification.
    ranked = sorted(item for item in ranked if item[0] <= 3 or is_negative.sum() > 1)
    return [Condition(*item[1:]) for item in ranked[:5] if item[0] <= ranked[0][0] + 1]


def _fit_branches(search: ProgramSearch, rng: np.random.Generator) -> list[Branch]:
    """Cover the training rows greedily with branches, and add a condition to each branch that needs one."""
    outputs = search.outputs
    fits: list[BranchFit] = []
    constants: list[BranchFit] = []
    is_pending, min_support = np.ones(len(outputs), bool), max(2, len(outputs) // 20)
    while is_pending.sum() >= min_support and len(fits) + len(constants) < MAX_BRANCH_COUNT:
        value, count = Counter(outputs[is_pending]).most_common(1)[0]
        fit = _fit_branch(search, is_pending, rng) if count < is_pending.sum() else None
        if fit and fit.is_match.sum() >= min_support:
            fits.append(fit)
        elif fits and not constants and count >= min_support:
            constants.append(fit := BranchFit(Branch([(value,)], [1.0], []), is_pending & (outputs == value), 0.0))
        else:
            break
        is_pending = is_pending & ~fit.is_match
    branches, is_pending = [], np.ones(len(outputs), bool)
    for fit in fits + constants:
        predicted = search.examples.evaluate_program(fit.branch.programs[0])
        if (is_wrong := is_pending & (predicted != "") & (predicted != outputs)).any():
            fit.branch.conditions = _find_conditions(search.examples, fit.is_match, is_wrong)
        branches.append(fit.branch)
        if is_wrong.sum() >= min_support and not fit.branch.conditions:
            break
        is_pending &= ~fit.is_match
    return branches


def _select_probes(columns: dict[str, np.ndarray]) -> Evaluator:
    """Select rows of as many different shapes (sequences of character classes) as possible."""
    ranks, counts = [], Counter[str]()
    for cells in zip(*columns.values(), strict=True):
        shape = re.sub(r"\d", "0", re.sub(r"[A-Z]+", "A", re.sub(r"[a-z]+", "a", "\t".join(cells))))
        ranks.append(counts[shape])
        counts[shape] += 1
    rows = np.argsort(ranks, kind="stable")[:PROBE_ROW_COUNT]
    return Evaluator({name: texts[rows] for name, texts in columns.items()})


def _order_examples(outputs: np.ndarray) -> np.ndarray:
    """Order rows so that each output occurs once, the most frequent first, before any is repeated."""
    _, first_rows, counts = np.unique(pd.factorize(outputs)[0], return_index=True, return_counts=True)
    first_rows = first_rows[np.argsort(-counts, kind="stable")]
    return np.concatenate([first_rows, np.delete(np.arange(len(outputs)), first_rows)])


def _prepare_search(
    table: pd.DataFrame, target: str, sources: list[str], rows: np.ndarray, probe_rows: np.ndarray
) -> ProgramSearch | None:
    """Return a search on a prefix of the shuffled example `rows`, or None if they show no dependence."""
    columns = {name: convert_to_texts(table[name].iloc[rows[:TRAINING_ROW_COUNT]]) for name in sources}
    outputs = convert_to_texts(table[target].iloc[rows[:TRAINING_ROW_COUNT]])
    lengths = np.max([list(map(len, texts)) for texts in (outputs, *columns.values())], axis=0)
    training = np.flatnonzero(lengths <= MAX_TEXT_LENGTH)
    if len(training) < MIN_EXAMPLE_COUNT:
        return None
    training = training[_order_examples(outputs[training])]
    if len(training) > 2 * SCREEN_ROW_COUNT:
        # Repeated values inflate the first screen, so repeat it on distinct outputs, and for every source.
        distinct = training[: min(len(set(outputs[training])), 2 * SCREEN_ROW_COUNT)]
        if len(distinct) < MIN_EXAMPLE_COUNT:
            return None
        profile = ColumnProfile(outputs[distinct].tolist())
        scores = {name: score_dependence(ColumnProfile(columns[name][distinct].tolist()), profile) for name in sources}
        if max(scores.values()) < 1:
            return None
        sources = [name for name in sources if scores[name] >= 0.75]
        columns = {name: columns[name] for name in sources}
    probes = _select_probes({name: convert_to_texts(table[name].iloc[probe_rows]) for name in sources})
    return ProgramSearch(
        Evaluator({name: texts[training] for name, texts in columns.items()}), outputs[training], probes
    )


def _learn_rule(search: ProgramSearch, table: pd.DataFrame, target: str, rows: np.ndarray) -> StringRule | None:
    """Run `search`, and validate its result on all example `rows`."""
    if not (branches := _fit_branches(search, np.random.default_rng(0))):
        return None
    sources, outputs = list(search.examples.columns), convert_to_texts(table[target].iloc[rows])
    columns = {name: convert_to_texts(table[name].iloc[rows]) for name in sources}
    predicted = vote_on_outputs(branches, Evaluator(columns))[0]
    match_count = int((predicted == outputs).sum())
    violation_count = int((predicted != "").sum()) - match_count
    if match_count < max(MIN_EXAMPLE_COUNT, 0.6 * len(rows)) or violation_count > 1 + 0.1 * len(rows):
        return None
    used = _list_columns([program for branch in branches for program in branch.programs])
    used |= {condition.column for branch in branches for condition in branch.conditions}
    return StringRule(target, [name for name in sources if name in used], branches, match_count, violation_count)


def learn_string_rules(
    table: pd.DataFrame, sources_by_target: Mapping[str, Sequence[str]] | None = None
) -> list[StringRule]:
    """Learn at most one rule per target column from the rows in which it is not empty.

    Parameters
    ----------
    table : pandas.DataFrame
        The cells as they are written, with unique string column names. Missing values and "" are empty.
    sources_by_target : mapping, optional
        For each column that a rule may compute, the columns that it may read. The default is all pairs.

    Returns
    -------
    list of StringRule
        The rules, in the order of the targets. The result is deterministic. Two rules may be inverses of each other.
    """
    order = np.random.default_rng(0).permutation(len(table))
    if sources_by_target is None:
        sources_by_target = dict.fromkeys(table.columns, tuple(table.columns))

    @cache
    def build_profile(name: str, rows: tuple[int, ...]) -> ColumnProfile:
        return ColumnProfile(convert_to_texts(table[name].iloc[list(rows)]).tolist())

    is_known = {name: (table[name].notna() & table[name].ne("")).to_numpy(bool) for name in sources_by_target}
    known_counts = np.sum(list(is_known.values()), axis=0)
    rules, work = list[StringRule](), 0
    for target in is_known:
        rows = order[is_known[target][order]][:VALIDATION_ROW_COUNT]
        if len(rows) < MIN_EXAMPLE_COUNT or work > TABLE_WORK_BUDGET:
            continue
        # The most complete rows are the same for most targets, so their profiles are shared.
        screen_rows = tuple(rows[np.argsort(-known_counts[rows], kind="stable")[:SCREEN_ROW_COUNT]].tolist())
        scores = {
            name: score_dependence(build_profile(name, screen_rows), build_profile(target, screen_rows))
            for name in sources_by_target[target]
            if name != target
        }
        if max(scores.values(), default=0.0) >= 1:
            # A column that supplies one character can score low, so it need not pass the screen itself.
            selected = sorted(scores, key=lambda name: -scores[name])[:MAX_SOURCE_COUNT]
            if search := _prepare_search(table, target, selected, rows, order[: 10 * PROBE_ROW_COUNT]):
                rules += filter(None, [_learn_rule(search, table, target, rows)])
                work += search.work
    return rules
