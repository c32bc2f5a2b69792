import numpy as np
import pytest

from itp.features.text_hashing import KEY, NGRAM, TOKEN, hash_texts


def get_hashes(hashed, row_index, block):
    return hashed[[row_index]].get_features(block).hashes.tolist()


def generate_texts(count, seed):
    rng = np.random.default_rng(seed)
    alphabet = [*"abcÉß 019.,-/#\n\0яж東京ไทยहिं😀٣", "\ud800", "\N{COMBINING ACUTE ACCENT}"]
    return ["".join(alphabet[i] for i in rng.integers(len(alphabet), size=rng.integers(60))) for _ in range(count)]


def test_features_do_not_depend_on_the_other_texts():
    texts = generate_texts(3000, seed=0)  # more than one chunk
    together = hash_texts(texts)
    for index in range(0, len(texts), 23):
        alone = hash_texts([texts[index]])
        for block in (KEY, TOKEN, NGRAM):
            assert get_hashes(alone, 0, block) == get_hashes(together, index, block)


def test_hashes_are_stable_because_saved_models_depend_on_them():
    hashed = hash_texts(["Café 42-b 東京"])
    assert [sum(get_hashes(hashed, 0, block)) for block in (KEY, TOKEN, NGRAM)] == [
        3433417633,
        23665577084,
        34285252905,
    ]


@pytest.mark.parametrize(
    ("first", "second", "is_equal"),
    [
        ("Café  Noir", "CAFE NOIR ", True),
        ("\N{FULLWIDTH LATIN CAPITAL LETTER K}-020", "k020", True),
        ("رقم ٣", "رقم 3", True),
        ("noir cafe", "cafe noir", False),
        ("", " ", True),
        ("", None, False),
        ("C++", "C#", False),
    ],
)
def test_key_ignores_case_diacritics_and_punctuation(first, second, is_equal):
    hashed = hash_texts([first, second])
    assert (get_hashes(hashed, 0, KEY) == get_hashes(hashed, 1, KEY)) == is_equal


def test_a_word_matches_inside_text_without_spaces():
    hashed = hash_texts(["東京", "私は東京に住む"])
    words = {value for value in get_hashes(hashed, 0, TOKEN) if value % 2 == 0}
    assert len(words) == 2
    assert words <= set(get_hashes(hashed, 1, TOKEN))


@pytest.mark.parametrize("texts", [[], [None, np.nan, "--"]])
def test_unknown_and_wordless_texts_have_no_features(texts):
    hashed = hash_texts(texts)
    assert len(hashed) == len(texts)
    assert all(hashed.get_features(block).hashes.size == 0 for block in (KEY, TOKEN, NGRAM))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Rioja 2019, 13.5%", [2019, 13.5]),
        ("$1,250.50 for 0,75 l", [1250.5, 0.75]),
        ("-4 to 10-12", [-4, 10, 12]),
        ("سنة ٢٠١٩", [2019]),
    ],
)
def test_numbers_are_parsed(text, expected):
    numbers = hash_texts([text]).numbers[1]
    assert numbers[~np.isnan(numbers)].tolist() == expected
