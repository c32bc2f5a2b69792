"""Suggestions for the untyped cells of one row."""

from itp.tasks.suggest.candidates import Suggestion
from itp.tasks.suggest.suggester import Suggester

__all__ = ["Suggester", "Suggestion"]
