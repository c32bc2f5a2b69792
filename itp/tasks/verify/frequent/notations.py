"""A column in several notations: units and symbols around numbers, date formats, separators and letter case."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from itp.columns.date_notation import infer_date_notation
from itp.columns.notation import AmbiguousNotationError, is_mostly_parsed, strip_texts
from itp.tasks.explain import quote_text
from itp.tasks.verify.error_kinds import MAX_UNCONFIRMED_SHARE, FindingKind
from itp.tasks.verify.frequent.table import CodedColumn, Suspect
from itp.tasks.verify.text_errors import MAX_CODE_LENGTH

# For each dimension: the size of a unit, and its spellings.
_UNITS: dict[str, dict[float, str]] = {
    "mass": {1: "g gr gram", 1000: "kg kilo kilogram", 453.59237: "lb pound", 28.349523: "oz ounce", 0.001: "mg"},
    "length": {
        0.001: "mm",
        0.01: "cm",
        1: "m meter metre",
        1000: "km",
        0.0254: "in inch inches",
        0.3048: "ft foot feet",
    }
    | {1609.344: "mi mile"},
    "volume": {0.001: "ml", 0.01: "cl", 1: "l liter litre"},
    "time": {1: "s sec second", 60: "min minute", 3600: "h hr hour"},
    "age": {1: "y yr year"},
    "share": {1: "% pct percent"},
    "dollars": {1: "$ usd dollar"},
    "euros": {1: "€ eur euro"},
    "pounds": {1: "£ gbp"},
}
UNITS = {
    spelling + suffix: (dimension, float(size))
    for dimension, units in _UNITS.items()
    for size, spellings in units.items()
    for spelling in spellings.split()
    for suffix in ("", "s")[: 1 + (len(spelling) > 1)]
}
_QUANTITY = re.compile(r"([^\d.,+-]{0,4}?)([-+]?(?:\d[\d,.]*\d|\.?\d+)(?:[eE][-+]?\d+)?)(\D{0,25})")
_UNIT_WORD = re.compile(r"\s*([^\W\d]+|[%$€£])\.?(.*)")
_TOKEN = re.compile(r"[^\W\d]+|\d+")
MIN_QUANTITY_SHARE, MAX_UNIT_SPELLINGS = 0.9, 12
MIN_MAIN_SHARE = 0.5  # of the cells, for a notation to be the column's own
MIN_VARIANT_COUNT, MIN_VARIANT_SHARE = 3, 0.01
MIN_CODE_DIGITS, MIN_RECASED_SHARE = 6, 0.5
SAMPLE_SIZE, MAX_SHAPES = 300, 8
PROBABILITY, EXACT_SHARE = 0.95, 0.97

Variants = dict[str, tuple[str, object, float]]  # by text: the problem, the repair and the repair's share


def find_notation_variants(column: CodedColumn) -> Iterator[Suspect]:
    """Yield the cells that are not written in the notation of most of the column."""
    rows = np.flatnonzero(column.codes >= 0)
    if column.numbers is not None:
        sample = column.get_written_texts(rows[:: len(rows) // SAMPLE_SIZE + 1])
        ignored = r"[^\W_]" if column.column.kind == "date" else r"[-+\u2212()\d.,eE\s]"
        if len({re.sub(ignored, "", text) for text in sample}) < 2:
            return
    elif not column.holds_texts:
        return
    if column.holds_texts:
        texts = np.array([text or "" for text in column.texts], object)[column.codes[rows]].tolist()
    else:
        texts = column.get_written_texts(rows)
    counts = Counter(filter(None, texts))
    variants: Variants = {}
    if column.column.kind == "date":
        variants = _find_date_variants(counts)
    elif 2 * sum(any(map(str.isdigit, text)) for text in texts[:SAMPLE_SIZE]) > len(texts[:SAMPLE_SIZE]):
        variants = _find_unit_variants(counts, column)
        if column.holds_texts and np.median(list(map(len, counts))) <= MAX_CODE_LENGTH:
            variants = variants or _find_date_variants(counts) or _find_separator_variants(counts)
            variants = variants or _find_unreadable_numbers(counts)
    elif column.column.kind == "category":
        variants = _find_case_variants(counts)
    if sum(counts[text] for text in variants) >= max(MIN_VARIANT_COUNT, MIN_VARIANT_SHARE * len(rows)):
        for row, text in zip(rows.tolist(), texts, strict=True):
            if text in variants:
                problem, repair, share = variants[text]
                if column.column.kind == "date" and not isinstance(value := column.raw.series.array[row], str):
                    repair = value  # already parsed, and written back in the column's notation
                kind = FindingKind.NOTATION if share else FindingKind.UNREADABLE
                reason = f"{column.label} is {quote_text(text)}, {problem}"
                yield column.build_suspect(row, kind, PROBABILITY, reason, repair, share)


def _describe_majority(count: int, counts: Counter[str], example: str) -> str:
    return f"but {count:,} of {counts.total():,} cells are written like {quote_text(example)}"


def _parse_unit(affixes: tuple[str, str]) -> tuple[tuple[str, float] | None, str]:
    """Return the unit that a number's prefix or suffix names, if any, and the text that follows it."""
    match = _UNIT_WORD.fullmatch("".join(affixes))
    return (UNITS.get(match[1].lower()), match[2].strip()) if match else (None, "")


def _find_unit_variants(counts: Counter[str], column: CodedColumn) -> Variants:
    """Find the quantities whose unit is spelt otherwise, is another one of the same dimension, or is absent."""
    quantities = {text: match for text in counts if (match := _QUANTITY.fullmatch(text))}
    affix_counts: Counter[tuple[str, str]] = Counter()
    for text, match in quantities.items():
        affix_counts[match[1], match[3]] += counts[text]
    units = {affixes: _parse_unit(affixes) for affixes in affix_counts if affixes != ("", "")}
    dimensions = Counter[str]()
    for affixes, (unit, _) in units.items():
        dimensions[unit[0] if unit else ""] += affix_counts[affixes]
    dimension = max(dimensions, key=dimensions.__getitem__, default="")
    if not dimension or dimensions[dimension] + affix_counts["", ""] < MIN_QUANTITY_SHARE * counts.total():
        return {}
    main, main_count = affix_counts.most_common(1)[0]
    sizes = {affixes: unit[1] for affixes, (unit, _) in units.items() if unit and unit[0] == dimension}
    is_one_unit = len(set(sizes.values())) == 1
    # Without a prevailing spelling, the column is repaired to plain numbers, which every program can read.
    if main_count < MIN_MAIN_SHARE * counts.total() and is_one_unit:
        main = "", ""
    if main not in sizes and not (main == ("", "") and is_one_unit):
        return {}
    example = next((text for text, match in quantities.items() if (match[1], match[3]) == main), "")
    problem = f"one of {len(sizes)} spellings of the unit, which keep the column from being read as numbers"
    problem = _describe_majority(affix_counts[main], counts, example) if main_count == affix_counts[main] else problem
    main_numbers = [_to_float(match[2]) for match in quantities.values() if (match[1], match[3]) == main]
    variants: Variants = {}
    for text, match in quantities.items():
        affixes, digits = (match[1], match[3]), match[2]
        is_plural = "".join(affixes).rstrip("s") == "".join(main).rstrip("s")
        if is_plural or (affixes not in sizes and affixes != ("", "")):
            continue
        factor = sizes[affixes] / sizes[main] if affixes in sizes and main in sizes else 1.0
        if dimension == "share" and main not in sizes and _to_float(digits) > 1 >= max(main_numbers, default=2):
            factor = 0.01
        is_exact = factor == 1 and main in sizes and affixes in sizes and not units[affixes][1]
        if factor != 1 or re.search(r"\.\d*(0{8}|9{8})", digits):  # also rounds away the noise of a binary float
            digits = f"{_to_float(digits) * factor:.{12 if factor == 1 else 4}g}"
        repair = _to_float(digits) if column.numbers is not None else main[0] + digits + main[1]
        if column.numbers is None and main not in sizes:
            repair = digits.removesuffix(".0")
        if "nan" not in str(repair):
            variants[text] = problem, repair, EXACT_SHARE if is_exact else MAX_UNCONFIRMED_SHARE
    return variants


def _to_float(digits: str) -> float:
    """Parse a number with a decimal point. A comma is accepted only between groups of three digits."""
    is_number = re.fullmatch(r"[-+]?(?=\.?\d)(\d{1,3}(,\d{3})+|\d*)(\.\d+)?([eE][-+]?\d+)?", digits)
    return float(digits.replace(",", "")) if is_number else np.nan


def _group_by_shape(counts: Counter[str], repeat: str = "") -> list[list[str]]:
    """Group the texts by their shape, with the largest group first. With `repeat` "+", a run counts as one symbol."""
    letters, digits, groups = re.compile(rf"[^\W\d]{repeat}"), re.compile(rf"\d{repeat}"), defaultdict(list)
    for text in counts:
        groups[digits.sub("9", letters.sub("a", text))].append(text)
    return sorted(groups.values(), key=lambda texts: -sum(map(counts.__getitem__, texts)))


def _find_date_variants(counts: Counter[str]) -> Variants:
    """Find the dates in a format other than the commonest. Day and month in doubt give an unsure repair."""
    main, *others = _group_by_shape(counts, "+")
    try:
        notation = infer_date_notation(strip_texts(main), name="", day_first=None)
    except AmbiguousNotationError:
        notation = infer_date_notation(strip_texts(main), name="", day_first=True)
    if notation is None or notation.time_only:
        return {}
    problem, variants = _describe_majority(sum(map(counts.__getitem__, main)), counts, main[0]), Variants()
    for texts in others[:MAX_SHAPES]:
        if texts[0].count(":") != main[0].count(":"):
            continue  # a time of day that only some cells have is information, not notation
        cells, share = strip_texts(texts), EXACT_SHARE
        try:
            other = infer_date_notation(cells, name="", day_first=None)
        except AmbiguousNotationError:
            other, share = infer_date_notation(cells, name="", day_first=notation.day_first is not False), 0.5
        for text, seconds in zip(texts, other.parse(cells).tolist(), strict=True) if other else ():
            repair = notation.format(seconds)
            if repair and repair != text and notation.parse([repair])[0] == seconds:
                variants[text] = problem, repair, share
    return variants


def _find_separator_variants(counts: Counter[str]) -> Variants:
    """Find the codes with the usual number of digits and other separators, such as 555.0100 among 555-0100."""
    main, *others = _group_by_shape(counts)
    template, main_count = main[0], sum(map(counts.__getitem__, main))
    classes = [character.isdigit() for character in template if character.isalnum()]
    if main_count < MIN_MAIN_SHARE * counts.total() or sum(classes) < MIN_CODE_DIGITS or len(main) < 10:
        return {}
    if not np.isnan(_to_float(template)) and not template.isdigit():  # the point of a number is not a separator
        return {}
    problem, variants = _describe_majority(main_count, counts, template), Variants()
    for texts in others[:MAX_SHAPES]:
        is_regrouped = len(_TOKEN.findall(texts[0])) == len(_TOKEN.findall(template)) and any(
            len(own) != len(usual) for own, usual in zip(*map(_TOKEN.findall, (texts[0], template)), strict=True)
        )
        if [character.isdigit() for character in texts[0] if character.isalnum()] == classes and not is_regrouped:
            for text in texts:
                symbols = filter(str.isalnum, text)
                repair = "".join(next(symbols) if slot.isalnum() else slot for slot in template)
                variants[text] = problem, repair, MAX_UNCONFIRMED_SHARE
    return variants


def _find_unreadable_numbers(counts: Counter[str]) -> Variants:
    """Find the diverse texts in a column of numbers that has too many of them to be read as one."""
    others = [text for text in counts if np.isnan(_to_float(text))]
    other_count = sum(map(counts.__getitem__, others))
    number_count = counts.total() - other_count
    is_measured = sum("." in text for text in counts) > len(counts) / 2  # whole numbers may be codes, as "12B" is
    if not is_measured or number_count <= other_count or is_mostly_parsed(number_count, counts.total()):
        return {}
    problem = f"which is not a number, unlike {number_count:,} of {counts.total():,} cells"
    return dict.fromkeys(others, (problem, None, 0.0))


def _find_case_variants(counts: Counter[str]) -> Variants:
    """Find the levels that also occur in the column's usual letter case, if several levels do."""
    styles = {text: (text.isupper(), text.islower()) for text in counts}
    style_counts: Counter[tuple[bool, bool]] = Counter()
    for text, style in styles.items():
        style_counts[style] += counts[text]
    main_style = max(style_counts, key=style_counts.__getitem__, default=None)
    usual = {text.casefold(): text for text, _ in counts.most_common()[::-1] if styles[text] == main_style}
    pairs = {
        text: usual[text.casefold()]
        for text in counts
        if len(text) > 2 and styles[text] != main_style and text.casefold() in usual
    }
    pairs = {text: main for text, main in pairs.items() if counts[main] > counts[text]}
    # Where few levels have a variant, the case may be part of the name.
    share = EXACT_SHARE if len(pairs) >= MIN_RECASED_SHARE * len(usual) else MAX_UNCONFIRMED_SHARE
    return {
        text: (f"which is another spelling of {quote_text(main)} ({counts[main]:,} rows)", main, share)
        for text, main in pairs.items()
        if len(pairs) > 1
    }
