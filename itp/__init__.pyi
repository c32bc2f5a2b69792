from .api import fill as fill
from .api import recover as recover
from .api import verify as verify
from .columns.edits import CellEdits as CellEdits
from .engine.rules import Rule as Rule
from .errors import ErrorCode as ErrorCode
from .errors import InputError as InputError
from .estimators import Classifier as Classifier
from .estimators import Imputer as Imputer
from .estimators import Regressor as Regressor
from .estimators import load_classifier as load_classifier
from .files import Table as Table
from .files import read_table as read_table
from .files.chunked import open_table as open_table
from .model import TableModel as TableModel
from .model import load as load
from .streaming.fill import FillSummary as FillSummary
from .streaming.fill import fill_file as fill_file
from .streaming.verify import VerifySummary as VerifySummary
from .streaming.verify import verify_file as verify_file
from .tasks.explain import Explanation as Explanation
from .tasks.request import Completion as Completion
from .tasks.request import Outcome as Outcome
from .tasks.suggest import Suggestion as Suggestion
from .tasks.verify import Report as Report

__version__: str
