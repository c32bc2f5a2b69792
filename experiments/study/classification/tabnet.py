"""TabNet as a scikit-learn classifier, with batches that suit small tables."""

from typing import Self

import numpy as np
import torch
from pytorch_tabnet.tab_model import TabNetClassifier
from sklearn.base import BaseEstimator, ClassifierMixin

BATCH_SIZE = 128  # the library drops an incomplete batch, so its default of 1,024 can leave none
EPOCHS = 30


class TabNet(ClassifierMixin, BaseEstimator):
    def __init__(self, width: int = 8, steps: int = 3, rate: float = 0.02, random_state: int = 0) -> None:
        self.width, self.steps, self.rate, self.random_state = width, steps, rate, random_state

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        with torch.random.fork_rng(devices=[]):  # the library seeds the global generator
            self.network_ = TabNetClassifier(
                n_d=self.width,
                n_a=self.width,
                n_steps=self.steps,
                optimizer_params={"lr": self.rate},
                seed=self.random_state,
                device_name="cpu",
                verbose=0,
            )
            self.network_.fit(
                X, y, max_epochs=EPOCHS, batch_size=min(BATCH_SIZE, len(y) // 4), compute_importance=False
            )
        self.classes_ = self.network_.classes_
        return self

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        return self.network_.predict_proba(X)
