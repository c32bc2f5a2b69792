"""The public names are listed, imported lazily and completely documented."""

import inspect
import subprocess
import sys
from enum import Enum
from importlib import import_module

import pytest
from numpydoc.docscrape import get_doc_object
from numpydoc.validate import Validator, validate

from scripts.generate_api_docs import (
    OUTPUT_DIRECTORY,
    PUBLIC_MODULES,
    get_public_members,
    get_public_objects,
    parse_docstring,
    render_pages,
)

PUBLIC_OBJECTS = {name: value for module in PUBLIC_MODULES for name, value in get_public_objects(module).items()}
# numpydoc's codes for content that is missing, unknown or malformed. Its rules of style are not enforced.
DOCSTRING_CHECKS = {"GL06", "GL07", "GL08", "SS01", "SS06", "PR01", "PR02", "PR04", "PR07", "PR10", "RT03"}
RESULT_CHECKS = {"RT01", "YD01"}


class InheritingValidator(Validator):
    """Accepts a docstring that a method inherits, as `help` does."""

    source_file_def_line = None  # only for ignore comments, which are not used; it fails on some wrapped methods

    def __init__(self, obj_name):
        super().__init__(get_doc_object(self._load_obj(obj_name)))
        self.raw_doc = inspect.getdoc(self.obj) or ""

    def parameter_type(self, param):
        """A parameter that is described by a cross-reference takes its type from there."""
        parameter_type, description = self.doc_all_parameters[param]
        return parameter_type or ("cross-reference" if "".join(description).startswith(("As in ", "See ")) else "")


def find_docstring_errors(name, checks):
    errors = validate(name, InheritingValidator)["errors"]
    return [f"{name}: {message}" for code, message in errors if code in checks]


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_docstrings_are_complete(name):
    documented = PUBLIC_OBJECTS[name]
    docstring, checks = parse_docstring(documented), DOCSTRING_CHECKS | RESULT_CHECKS
    if inspect.isclass(documented) and docstring["Attributes"] and not docstring["Parameters"]:
        # A result type, which users do not construct, documents its fields as attributes.
        attributes = {part for attribute in docstring["Attributes"] for part in attribute.name.split(", ")}
        assert {field for field in getattr(documented, "__dataclass_fields__", ()) if field[0] != "_"} <= attributes
        checks = checks - {"PR01"}
    elif inspect.isclass(documented) and issubclass(documented, Enum):
        checks = checks - {"PR01"}
    errors = find_docstring_errors(name, checks | {"EX01"})
    for member_name, member in get_public_members(documented).items():
        member_checks = DOCSTRING_CHECKS | RESULT_CHECKS if callable(member) else DOCSTRING_CHECKS
        errors += find_docstring_errors(f"{name}.{member_name}", member_checks)
    assert not errors, "\n".join(errors)


@pytest.mark.parametrize("module_name", PUBLIC_MODULES)
def test_dir_lists_public_names(module_name):
    module = import_module(module_name)
    assert set(module.__all__) <= set(dir(module))
    assert not hasattr(module, "unknown_name")


def test_help_does_not_import_numerical_libraries():
    script = """
import sys, itp, itp.vision
from itp.cli import main
assert "TableModel" in dir(itp) and "BarEncoder" in dir(itp.vision)
assert main(["--help"]) == 0
assert not {"numpy", "pandas", "torch"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_api_reference_is_up_to_date():
    pages = {path.name: path.read_text("utf-8") for path in OUTPUT_DIRECTORY.glob("*.md")}
    assert pages == render_pages(), "Run `make api-docs`."
