"""Search for the lowest-cost programs that reproduce a few examples exactly.

A search state holds, per example, the length of the output prefix produced so far; an edge is an expression that
extends every prefix. Costs approximate description lengths in bits.
"""

import heapq
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import cache, partial
from itertools import count, product
from math import inf, log2
from operator import add, getitem, sub
from typing import NamedTuple

import numpy as np

from itp.engine.rules import string_formats
from itp.engine.rules.string_programs import (
    CASES,
    FILTERS,
    TOKEN_PATTERNS,
    DateField,
    Evaluator,
    Expression,
    Field,
    NumberField,
    Padding,
    Position,
    Program,
    Substring,
    TimeField,
)

WORK_BUDGET = 400_000  # per target column; a unit is roughly one candidate tested against one example
MAX_PROGRAM_COUNT = 40
MAX_COST_GAP = 8.0  # between the best program and an alternative
MAX_MATCH_INDEX = 12
FIELD_COST = 2.0
FAILURE_COST = 4.0  # of a position that exists in none of the probe rows
CASE_COSTS = {"": 0.0, "lower": 1.0, "upper": 1.0, "title": 2.0, "capitalize": 3.0}
TOKEN_COSTS = dict.fromkeys(TOKEN_PATTERNS.values(), 3.0) | {
    TOKEN_PATTERNS[name]: cost for name, cost in {"token": 1.2, "word": 1.8, "digits": 1.8, "letters": 2.2}.items()
}
DATE_COSTS = {symbol: 4.0 if symbol in ("F", "e", "YYYY") else 1.0 for symbol in string_formats.DATE_FORMATS}
CLOCK_PATTERNS = [
    *("m", "mm", "H", "HH", "H:mm", "HH:mm"),
    *("".join(parts) for parts in product(("h", "hh"), ("", ":mm"), ("", "a", " a"))),
]

Vector = tuple[int, ...]
Alternatives = list[tuple[float, Expression]]


class Edge(NamedTuple):
    """A transition to `state`; `expand()` lists its expressions, each costing at least `cost`."""

    cost: float
    state: Vector
    expand: Callable[[], Alternatives]


def measure_common_prefix(texts: Sequence[str]) -> int:
    first, last = min(texts), max(texts)
    return next((index for index, character in enumerate(first) if character != last[index]), len(first))


def compute_constant_cost(text: str) -> float:
    return 0.5 + sum(2.0 if character.isalnum() else 0.3 for character in text)


def propose_tokens(text: str) -> dict[str, float]:
    """Return the regexes that may anchor a position in texts similar to `text`, with their costs."""
    costs = {}
    for word in re.findall(r"[^\W\d_]{2,}", text)[:20]:
        costs[word] = costs[rf"{word}\W+"] = 4.5
    for digits in re.findall(r"\d+(?:[-./:]\d+)*", text)[:20]:
        shape = re.sub(r"\d+", lambda match: rf"\d{{{len(match[0])}}}", re.escape(digits))
        costs[rf"(?<!\d){shape}(?!\d)"] = 3.5 if digits.isdigit() else 2.5
    for delimiter in map(re.escape, dict.fromkeys(re.findall(r"[\W_]", text))):
        costs |= {delimiter: 1.8, f"[^{delimiter}]+": 1.6, rf"{delimiter}\s*": 3.0}
        for token in (TOKEN_PATTERNS["digits"], TOKEN_PATTERNS["letters"]):
            costs[token + delimiter] = costs[delimiter + token] = 4.5
    for delimiter in re.findall(r"[\W_]{2,4}", text):
        costs.setdefault(re.escape(delimiter), 2.5)
    return costs | TOKEN_COSTS


@cache
def _list_time_fields() -> dict[TimeField, float]:
    """Return the cost of each time format and rounding, with an empty column name."""
    costs = {TimeField("", pattern): 1.0 for pattern in (*CLOCK_PATTERNS, "s", "ss", "a")}
    for step, pattern in product((5, 10, 15, 20, 30, 60, 120, 180, 240, 360), CLOCK_PATTERNS):
        half = step // 2
        bins = {(0, 0): 0, (half, 0): 1, (step - 1, 0): 2, (0, step): 1, (0, step - 1): 2, (half, half): 3}
        for (shift, offset), cost in (bins | {(half, -half): 3}).items():
            costs[TimeField("", pattern, "", step, shift, offset)] = 4.5 + cost
    return costs | {replace(field, case="lower"): cost + 1 for field, cost in costs.items() if "a" in field.pattern}


def _compute_context_cost(program: Program, part: Expression) -> float:
    """Return the extra cost of appending `part` to `program`.

    It penalises a split constant, a slice of a column already parsed as a date, and unequal day and month padding.
    """
    if program and isinstance(part, str) and isinstance(program[-1], str):
        return 2 * MAX_COST_GAP
    if isinstance(part, Substring):
        return 2.0 * any(isinstance(other, DateField) and other.column == part.column for other in program)
    if not isinstance(part, DateField):
        return 0.0
    pairs = [{part.symbol, other.symbol} for other in program if isinstance(other, DateField)]
    return 2.0 * ({"d", "MM"} in pairs or {"dd", "M"} in pairs)


def _fold_case(text: str) -> str:
    """Map case variants to the same string without changing its length."""
    return "".join(character.upper()[0].lower()[0] for character in text) if not text.isascii() else text.lower()


class PositionIndex:
    """The positions of one filtered column, grouped by their character indices in the examples."""

    def __init__(self, search: "ProgramSearch", field: Substring, texts: list[str]) -> None:
        self.field, self.texts, self.folded = field, texts, [_fold_case(text) for text in texts]
        self.cost = FIELD_COST + 4.0 * bool(field.filter_name)
        lengths = tuple(map(len, texts))
        # Members are (cost, pattern, index, is_end, offset): plain tuples, because few become a Position.
        self.groups: dict[Vector, list[tuple[float, str, int, bool, int]]] = defaultdict(list)
        self.relative_tokens = []
        for pattern, cost in propose_tokens(texts[0]).items():
            spans = [search.find_spans(pattern, text) for text in texts]
            if cost <= 3 and all(starts for starts, _ in spans):
                self.relative_tokens.append((cost, re.compile(pattern)))
            for is_end, step in product((False, True), (1, -1)):
                vectors = zip(*(span[is_end][::step][:MAX_MATCH_INDEX] for span in spans), strict=False)
                for rank, vector in enumerate(vectors):
                    member_cost = cost + log2(1 + rank) + 0.2 * (step < 0)
                    self.groups[vector].append((member_cost, pattern, rank if step > 0 else ~rank, is_end, 0))
            search.work += 4 * len(texts)
        anchors = [(vector, min(members)) for vector, members in self.groups.items()]
        for (vector, (cost, pattern, index, is_end, _)), offset in product(anchors, (-3, -2, -1, 1, 2, 3)):
            shifted = tuple([position + offset for position in vector])
            self.groups[shifted].append((cost + 3 + abs(offset) / 2, pattern, index, is_end, offset))
        for offset in range(min(*lengths, 40) + 1):
            cost = 3 + log2(offset) / 2 if offset else 0.0
            self.groups[(offset,) * len(texts)].append((cost, "", 0, False, offset))
            self.groups[tuple(length - offset for length in lengths)].append((cost, "", 0, True, -offset))
        self.starts: dict[Vector | tuple[str, ...], list[Vector]] = defaultdict(list)
        self.ends: dict[int, list[Vector]] = defaultdict(list)
        for vector, members in self.groups.items():
            members.sort()
            if min(vector) >= 0 and (margin := min(map(sub, lengths, vector))) >= 0:
                self.ends[vector[0]].append(vector)
                if margin:
                    self.starts[tuple(map(getitem, self.folded, vector))].append(vector)
        search.work += 3 * len(self.groups)

    def list_whole_tokens(self, start: Vector, end: Vector, cases: list[str]) -> Alternatives:
        """List, cheapest first, the substrings that are one whole match and so pay for only one position."""
        return [
            (
                self.cost + cost + 0.3 + CASE_COSTS[case],
                replace(self.field, start=Position(pattern, index), end=Position(pattern, index, True), case=case),
            )
            for cost, pattern, index, is_end, offset in self.groups[start][:8]
            if pattern and not is_end and not offset and (cost, pattern, index, True, 0) in self.groups.get(end, ())
            for case in cases
        ]

    def find_ends(self, start: Vector, limits: Vector) -> dict[Vector, list[tuple]]:
        """Return the end positions, by their indices, of the substrings from `start` no longer than `limits`."""
        ends: dict[Vector, list[tuple]] = defaultdict(list)
        stops = tuple(map(add, start, limits))
        for position in range(start[0] + 1, stops[0] + 1):
            for end in self.ends.get(position, ()):
                if all(low < value <= high for low, value, high in zip(start, end, stops, strict=True)):
                    ends[end] += self.groups[end][:12]
        for length in range(1, min(*limits, 12) + 1):
            cost = 2.5 + log2(length) / 2 if length > 1 else 1.0
            ends[tuple(value + length for value in start)].append((cost, "", 0, False, length, True))
        for (cost, regex), is_end in product(self.relative_tokens if max(limits) > 1 else (), (False, True)):
            found = []
            for text, low, high in zip(self.texts, start, stops, strict=True):
                match = regex.search(text, low + 1 - is_end)
                if not match or match.span()[is_end] > high:
                    break
                found.append(match.span()[is_end])
            else:
                ends[tuple(found)].append((cost + 0.3, regex.pattern, 0, is_end, 0, True))
        return ends


class ProgramSearch:
    """Searches subsets of the examples under one WORK_BUDGET.

    Parameters
    ----------
    examples : Evaluator
        The source cells of the examples.
    outputs : numpy.ndarray
        The expected output of each example.
    probes : Evaluator
        Source cells of any rows. Expressions that agree on all of them are treated as equivalent.
    """

    def __init__(self, examples: Evaluator, outputs: np.ndarray, probes: Evaluator) -> None:
        self.examples, self.outputs, self.probes, self.work = examples, outputs, probes, 0
        # Per-instance caches, so that no cell outlives the search.
        self.find_spans = cache(self._find_spans)
        self.match_fields = cache(self._match_fields)
        self.match_transforms = cache(self._match_transforms)

    @property
    def is_exhausted(self) -> bool:
        return self.work > WORK_BUDGET

    @staticmethod
    def _find_spans(pattern: str, text: str) -> tuple[list[int], list[int]]:
        matches = list(re.finditer(pattern, text))
        return [match.start() for match in matches], [match.end() for match in matches]

    def _match_fields(self, column: str, row: int) -> dict[Field, tuple[float, str]]:
        """Return the (cost, value) of each date, time and whole-cell field whose value is in the output of `row`."""
        text, output = self.examples.columns[column][row], self.outputs[row]
        fields: dict[Field, tuple[float, str]] = {}
        for order in string_formats.DATE_ORDERS:
            parsed = string_formats.parse_date(text, order)
            for symbol, cost in DATE_COSTS.items() if parsed else ():
                value = string_formats.format_date(parsed, symbol)
                for case in ("", "lower", "upper") if value.isalpha() else ("",):
                    if value and CASES[case](value) in output:
                        fields[DateField(column, order, symbol, case)] = cost + CASE_COSTS[case], CASES[case](value)
        if (seconds := string_formats.parse_time(text)) is not None:
            self.work += 2 * len(_list_time_fields())
            for field, cost in _list_time_fields().items():
                if (value := field.format_seconds(seconds)) in output:
                    fields[replace(field, column=column)] = cost, value
        edits: list[tuple[str, tuple[str, ...]]] = [(name, ()) for name in FILTERS if name]
        edits += [("", pair) for pair in product(" -_./,", ("", *" -_./,")) if pair[0] != pair[1]]
        for name, pair in edits:
            edited = text.replace(*pair) if pair else FILTERS[name](text)
            for case, cost in CASE_COSTS.items() if edited and _fold_case(edited) in _fold_case(output) else ():
                if (value := CASES[case](edited)) in output:
                    fields[Substring(column, case=case, filter_name=name, replacement=pair)] = (
                        5 + bool(pair) + cost,
                        value,
                    )
        self.work += 300
        return fields

    def _match_transforms(self, number: Decimal, output: str) -> set[string_formats.NumberTransform]:
        """Return the transforms that map `number` to a number in `output`, ignoring the sign."""
        variants = (output, re.sub(r"(?<=\d)[ '](?=\d{3})", "", output), re.sub(r"[.,]", " ", output))
        expected = {
            abs(value) for pair in product(variants, (False, True)) for value in string_formats.parse_numbers(*pair)
        }
        transforms = string_formats.list_number_transforms()
        self.work += len(transforms)
        return {item for item in transforms if abs(item.transform_number(number)) in expected}

    def _generate_number_fields(self, column: str, rows: Sequence[int]) -> Iterator[tuple[float, Field, list[str]]]:
        """Yield (cost, field, values) for the number formats whose values are in the outputs of `rows`."""
        texts, outputs = self.examples.columns[column][list(rows)], [self.outputs[row] for row in rows]
        if not all(re.search(r"\d", output) for output in outputs):
            return
        joined, costs = "\n".join(outputs), string_formats.list_number_transforms()
        identity = next(iter(costs))
        widths = sorted({1, 2} | {len(digits) for digits in re.findall(r"(?<![\d.])0\d+", joined)})
        decimals = sorted({0} | {len(digits) for digits in re.findall(r"(?<=\d[.,])\d+", joined)})
        groups = sorted({"", *re.findall(r"(?<=\d)[,. '](?=\d{3})", joined)})
        styles = [
            item for item in product(widths, decimals, groups, ".," if "," in joined else ".") if item[2] != item[3]
        ]
        for has_comma in (False, True) if any("," in text for text in texts) else (False,):
            parsed = [string_formats.parse_numbers(text, has_comma) for text in texts]
            indices = [*range(min(*map(len, parsed), 3))]
            for index in [*indices, -1] if indices and max(map(len, parsed)) > 1 else indices:
                numbers, transforms = [row[index] for row in parsed], set(costs)
                for number, output in zip(numbers, outputs, strict=True):
                    transforms = transforms and transforms & self.match_transforms(number, output)
                for transform in sorted(transforms | {identity}, key=lambda item: (costs[item], item))[:80]:
                    exponent, step, mode, offset = transform
                    results = [transform.transform_number(number) for number in numbers]
                    self.work += 3 * len(styles)
                    for style in styles if len(set(results)) > 1 else ():
                        pairs = zip(results, outputs, strict=True)
                        if all(string_formats.format_number(result, *style) in output for result, output in pairs):
                            cost = max(2.5 + costs[transform], 4.5) + 2 * has_comma + abs(index) + (style[0] > 1)
                            cost += 0.5 * bool(style[1]) + 2 * (style[3] == ",")
                            field = NumberField(
                                column, index, has_comma, exponent, str(step), mode, str(offset), *style
                            )
                            yield cost, field, [string_formats.format_number(result, *style) for result in results]

    def _collect_fields(self, rows: Sequence[int]) -> dict[tuple[str, ...], Alternatives]:
        """Group the fields that do not depend on the search state by their values in `rows`."""
        groups: dict[tuple[str, ...], Alternatives] = defaultdict(list)
        for column in self.examples.columns:
            fields = self.match_fields(column, rows[0])
            shared = list(fields)
            for row in rows[1:]:
                self.work += len(shared)
                shared = [field for field in shared if field in self.match_fields(column, row)]
            for field in shared:
                cost = FIELD_COST + fields[field][0]
                if isinstance(field, DateField):
                    _, dates = self.probes.parse_dates(column, field.order)
                    cost += 1.5 * any(parsed and parsed.violates_order for parsed in dates) + (field.order == "ymd")
                groups[tuple(self.match_fields(column, row)[field][1] for row in rows)].append((cost, field))
            for cost, field, values in self._generate_number_fields(column, rows):
                groups[tuple(values)].append((FIELD_COST + cost, field))
        return groups

    def _expand_substring(
        self, index: PositionIndex, start: Vector, ends: list[tuple], cases: list[str]
    ) -> Alternatives:
        """List the substrings of one edge that differ on the probe rows."""
        texts = list(map(FILTERS[index.field.filter_name], self.probes.columns[index.field.column]))

        def select_distinct(members: list[tuple], starts: Sequence[int]) -> list[tuple[float, Position, Vector]]:
            distinct: dict[Vector, tuple[float, Position, Vector]] = {}
            for cost, *arguments in sorted(members)[:12]:
                found = tuple((position := Position(*arguments)).locate_all(texts, starts))
                distinct.setdefault(
                    found, (cost + FAILURE_COST * sum(i < 0 for i in found) / len(found), position, found)
                )
                self.work += len(texts)
            return sorted(distinct.values(), key=lambda item: item[0])[:4]

        return [
            (
                index.cost + start_cost + end_cost + CASE_COSTS[case],
                replace(index.field, start=first, end=last, case=case),
            )
            for start_cost, first, found in select_distinct(index.groups[start], ())
            for end_cost, last, _ in select_distinct(ends, found)
            for case in cases
        ]

    def _generate_substring_edges(self, index: PositionIndex, state: Vector, rests: list[str]) -> Iterator[Edge]:
        folded = [_fold_case(rest) for rest in rests]
        for start in index.starts.get(tuple(rest[0] for rest in folded), ()):
            suffixes = zip(index.folded, start, folded, strict=True)
            limits = tuple(measure_common_prefix([text[position:], rest]) for text, position, rest in suffixes)
            self.work += 60
            for end, members in index.find_ends(start, limits).items():
                self.work += 20
                substrings = [text[low:high] for text, low, high in zip(index.texts, start, end, strict=True)]
                expected = [rest[: len(substring)] for rest, substring in zip(rests, substrings, strict=True)]
                if cases := [case for case, convert in CASES.items() if list(map(convert, substrings)) == expected]:
                    cases = cases[:1] if not cases[0] else cases
                    cost = index.cost + index.groups[start][0][0] + min(members)[0] + CASE_COSTS[cases[0]]
                    following = tuple(map(add, state, map(len, substrings)))
                    yield Edge(cost, following, cache(partial(self._expand_substring, index, start, members, cases)))
                    if tokens := index.list_whole_tokens(start, end, cases):
                        yield Edge(tokens[0][0], following, tokens.copy)

    def _build_graph(
        self, rows: Sequence[int], outputs: list[str]
    ) -> tuple[dict[Vector, list[Edge]], dict[Vector, float]]:
        """Return the edges of each reachable state, and its lowest cost to the final state."""
        fields, indexes = self._collect_fields(rows), []
        for column, name in product(self.examples.columns, ("", "unaccent", "keep_digits")):
            cells = self.examples.columns[column][list(rows)].tolist()
            texts = list(map(FILTERS[name], cells))
            if all(texts) and (not name or texts != cells):
                indexes.append(PositionIndex(self, Substring(column, filter_name=name), texts))
        initial, final = (0,) * len(rows), tuple(map(len, outputs))
        graph: dict[Vector, list[Edge]] = {}
        pending = [initial]
        while pending and not self.is_exhausted:
            if (state := pending.pop()) in graph:
                continue
            rests = [output[position:] for output, position in zip(outputs, state, strict=True)]
            edges = graph[state] = []
            transitions: list[tuple[Sequence[str], Alternatives]] = []
            for is_left in (True, False) if len(set(final)) == 1 else ():
                for fill in " 0*_.-#" if is_left == (state == initial) else ():
                    pads = [rest[: len(rest) - len(rest.lstrip(fill))] for rest in rests]
                    if len(set(pads)) > 1 and (is_left or pads == rests):
                        transitions.append((pads, [(4.0, Padding(final[0], fill, is_left))]))
            if all(rests):
                prefix = rests[0][: measure_common_prefix(rests)]
                for constant in (prefix[:length] for length in range(1, len(prefix) + 1)):
                    transitions.append(([constant] * len(rows), [(compute_constant_cost(constant), constant)]))
                transitions += [item for item in fields.items() if all(map(str.startswith, rests, item[0]))]
                for index in indexes:
                    edges += self._generate_substring_edges(index, state, rests)
            for values, alternatives in transitions:
                cost = min(cost for cost, _ in alternatives)
                edges.append(Edge(cost, tuple(map(add, state, map(len, values))), alternatives.copy))
            self.work += 20 + len(fields) + 3 * len(transitions)
            pending += [edge.state for edge in sorted(edges, key=lambda edge: sum(edge.state))]
        remaining = {final: 0.0}
        for state in sorted(graph.keys() - {final}, key=sum, reverse=True):
            remaining[state] = min((edge.cost + remaining.get(edge.state, inf) for edge in graph[state]), default=inf)
        return graph, remaining

    def find_programs(self, rows: Sequence[int]) -> list[tuple[float, Program]]:
        """Return up to MAX_PROGRAM_COUNT (cost, program) pairs that reproduce the examples `rows`, by A* search."""
        if self.is_exhausted:
            return []
        outputs = [self.outputs[row] for row in rows]
        graph, remaining = self._build_graph(rows, outputs)
        initial, final, sequence = (0,) * len(rows), tuple(map(len, outputs)), count()
        # An entry with an edge is expanded only when it is popped, because expansion evaluates the probe rows.
        heap: list[tuple[float, int, float, Vector, Program, Edge | None]] = [(0.0, 0, 0.0, initial, (), None)]
        programs: list[tuple[float, Program]] = []
        while heap and len(programs) < MAX_PROGRAM_COUNT and next(sequence) < 20_000:
            bound, _, cost, state, program, edge = heapq.heappop(heap)
            if programs and bound > programs[0][0] + MAX_COST_GAP:
                break
            if edge:
                orders = {part.column: part.order for part in program if isinstance(part, DateField)}
                for part_cost, part in self._drop_equivalent(edge.expand(), orders):
                    entry = cost + part_cost + _compute_context_cost(program, part), edge.state, (*program, part), None
                    heapq.heappush(heap, (entry[0] + remaining[edge.state], -next(sequence), *entry))
            elif state == final:
                programs.append((cost, program))
            for following in () if edge else graph.get(state, ()):
                if (bound := cost + following.cost + remaining.get(following.state, inf)) < inf:
                    heapq.heappush(heap, (bound, -next(sequence), cost, state, program, following))
        return programs

    def _drop_equivalent(self, alternatives: Alternatives, orders: dict[str, str]) -> Alternatives:
        """Keep the cheapest expression per behaviour on the probe rows, and one date order per column."""
        distinct: dict[object, tuple[float, Expression]] = {}
        for cost, part in sorted(alternatives, key=lambda item: item[0])[:24]:
            order = part.order if isinstance(part, DateField) else None
            if isinstance(part, str | Padding):
                distinct[part] = cost, part
            elif order in (None, orders.get(part.column, order)):
                distinct.setdefault((order, *self.probes.evaluate_field(part)), (cost, part))
        return list(distinct.values())
