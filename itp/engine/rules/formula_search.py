"""Search for formulas (sums, power laws, curves, sums of products), and the test that accepts one as a rule."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from itp.columns.encoding import Column, EncodedTable
from itp.engine.rules.base import ValueGroups
from itp.engine.rules.coefficients import LinearRelation, refine_relation
from itp.engine.rules.formula import FormulaFactor, FormulaRule, FormulaTerm, format_solution
from itp.engine.rules.formula_candidates import (
    MAX_NOISE,
    FeatureSpace,
    Paths,
    PathSearch,
    ProductFeature,
    fit_paths,
    make_loosest_factor,
    make_rate_factors,
)

_MIN_CELL_ACCURACY = 0.965  # a rule may fail as often as it would at this cell accuracy
_MIN_EVIDENCE = 12.0  # nats, net of the description length of the columns
_FITTED_MARGIN = 1.25  # for coefficients that are estimates
_MAX_NARROW_MISSES = 0.015
# How often a rounded rule may still hold after a cell is swapped with another row's. In coarse columns anything fits.
_MAX_SHUFFLED_FIT_ROUND, _MAX_SHUFFLED_FIT_ESTIMATED = 0.12, 0.05
_MAX_TEST_ROWS = 2000
# The fraction of the tolerance that real rounding errors reach, with one rounded column and with several.
_MIN_TOLERANCE_USE = (0.65, 0.3)
_MIN_VALUES_FOR_POWER = 100  # within the rounding of a coarser column, some exponent fits almost any curve
_FLOOR_OFFSET = 0.49999  # in steps; below one half, so that an exact multiple does not round down
_MIN_FORMULA_ROWS = 12
_SAMPLE_ROWS = 6000
_SEARCH_ROWS = (200, 500)  # wider tables need more rows to tell related columns from the rest
_MAX_SUMMANDS = 7
_MAX_FACTORS = 4
_MAX_RESIDUAL_RATIO = 0.2  # of a longer formula to the provisional one that it may replace
# Powers of two columns that may lie on a line; 0 stands for the logarithm.
_CURVES = ((1, 0), (0, 1), (1, 2), (2, 1), (1, -1), (-1, 1), (2, 2), (2, -2), (-2, 2))


def accept_formula(
    space: FeatureSpace,
    relation: LinearRelation,
    values: np.ndarray,
    columns: Sequence[Column],
    groups: Mapping[int, ValueGroups],
) -> FormulaRule | None:
    """Return the rule with the least rounding that it needs, or None if the shuffled rows reject it."""
    involved = space.get_columns(relation.features)
    values = values[np.flatnonzero(~np.isnan(values[:, involved]).any(axis=1))[:_MAX_TEST_ROWS]]
    terms, offset = _build_terms(space, relation, values)
    loose = FormulaRule(tuple(involved), "", 0, 0, terms, offset, tuple(float(columns[j].step) for j in involved))
    candidates = _enumerate_roundings(loose, 1.0 if relation.is_round else _FITTED_MARGIN, values)
    loosest = next(candidates)
    support, testable = loosest.test_rows(values)
    if support.sum() < max(_MIN_CELL_ACCURACY ** len(involved) * testable.sum() - 1, 1):
        return None
    # The loosest variant also accepts some wrong cells, so a tighter one may have less support.
    min_support = 0.99 * support.sum() - 0.5 * (testable.sum() - support.sum())
    rule = next((rule for rule in candidates if rule.test_rows(values)[0].sum() >= min_support), loosest)
    if not _is_significant(rule, values[testable], groups, relation.is_round):
        return None
    rule.text = f"{columns[involved[0]].name} = {format_solution(terms, offset, involved[0], columns)}"
    if not (rounded := get_rounded_integer_columns(rule)):
        return rule
    has_fitted_power = any(12 * factor.power % 1 > 1e-9 for term in terms for factor in term.factors)
    if has_fitted_power and min(len(groups[j].values) for j in rounded) < _MIN_VALUES_FOR_POWER:
        return None
    values = values[rule.test_rows(values)[0]]
    residual, tolerance = rule.compute_residuals(values)
    if 0 < abs(offset) <= 1.1 * np.median(tolerance):
        # Such an offset is the mean of an omitted term, or of the fraction that truncation removes.
        return _try_floor(rule, values, columns)
    rounded_count = sum(bool(factor.rounding) for term in rule.terms for factor in term.factors)
    return rule if np.quantile(np.abs(residual) / tolerance, 0.995) >= _MIN_TOLERANCE_USE[rounded_count > 1] else None


def get_rounded_integer_columns(rule: FormulaRule) -> set[int]:
    """Return the indices of the columns with a step of 1 or more that `rule` assumes to be rounded."""
    steps = dict(zip(rule.columns, rule.steps, strict=True))
    factors = (factor for term in rule.terms for factor in term.factors)
    return {factor.column for factor in factors if factor.rounding and steps[factor.column] >= 1}


def _try_floor(rule: FormulaRule, values: np.ndarray, columns: Sequence[Column]) -> FormulaRule | None:
    """Rewrite `rule` as `column = floor(expression)` with no offset, if that is exact on `values` (rows, columns)."""
    for index, term in enumerate(rule.terms):
        factor, column = term.factors[0], columns[term.factors[0].column]
        if len(term.factors) == 1 and factor.is_plain and factor.rounding and column.step == 1:
            terms = list(rule.terms)
            terms[index] = replace(term, factors=(replace(factor, rounding=0.5),))
            floor = replace(rule, terms=tuple(terms), offset=term.coefficient * _FLOOR_OFFSET)
            prediction = floor.predict_column(EncodedTable(values, np.zeros(values.shape, bool)), factor.column)
            if (prediction.value == values[:, factor.column]).mean() >= 1 - _MAX_NARROW_MISSES:
                floor.text = f"{column.name} = floor({format_solution(terms, 0.0, factor.column, columns)})"
                return floor
    return None


def _build_terms(
    space: FeatureSpace, relation: LinearRelation, values: np.ndarray
) -> tuple[tuple[FormulaTerm, ...], float]:
    target, *inputs = (space.features[feature] for feature in relation.features)
    pairs = list(zip(relation.slopes.tolist(), inputs, strict=True))
    target_term = FormulaTerm(-1.0, target)
    if not space.logarithmic:
        return (target_term, *(FormulaTerm(slope, feature) for slope, feature in pairs)), float(relation.offset)
    product = FormulaTerm(float(relation.offset), tuple(replace(feature[0], power=power) for power, feature in pairs))
    with np.errstate(all="ignore"):
        signs = np.sign(product.compute_value(values)[0]) * np.sign(target_term.compute_value(values)[0])
    return (target_term, replace(product, coefficient=-product.coefficient) if np.nansum(signs) > 0 else product), 0.0


def _enumerate_roundings(rule: FormulaRule, margin: float, values: np.ndarray) -> Iterator[FormulaRule]:
    """Yield `rule` with the loosest assumption on which columns were rounded, then the others, tightest first."""

    def make_variant(rounded: frozenset[int], noise: float) -> FormulaRule:
        def adjust_factor(factor: FormulaFactor) -> FormulaFactor:
            rounding = factor.rounding * margin * (factor.column in rounded)
            return replace(factor, rounding=rounding, noise=min(factor.noise, noise))

        terms = tuple(FormulaTerm(term.coefficient, tuple(map(adjust_factor, term.factors))) for term in rule.terms)
        return replace(rule, terms=terms)

    steps = dict(zip(rule.columns, rule.steps, strict=True))
    stepped = frozenset(j for j, step in steps.items() if step)
    fractions = frozenset(j for j in stepped if steps[j] < 1)
    yield make_variant(stepped, MAX_NOISE)
    choices = [frozenset(), *(frozenset([j]) for j in rule.columns if j in stepped), fractions]
    choices += [fractions | ({rule.columns[0]} & stepped), stepped]
    sample = values[rule.test_rows(values)[0]][:200]
    choices = sorted(
        dict.fromkeys(choices), key=lambda each: np.median(make_variant(each, 0).compute_residuals(sample)[1])
    )
    noisy = any(factor.noise for term in rule.terms for factor in term.factors)
    for noise in (1e-12, 1e-9, 2e-7, MAX_NOISE) if noisy else (0.0,):
        for rounded in choices:
            yield make_variant(rounded, noise)


def _is_significant(rule: FormulaRule, values: np.ndarray, groups: Mapping[int, ValueGroups], is_round: bool) -> bool:
    """Return whether `rule` holds away from the columns' modes, and fails when any one column is shifted."""
    support, _ = rule.test_rows(values)
    # Wrong cells cause large errors. Many near misses indicate a mere correlation.
    if (rule.test_rows(values, margin=3)[0] & ~support).sum() > _MAX_NARROW_MISSES * len(values) + 1:
        return False
    involved = list(rule.columns)
    expected = _MIN_CELL_ACCURACY ** len(involved)
    informative = values[:, involved] != [groups[j].mode for j in involved]
    if support[informative.any(axis=1)].sum() < expected * informative.any(axis=1).sum() - 1:
        return False
    if (support @ informative.astype(int) < np.maximum((expected - 0.15) * informative.sum(axis=0), 3)).any():
        return False

    values, informative = values[support], informative[support]
    distinct = len(np.unique(values[:, involved] @ np.sqrt(np.arange(2, len(involved) + 2) + np.pi)))
    is_rounded = any(factor.rounding for term in rule.terms for factor in term.factors)
    shuffled_fit_rates = []
    for index, j in enumerate(involved):
        observed = values[:, j].copy()
        values[:, j] = np.roll(observed, 1)
        changed, survives = values[:, j] != observed, rule.test_rows(values)[0]
        values[:, j] = observed
        if not changed.any() or survives[changed].mean() > 0.6:
            return False
        shuffled_fit_rates.append(survives[informative[:, index]].mean())
    if is_rounded and min(shuffled_fit_rates) > (_MAX_SHUFFLED_FIT_ROUND if is_round else _MAX_SHUFFLED_FIT_ESTIMATED):
        return False
    evidence = (distinct - 2 * len(involved)) * -np.log(max(min(shuffled_fit_rates), 0.02))
    return bool(evidence >= _MIN_EVIDENCE + len(involved) * np.log(len(groups)))


def find_formulas(
    cells: EncodedTable, columns: Sequence[Column], groups: Mapping[int, ValueGroups], rng: np.random.Generator
) -> list[FormulaRule]:
    numeric = {j: group for j, group in groups.items() if columns[j].kind in ("number", "date")}
    if len(numeric) < 2 or len(cells) < _MIN_FORMULA_ROWS:
        return []
    values = cells.values[rng.choice(len(cells), min(len(cells), _SAMPLE_ROWS), replace=False)]
    search = _FormulaSearch(values, columns, numeric)
    with np.errstate(all="ignore"):  # a fit that overflows is not finite, and so is never accepted
        search.run_search()
    for rule in search.rules:
        rule.support_count, rule.tested_count = (int(rows.sum()) for rows in rule.test_rows(cells.values))
    return search.rules


class _FormulaSearch:
    def __init__(self, values: np.ndarray, columns: Sequence[Column], groups: Mapping[int, ValueGroups]) -> None:
        self.values, self.columns, self.groups = np.asfortranarray(values), columns, groups
        self.factors = [make_loosest_factor(j, columns[j], group) for j, group in groups.items()]
        gaps = np.isnan(self.values[:, list(groups)]).sum(axis=1)
        self.sample = values[np.argsort(gaps, kind="stable")[: int(np.clip(8 * len(groups), *_SEARCH_ROWS))]]
        self.rules: list[FormulaRule] = []
        self.rule_counts: Counter[int] = Counter()
        self.trials_left = 0
        # Rules that assume integers to be rounded, with their residuals: a further term may make them exact.
        self.provisional: dict[FormulaRule, float] = {}

    def run_search(self) -> None:
        plain: list[ProductFeature] = [(factor,) for factor in self.factors]
        sums = self._search_space(FeatureSpace(plain, False, self.sample), np.arange(len(plain)), _MAX_SUMMANDS)
        numbers = [factor for factor in self.factors if self.columns[factor.column].kind == "number"]
        if len(numbers) < 2:
            return
        rates = [rate for factor in numbers for rate in make_rate_factors(factor, self.groups[factor.column])]
        logarithms = FeatureSpace([(factor,) for factor in numbers + rates], True, self.sample)
        power_laws = self._search_space(logarithms, np.arange(len(numbers)), _MAX_FACTORS)
        self._find_curves(sums.correlation)
        if len(power_laws.fitted) > 1:
            self._find_sums_of_products(plain, logarithms, power_laws.fitted[1])

    def _find_sums_of_products(self, plain: list[ProductFeature], logarithms: FeatureSpace, triples: Paths) -> None:
        """A product that nearly explains a column may be one of its terms: price x quantity + shipping."""
        near = (triples.relative_residual < 0.5) & (np.abs(triples.slopes - 0.8) < 0.45).all(axis=1)
        near &= np.array([self._is_useful(frozenset(logarithms.get_columns(path))) for path in triples.features], bool)
        paths = [[logarithms.features[feature] for feature in path] for path in triples.features[near][: len(plain)]]
        if paths:
            products = list(dict.fromkeys(first + second for _, first, second in paths))
            targets = np.unique([plain.index(target) for target, _, _ in paths])
            self._search_space(FeatureSpace(plain + products, False, self.sample), targets, _MAX_SUMMANDS)

    def _find_curves(self, correlation: np.ndarray) -> None:
        """Tries a few powers, and the logarithm, on each pair of numbers that rise or fall together."""
        is_number = np.array([self.columns[factor.column].kind == "number" for factor in self.factors])
        similarity = np.abs(correlation) * np.outer(is_number, is_number) * ~np.eye(len(is_number), dtype=bool)
        related_columns = np.argsort(-similarity, axis=1, kind="stable")[:, :3].tolist()
        pairs = sorted(
            {(min(a, b), max(a, b)) for a, row in enumerate(related_columns) for b in row if similarity[a, b] > 0.7}
        )
        features: dict[ProductFeature, int] = {}
        paths = []
        for pair in pairs:
            for powers in _CURVES:
                transformed = [
                    (replace(self.factors[index], power=float(power or 1), log=not power),)
                    for index, power in zip(pair, powers, strict=True)
                ]
                path = [features.setdefault(feature, len(features)) for feature in transformed]
                paths.append(path[::-1] if powers[1] == 1 else path)
        if paths:
            space = FeatureSpace(list(features), False, self.sample[: _SEARCH_ROWS[0]])
            self.trials_left = len(pairs) + 10
            self._test_paths(space, fit_paths(space.standardized, np.array(paths)))

    def _search_space(self, space: FeatureSpace, targets: np.ndarray, max_inputs: int) -> PathSearch:
        self.trials_left = 30 + 6 * len(targets)
        known = len(self.rules)
        search = PathSearch(space, self._test_paths)
        search.follow_best(targets, max_inputs)
        # Only overlapping formulas justify the wider search.
        if len(self.rules) > known and max(self.rule_counts.values()) > 1:
            search.try_triples(targets)
        return search

    def _test_paths(self, space: FeatureSpace, paths: Paths) -> np.ndarray:
        """Test the promising paths, simplest first. Return a mask of those that now contain a rule."""
        involved = [frozenset(space.get_columns(path)) for path in paths.features.tolist()]
        tried = set()
        complexity = (np.abs(np.abs(paths.slopes) - 1) > 0.01).sum(axis=1)
        for index in sorted(
            np.flatnonzero(paths.promising), key=lambda index: (complexity[index], paths.relative_residual[index])
        ):
            features = paths.features[index].tolist()
            if (
                self.trials_left
                and frozenset(features) not in tried
                and self._is_useful(involved[index], paths.relative_residual[index])
            ):
                tried.add(frozenset(features))
                self.trials_left -= 1
                self._test_relation(
                    space, LinearRelation(features, paths.slopes[index]), paths.relative_residual[index]
                )
        return np.array([self._contains_rule(columns, residual=0) for columns in involved], bool)

    def _test_relation(self, space: FeatureSpace, approximate: LinearRelation, residual: float) -> None:
        sparse_features = [] if space.logarithmic else np.flatnonzero(space.standardized.center == 0).tolist()
        sparse_features = [
            index for index in sparse_features if len(space.features[index]) == 1 and space.features[index][0].is_plain
        ]
        relation = refine_relation(space, approximate, self.values, sparse_features)
        if relation and self._is_useful(frozenset(space.get_columns(relation.features)), residual):
            rule = accept_formula(space, relation, self.values, self.columns, self.groups)
            if rule:
                self._add_rule(rule, residual)

    def _add_rule(self, rule: FormulaRule, residual: float) -> None:
        """Add `rule` in place of the provisional rules that it extends, unless it needs the same rounding."""
        rounded = get_rounded_integer_columns(rule)
        for other in self.rules:
            if set(rule.columns) < set(other.columns) and rounded - get_rounded_integer_columns(other):
                return  # its tolerance only absorbs the longer rule's other terms
        extended = [other for other in self.provisional if set(other.columns) <= set(rule.columns)]
        if any(
            len(other.columns) == len(rule.columns) or get_rounded_integer_columns(other) <= rounded
            for other in extended
        ):
            return
        for other in extended:
            del self.provisional[other]
            self.rules.remove(other)
            self.rule_counts.subtract(other.columns)
        self.rules.append(rule)
        self.rule_counts.update(rule.columns)
        if rounded:
            self.provisional[rule] = residual

    def _is_useful(self, involved: frozenset[int], residual: float = np.inf) -> bool:
        """Return whether a rule on `involved` adds enough; long rules add little to columns that have several."""
        max_uses = 6 if len(involved) <= 3 else 2
        return min(self.rule_counts[j] for j in involved) < max_uses and not self._contains_rule(involved, residual)

    def _contains_rule(self, involved: frozenset[int], residual: float) -> bool:
        """Whether `involved` includes a rule's columns. A far smaller `residual` overrides a provisional rule."""
        return any(
            involved.issuperset(rule.columns) and residual >= _MAX_RESIDUAL_RATIO * self.provisional.get(rule, 0)
            for rule in self.rules
        )
