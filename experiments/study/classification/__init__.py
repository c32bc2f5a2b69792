"""Classifier studies: image classifiers against baselines, by cross-validation or under domain shift."""
