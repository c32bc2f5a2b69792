"""Generate docs/api from the numpydoc docstrings of the public names."""

import inspect
import re
from functools import cached_property
from importlib import import_module
from pathlib import Path
from textwrap import indent
from typing import Any

from numpydoc.docscrape import NumpyDocString, Parameter

OUTPUT_DIRECTORY = Path(__file__).parent.parent / "docs/api"
PUBLIC_MODULES = ("itp", "itp.vision")
LIST_SECTIONS = ("Parameters", "Attributes", "Returns", "Yields", "Raises")
HEADER = "<!-- Generated from the docstrings by `make api-docs`. Do not edit. -->"


def get_public_objects(module_name: str) -> dict[str, Any]:
    """Return the module's public classes and functions by qualified name."""
    module = import_module(module_name)
    return {f"{module_name}.{name}": getattr(module, name) for name in module.__all__}


def get_public_members(owner: Any) -> dict[str, Any]:
    """Return the public methods and properties of a class by name, except those inherited from other libraries."""
    members = {}
    for name in dir(owner) if inspect.isclass(owner) else ():
        member = getattr(owner, name, None)
        function = member.func if isinstance(member, cached_property) else getattr(member, "fget", member)
        if (
            name[0] != "_"
            and inspect.isroutine(function)
            and str(getattr(function, "__module__", "")).startswith("itp.")
        ):
            members[name] = member
    return members


def parse_docstring(documented: Any) -> NumpyDocString:
    return NumpyDocString(inspect.getdoc(documented) or "")


def render_signature(name: str, documented: Any) -> str:
    """Render a call without annotations, as the Parameters section gives the types."""
    signature = inspect.signature(documented)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return f"`{name}{inspect.Signature(parameters)}`"


def render_list_item(item: Parameter) -> str:
    title = f"`{item.name}` ({item.type})" if item.name and item.type else f"`{item.name or item.type}`"
    return f"- {title}: " + indent("\n".join(item.desc), "  ").lstrip()


def render_entry(name: str, documented: Any, level: int) -> list[str]:
    """Return the Markdown blocks for one docstring, under a heading of `level`."""
    docstring = parse_docstring(documented)
    blocks = [f"{'#' * level} {name}"]
    if callable(documented) and docstring["Parameters"]:
        blocks.append(render_signature(name, documented))
    blocks += ["\n".join(docstring[section]) for section in ("Summary", "Extended Summary") if docstring[section]]
    for section in filter(docstring.get, LIST_SECTIONS):
        blocks += [f"**{section}**", "\n".join(map(render_list_item, docstring[section]))]
    if docstring["Notes"]:
        blocks += ["**Notes**", "\n".join(docstring["Notes"])]
    if examples := "\n".join(docstring["Examples"]):
        blocks += ["**Examples**", re.sub(r"^>>> .*(\n.+)*", "```pycon\n\\g<0>\n```", examples, flags=re.MULTILINE)]
    return blocks


def render_pages() -> dict[str, str]:
    """Return the text of the index and of one page per public name, by file name."""
    pages, index = {}, [HEADER, "# API reference"]
    for module_name in PUBLIC_MODULES:
        rows = ["| Name | Summary |", "|---|---|"]
        for name, documented in get_public_objects(module_name).items():
            blocks = [HEADER, *render_entry(name, documented, 1)]
            for member_name, member in get_public_members(documented).items():
                blocks += render_entry(member_name, member, 2)
            pages[f"{name}.md"] = blocks
            rows.append(f"| [`{name}`]({name}.md) | {' '.join(parse_docstring(documented)['Summary'])} |")
        index += [f"## {module_name}", str(import_module(module_name).__doc__), "\n".join(rows)]
    return {file_name: "\n\n".join(blocks) + "\n" for file_name, blocks in (pages | {"README.md": index}).items()}


if __name__ == "__main__":
    rendered_pages = render_pages()
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    for path in OUTPUT_DIRECTORY.glob("*.md"):
        path.unlink()
    for file_name, text in rendered_pages.items():
        (OUTPUT_DIRECTORY / file_name).write_text(text, "utf-8")
