"""Detection of wrong cells, rows and columns, with a reason and a repair for each."""

from itp.tasks.verify.batch import BatchVerifier, fit_and_verify, fit_reference_verifier
from itp.tasks.verify.pipeline import fit_verifier
from itp.tasks.verify.report import Report
from itp.tasks.verify.univariate import ObservedTable
from itp.tasks.verify.verifier import Verifier

__all__ = [
    "BatchVerifier",
    "ObservedTable",
    "Report",
    "Verifier",
    "fit_and_verify",
    "fit_reference_verifier",
    "fit_verifier",
]
