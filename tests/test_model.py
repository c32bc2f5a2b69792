"""Invariants of `TableModel` predictions and model files."""

import inspect
import json
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from pandas.testing import assert_frame_equal

import itp
import synth
from itp import api
from itp.config import ModelConfig, ModelSettings

pytestmark = pytest.mark.usefixtures("two_threads")


@pytest.fixture(scope="module")
def orders():
    return synth.orders(400, seed=1)


@pytest.fixture(scope="module")
def model(orders):
    return itp.TableModel().fit(orders[:300])


@pytest.fixture(scope="module")
def held_out(orders):
    return orders[300:]


def make_random_mask(frame, seed, rate=0.25):
    mask = pd.DataFrame(np.random.default_rng(seed).random(frame.shape) < rate, frame.index, frame.columns)
    return mask.assign(order_id=False)


def make_flowers(row_count, seed=0):
    rng = np.random.default_rng(seed)
    kind = rng.integers(0, 3, row_count)
    sizes = rng.normal(np.array([[4, 9], [8, 4], [12, 9]])[kind])
    return pd.DataFrame({"kind": np.array(["iris", "rose", "lily"])[kind], "height": sizes[:, 0], "width": sizes[:, 1]})


@pytest.mark.parametrize("estimate", ["likely", "mean"])
def test_masked_value_does_not_affect_prediction(model, orders, held_out, estimate):
    mask = make_random_mask(held_out, 0)
    mask["phone"] = False  # a redacted column is never predicted
    swapped = held_out.mask(mask, orders[:100].set_axis(held_out.index))
    assert not swapped.equals(held_out)
    assert_frame_equal(*(model.fill(rows, mask, estimate=estimate) for rows in (held_out, swapped)))


@pytest.mark.usefixtures("short_training")
def test_masked_value_does_not_affect_fit():
    table = make_flowers(120)
    mask = pd.DataFrame({"height": np.arange(120) % 4 == 0})
    other = table.assign(height=table["height"].mask(mask["height"], 1e6))
    assert_frame_equal(*(itp.fill(rows, mask, effort="quick") for rows in (table, other)))


def test_row_is_excluded_from_its_own_neighbours():
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 4)), columns=list("abcd"))
    mask = pd.DataFrame({"a": np.arange(300) < 100})
    model = itp.TableModel(effort="quick").fit(noise, mask)
    filled = model.fill(noise, mask, reference=noise)
    assert abs(np.corrcoef(filled["a"][:100], noise["a"][:100])[0, 1]) < 0.3


@pytest.mark.parametrize("seed", range(3))
def test_non_target_cells_are_unchanged(model, held_out, seed):
    mask, before = make_random_mask(held_out, seed), held_out.copy()
    for filled in (model.fill(held_out, mask, blanks="keep"), *model.sample(held_out, mask, blanks="keep", n=2)):
        assert_frame_equal(filled.mask(mask), held_out.mask(mask))
    assert_frame_equal(held_out, before)


@pytest.mark.parametrize("estimate", ["likely", "mean"])
def test_prediction_is_independent_of_batch(model, held_out, estimate):
    mask = make_random_mask(held_out, 1).assign(order_date=False, ship_date=False)
    batched = model.fill(held_out, mask, estimate=estimate)
    row_by_row = pd.concat([model.fill(held_out[i : i + 1], mask[i : i + 1], estimate=estimate) for i in range(20)])
    assert_frame_equal(row_by_row, batched[:20], rtol=1e-3, check_dtype=False)


@pytest.mark.usefixtures("short_training")
def test_seeded_result_is_independent_of_thread_count():
    incomplete = make_flowers(300).mask(make_random_mask(make_flowers(300), 0, 0.1).drop(columns="order_id"))
    first, threads = itp.fill(incomplete), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        assert_frame_equal(itp.fill(incomplete), first, check_exact=True)
    finally:
        torch.set_num_threads(threads)
    assert not itp.fill(incomplete, random_state=1).equals(first)


@pytest.mark.usefixtures("short_training")
def test_fit_preserves_global_rng_state_and_thread_count():
    before = torch.get_rng_state(), torch.get_num_threads()
    itp.TableModel(effort="quick").fit(make_flowers(60))
    assert torch.equal(torch.get_rng_state(), before[0])
    assert torch.get_num_threads() == before[1]


@pytest.mark.parametrize("body", ["mlp", "resnet", "transformer"])
def test_each_body_restores_dropped_column(body, tmp_path):
    table = make_flowers(600)
    itp.TableModel(body=body, effort="quick", without=["mixtures"]).fit(table[:400]).save(tmp_path / "m.itp")
    restored = itp.load(tmp_path / "m.itp").fill(table[400:].drop(columns="kind"))
    assert list(restored.columns) == list(table.columns)
    assert (restored["kind"] == table["kind"][400:]).mean() > 0.95


def test_reloaded_model_reproduces_predictions(model, held_out, tmp_path):
    model.save(tmp_path / "m.itp")
    loaded, mask = itp.load(tmp_path / "m.itp"), make_random_mask(held_out, 2)
    for method in ("fill", "predict"):
        assert_frame_equal(
            getattr(loaded, method)(held_out, mask), getattr(model, method)(held_out, mask), check_exact=True
        )
    assert_frame_equal(loaded.sample(held_out, mask, n=1)[0], model.sample(held_out, mask, n=1)[0])
    assert_frame_equal(loaded.verify(held_out).scores, model.verify(held_out).scores)
    assert_frame_equal(loaded.evaluate(), model.evaluate())
    assert loaded.suggest({"city": "Lyon"}) == model.suggest({"city": "Lyon"})
    assert list(map(str, loaded.rules)) == list(map(str, model.rules))


@pytest.mark.usefixtures("short_training")
def test_rules_name_their_columns_and_every_column_has_levels():
    rows = pd.DataFrame({"id": range(60), "city": ["Lyon", "Nice", "Rome"] * 20, "country": ["FR", "FR", "IT"] * 20})
    rows["label"] = [f"item-{number}" for number in rows["id"]]
    model = itp.TableModel(effort="quick").fit(rows)
    assert {("country", "city"), ("label", "id")} <= {rule.column_names for rule in model.rules}
    assert [column.levels for column in model.columns] == [[], ["Lyon", "Nice", "Rome"], ["FR", "IT"], []]


@pytest.mark.usefixtures("short_training")
def test_model_file_contains_no_training_rows(tmp_path):
    rng = np.random.default_rng(0)
    numbers = rng.standard_t(3, (150, 5))
    table = pd.DataFrame(numbers).assign(id=[f"KEY-{i:05}" for i in range(150)])
    table["note"] = [f"a secret remark about client {rng.integers(10**9)}" for _ in range(150)]
    model = itp.TableModel().fit(table)
    model.save(tmp_path / "m.itp")
    content = (tmp_path / "m.itp").read_bytes()
    assert not any(text.encode() in content for text in ["secret", *table["id"]])

    standard = (numbers - numbers.mean(0)) / numbers.std(0)
    arrays = safetensors.numpy.load(content).values()
    stored = np.vstack([array for array in arrays if array.ndim == 2 and array.shape[1] == 5])
    assert len(stored) > 20  # includes at least the mixture means
    for rows in (numbers, standard):
        assert np.abs(stored[:, None] - rows).max(2).min() > 0.01


@pytest.mark.usefixtures("short_training")
def test_model_holding_training_rows_cannot_be_saved(tmp_path):
    incomplete = make_flowers(100).mask(lambda table: table.index.to_numpy()[:, None] % 9 == np.arange(3))
    with pytest.raises(itp.InputError, match="cannot be saved"):
        api.fit_fill_model(incomplete, ModelConfig(effort="quick")).save(tmp_path / "m.itp")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
        lambda content: content.replace(b"Lyon", b"Lion"),
        lambda content: safetensors.numpy.save({"weight": np.zeros(3)}),
    ],
    ids=["empty", "cut short", "a flipped bit", "a changed level", "another program's"],
)
def test_corrupt_model_file_is_rejected(model, tmp_path, corrupt):
    model.save(path := tmp_path / "m.itp")
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(itp.InputError, match="damaged"):
        itp.load(path)


def test_newer_model_format_error_suggests_upgrade(tmp_path):
    (tmp_path / "m.itp").write_bytes(safetensors.numpy.save({"0": np.zeros(1)}, {"itp": json.dumps({"format": 99})}))
    with pytest.raises(itp.InputError, match=r"format 99.*Upgrade"):
        itp.load(tmp_path / "m.itp")


def test_renamed_column_error_lists_both_names(model, held_out):
    with pytest.raises(itp.InputError, match=r"'city'.*'town'"):
        model.fill(held_out.rename(columns={"city": "town"}))


@pytest.mark.parametrize(
    "settings",
    [{"body": "cnn"}, {"effort": "max"}, {"device": "cpu:x"}, {"without": ["magic"]}, {"max_seconds": 0}],
    ids=str,
)
def test_invalid_parameter_error_names_parameter(settings):
    with pytest.raises(itp.InputError, match=next(iter(settings))):
        itp.TableModel(**settings)


def test_unfitted_model_raises():
    with pytest.raises(itp.InputError, match="not fitted"):
        itp.TableModel().suggest({})


def test_progress_completes_and_tensorboard_logs_curves(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    fractions = []
    itp.TableModel(effort="quick", progress=fractions.append, log_dir=tmp_path).fit(make_flowers(100))
    assert fractions[0] < 0.1
    assert fractions[-1] == pytest.approx(1, abs=0.02)
    assert len(EventAccumulator(str(tmp_path)).Reload().Scalars("network 1/held-out loss")) > 2


def test_max_seconds_stops_training_early_with_usable_model():
    table, calls = make_flowers(3000), []
    model = itp.TableModel(effort="best", max_seconds=0.001, progress=calls.append).fit(table)
    assert len(calls) < 600  # the full schedule reports over 2,000 steps
    assert (model.fill(table[:200], ["kind"])["kind"] == table["kind"][:200]).mean() > 0.8


def test_keyboard_interrupt_stops_worker_threads():
    calls = []

    def interrupt_once(fraction):
        calls.append(fraction)
        if len(calls) == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        itp.TableModel(effort="best", progress=interrupt_once).fit(make_flowers(3000))
    time.sleep(0.2)
    assert calls[-1] < 0.3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("body", ["mlp", "resnet", "transformer"])
def test_cuda_training_is_accurate_and_deterministic(body):
    table = make_flowers(1000)
    models = [itp.TableModel(body=body, device="cuda", without=["mixtures", "trees"]).fit(table[:800]) for _ in "ab"]
    first, second = (model.predict(table[800:], ["kind"]) for model in models)
    assert (first["value"].to_numpy() == table["kind"][800:]).mean() > 0.95
    assert_frame_equal(first, second, check_exact=True)


@pytest.mark.usefixtures("short_training")
def test_scalar_iterator_and_home_path_arguments_are_accepted(tmp_path, monkeypatch):
    table = make_flowers(100)
    model = itp.TableModel(effort="quick").fit(table)
    assert list(model.recover(table.drop(columns="kind").assign(note=1), lost="kind").frame) == [*table, "note"]
    numbered = table.set_axis([0, 1, 2], axis=1).mask(np.eye(100, 3, dtype=bool))
    for only in (1, iter([1])):
        assert itp.fill(numbered, only=only, effort="quick").isna().sum().tolist() == [1, 0, 1]
    assert model.suggest({}, prefix={"kind": None}) == model.suggest({})
    for option in ({"k": 1.5}, {"prefix": "i"}):
        with pytest.raises(itp.InputError, match=f"^{next(iter(option))} must be"):
            model.suggest({}, **option)
    monkeypatch.setenv("HOME", str(tmp_path))
    model.save("~/flowers.itp")
    assert itp.load("~/flowers.itp").suggest({}) == model.suggest({})


def test_signature_config_and_typed_settings_agree():
    defaults = {name: parameter.default for name, parameter in inspect.signature(itp.TableModel).parameters.items()}
    assert defaults == vars(ModelConfig())
    assert list(defaults) == list(ModelSettings.__annotations__)
    assert {name: getattr(itp.TableModel(), name) for name in defaults} == defaults


def test_assigned_setting_is_validated_and_updates_config():
    model = itp.TableModel()
    model.effort = "quick"
    with pytest.raises(itp.InputError, match="effort"):
        model.effort = "max"
    assert model.config == ModelConfig(effort="quick")


def test_config_is_importable_without_torch():
    script = "import sys, itp.config; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
