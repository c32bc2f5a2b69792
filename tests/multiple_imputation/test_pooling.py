from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import itp

# Four fits of a line to 12 rows, and the output of `pool` in mice 3.19 for them.
ESTIMATES = pd.DataFrame(
    {
        "const": [0.439256377000, 0.193277310924, 0.460329687259, 1.390804597701],
        "x": [0.914829226113, 0.957983193277, 0.900323524881, 0.729885057471],
    }
)
VARIANCES = pd.DataFrame(
    {
        "const": [0.8518107301183, 1.0357601864275, 1.389224077869, 1.835828709209],
        "x": [0.0152279013205, 0.0191511898877, 0.024688173172, 0.028910688334],
    }
)
MICE_POOLED = {
    "estimate": [0.620916993221, 0.875755250436],
    "std_error": [1.275076093465, 0.185917426891],
    "statistic": [0.486964657563, 4.710452726671],
    "df": [6.03973984196, 4.35130271033],
    "p_value": [0.64345101249595, 0.00750850542483],
    "low": [-2.494112340505, 0.375593178166],
    "high": [3.73594632695, 1.37591732270],
    "within": [1.2781559259058, 0.0219944881786],
    "between": [0.2781304945763, 0.0100566411546],
    "riv": [0.27200368216, 0.57154325853],
    "lambda": [0.213838753751, 0.363682803784],
    "fmi": [0.387773238591, 0.536799657025],
}


def test_fitted_models_match_mice():
    models = [SimpleNamespace(params=ESTIMATES.loc[i], bse=VARIANCES.loc[i] ** 0.5, df_resid=10) for i in range(4)]
    models[1].params = models[1].params[::-1]
    pd.testing.assert_frame_equal(itp.pool(models), pd.DataFrame(MICE_POOLED, ["const", "x"]), rtol=1e-8, atol=0)


@pytest.mark.parametrize("variances", [VARIANCES, VARIANCES.to_dict("records"), [*map(np.diag, VARIANCES.to_numpy())]])
def test_plain_estimates_match_mice_for_a_large_sample(variances):
    expected = [[65.6067350357, 0.236756656661], [22.6817062502, 0.413236925307]]
    np.testing.assert_allclose(itp.pool(ESTIMATES, variances)[["df", "fmi"]], expected, rtol=1e-8)


def test_equal_estimates_give_the_complete_data_interval():
    pooled = itp.pool([1.0, 1.0], [4.0, 4.0]).iloc[0]
    assert (pooled["high"], pooled["fmi"]) == pytest.approx((1 + 2 * 1.959964, 0))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1.0], [1.0]), "at least 2"),
        (([1.0, 2.0],), "also pass variances"),
        (([1.0, 2.0], [1.0]), "each of the 2 results"),
        (([1.0, 2.0], [1.0, -1.0]), "non-negative"),
        (([{"a": 1}, {"b": 1}], [1.0, 1.0]), "has the terms"),
        (([1.0, 2.0], [1.0, 1.0], 0), "df_complete must be positive"),
    ],
)
def test_invalid_results_are_rejected(arguments, message):
    with pytest.raises(itp.InputError, match=message):
        itp.pool(*arguments)


def test_multinomial_models_are_pooled_by_equation_and_term():
    tables = [pd.DataFrame([[1.0, 2.0], [3.0, 4.0]], ["const", "age"]) + shift for shift in (0, 1)]
    pooled = itp.pool([SimpleNamespace(params=table, bse=tables[0]) for table in tables])
    assert pooled.loc[(1, "const"), ["estimate", "within"]].tolist() == [2.5, 4]
