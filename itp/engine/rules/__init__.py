"""Exact rules: look-ups, formulas and "empty if" conditions, found in the data and solved for any missing cell."""

from itp.engine.rules.base import PooledPrediction, Rule, RulePrediction
from itp.engine.rules.rule_set import RuleSet, find_rules

__all__ = ["PooledPrediction", "Rule", "RulePrediction", "RuleSet", "find_rules"]
