"""Baseline classifiers for the image models, with their libraries' defaults or tuned."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC

from experiments.study.classification.metrics import compute_auc
from itp.estimators.model_selection import split_stratified_folds

SearchRange = tuple[float, float]  # log scale; integer bounds give integer values


@dataclass(frozen=True)
class Baseline:
    import_path: str  # MODULE:CLASS
    fixed_params: dict[str, Any]
    search_space: dict[str, SearchRange]
    package: str | None = None  # to install, if it is not a dependency of itp
    module: str | None = None  # the module that the package provides


BOOSTING_SPACE: dict[str, SearchRange] = {
    "n_estimators": (30, 300),
    "learning_rate": (0.02, 0.3),
    "reg_lambda": (0.1, 30.0),
}
BASELINES = {
    "logistic": Baseline("sklearn.linear_model:LogisticRegression", {"max_iter": 1000}, {"C": (0.01, 100.0)}),
    "svm": Baseline(f"{__name__}:make_calibrated_svm", {}, {"C": (0.1, 100.0), "gamma": (0.003, 0.5)}),
    "mlp": Baseline(
        "sklearn.neural_network:MLPClassifier",
        {},
        {"hidden_layer_sizes": (16, 128), "alpha": (1e-4, 3.0), "learning_rate_init": (1e-3, 0.02)},
    ),
    "forest": Baseline(
        "sklearn.ensemble:RandomForestClassifier", {}, {"min_samples_leaf": (1, 10), "max_features": (0.1, 0.8)}
    ),
    "xgboost": Baseline(
        "xgboost:XGBClassifier", {"n_jobs": 1}, BOOSTING_SPACE | {"max_depth": (2, 8)}, "xgboost", "xgboost"
    ),
    "catboost": Baseline(
        "catboost:CatBoostClassifier",
        {"thread_count": 1, "verbose": 0, "allow_writing_files": False},
        BOOSTING_SPACE | {"max_depth": (2, 6)},
        "catboost",
        "catboost",
    ),
    "lightgbm": Baseline(
        "lightgbm:LGBMClassifier",
        {"n_jobs": 1, "verbose": -1},
        BOOSTING_SPACE | {"num_leaves": (4, 64), "min_child_samples": (3, 40)},
    ),
    "tabnet": Baseline(
        "experiments.study.classification.tabnet:TabNet",
        {},
        {"width": (8, 32), "steps": (1, 4), "rate": (0.01, 0.1)},
        "pytorch-tabnet",
        "pytorch_tabnet",
    ),
}


def import_factory(import_path: str) -> Callable[..., Any]:
    module, _, name = import_path.partition(":")
    return getattr(import_module(module), name)


def add_preprocessing(classifier: Any) -> Any:
    """Prepend one-hot encoding of categories, and median imputation and standardisation of numbers."""
    numeric_pipeline = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    category_encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    preprocessor = make_column_transformer(
        (numeric_pipeline, make_column_selector(dtype_include="number")), remainder=category_encoder
    )
    return make_pipeline(preprocessor, classifier)


def make_calibrated_svm(random_state: int, **settings: float) -> CalibratedClassifierCV:
    return CalibratedClassifierCV(SVC(random_state=random_state, **settings), cv=3, ensemble=False)


def build_baseline(name: str, seed: int, **settings: float) -> Any:
    return add_preprocessing(
        import_factory(BASELINES[name].import_path)(random_state=seed, **BASELINES[name].fixed_params, **settings)
    )


@dataclass
class TunedBaseline:
    """A baseline whose hyperparameters Optuna selects on inner folds of the training rows."""

    name: str
    trial_count: int
    fold_count: int
    seed: int

    def fit(self, frame: pd.DataFrame, codes: np.ndarray) -> Self:
        import optuna

        fold_of_row = split_stratified_folds(codes, None, self.fold_count, np.random.default_rng(self.seed))
        fold_of_row[np.bincount(codes)[codes] == 1] = -1  # XGBoost must see every class

        def compute_objective(trial: optuna.Trial) -> float:
            settings = {
                key: _suggest_parameter(trial, key, *bounds)
                for key, bounds in BASELINES[self.name].search_space.items()
            }
            scores = []
            for held_out in (fold_of_row == fold for fold in range(self.fold_count)):
                model = build_baseline(self.name, self.seed, **settings).fit(frame[~held_out], codes[~held_out])
                scores.append(compute_auc(codes[held_out], model.predict_proba(frame[held_out])))
            return float(np.mean(scores))

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        search = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=self.seed))
        search.optimize(compute_objective, self.trial_count)
        self.model = build_baseline(self.name, self.seed, **search.best_params).fit(frame, codes)
        return self

    def predict_proba(self, frame: pd.DataFrame) -> np.ndarray:
        return self.model.predict_proba(frame)


def _suggest_parameter(trial: Any, key: str, low: float, high: float) -> float:
    return (trial.suggest_int if isinstance(low, int) else trial.suggest_float)(key, low, high, log=True)
