"""The model file: safetensors, with the structure as JSON in its metadata. Loading it runs no code from it."""

import hashlib
import json
import weakref
from contextlib import ExitStack
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from itp.errors import ErrorCode, InputError
from itp.files import annotate_read_errors, atomic_write
from itp.files.inputs import fetch_local_path
from itp.locations import format_location, to_path
from itp.migrations import migrate_structure
from itp.stored import CLASS_BY_TAG, TAG_BY_CLASS

T = TypeVar("T")

FORMAT_VERSION = 3
MAX_INLINE_TEXT = 1000  # longer text is stored as an array, as safetensors limits the size of its metadata
_CLASSIFIER_TYPES = {
    "estimators.saved_classifier": ("a classifier", "itp.Classifier"),
    "vision.saved_image_classifier": ("a classifier of rows drawn as images", "itp.vision.ImageClassifier"),
    "vision.saved_stack": ("a stack of classifiers", "itp.vision.StackedClassifier"),
}
_USAGE_BY_TAG = {
    "tasks.fitted_state": (
        "a model of a whole table. Use it with itp fill, recover, verify or suggest (in Python, itp.load)"
    ),
} | {
    tag: f"{description}. Use it with itp classify NEW --model (in Python, {class_name}.load)"
    for tag, (description, class_name) in _CLASSIFIER_TYPES.items()
}
_LARGE_FIELDS = ("engine", "verifier")  # of a table's model; they do not change after its fit
_PARSE_ERRORS = (SafetensorError, OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)


class _UnknownTypeError(Exception):
    """A type tag that no imported class has."""


@dataclass(frozen=True)
class SavedField:
    """The address of a model's field in a model file, from which another process can load it."""

    path: Path
    digest: str
    name: str

    def load_value(self) -> Any:
        model_file = read_model_file(self.path)
        if model_file.digest != self.digest:
            message = f"The model file {str(self.path)!r} has changed since it was loaded. Load it again."
            raise InputError(message, code=ErrorCode.INVALID_MODEL_FILE)
        return _decode_item(model_file.structure[model_file.tag][self.name], model_file.arrays)


_saved_fields_by_id: dict[int, SavedField] = {}


def get_saved_field(item: Any) -> SavedField | None:
    """Return where `item`, an engine or a verifier, was last saved or loaded from. None for any other object."""
    return _saved_fields_by_id.get(id(item))


def _register_saved_fields(content: Any, path: Path | None, digest: str) -> None:
    for name in _LARGE_FIELDS:
        if path and type(item := vars(content).get(name)) in TAG_BY_CLASS:
            _saved_fields_by_id[id(item)] = SavedField(path.absolute(), digest, name)
            weakref.finalize(item, _saved_fields_by_id.pop, id(item), None)


@dataclass
class ModelFile:
    """The checked and migrated content of a model file, which is decoded once its classes are imported."""

    path: str
    tag: str  # of the top-level object
    structure: Any
    arrays: dict[str, np.ndarray]
    digest: str

    @property
    def holds_classifier(self) -> bool:
        return self.tag in _CLASSIFIER_TYPES

    def decode_as(self, expected_type: type[T]) -> T:
        """Return the stored object, which must be an `expected_type`."""
        if self.tag != TAG_BY_CLASS[expected_type]:
            usage = _USAGE_BY_TAG.get(self.tag, f"a {self.tag!r} object. Load it through the class that saved it")
            raise InputError(f"{self.path!r} holds {usage}.", code=ErrorCode.INVALID_MODEL_FILE)
        try:
            content = _decode_item(self.structure, self.arrays)
        except _UnknownTypeError as error:
            raise InputError(
                f"{self.path!r} holds an object of the type {error.args[0]!r}, which this version of itp does not "
                "have. Upgrade itp, or load the file with the version that saved it.",
                code=ErrorCode.INVALID_MODEL_FILE,
            ) from None
        except _PARSE_ERRORS as error:
            raise _make_damaged_error(self.path) from error
        _register_saved_fields(content, to_path(self.path), self.digest)
        return content


def write_model(content: Any, path: str | Path) -> None:
    """Save `content`, an instance of a `@stored` class, atomically."""
    arrays: dict[str, np.ndarray] = {}
    structure = json.dumps(_encode_item(content, arrays), separators=(",", ":"))
    digest = _compute_digest(structure, arrays)
    header = {"format": FORMAT_VERSION, "sha256": digest, "structure": structure}
    with atomic_write(path) as file:
        file.write(safetensors.numpy.save(arrays, {"itp": json.dumps(header)}))
    _register_saved_fields(content, to_path(path), digest)


def read_model(path: str | Path, expected_type: type[T]) -> T:
    """Return the `expected_type` object that the model file at `path` holds."""
    return read_model_file(path).decode_as(expected_type)


def read_model_file(path: str | Path) -> ModelFile:
    """Read a model file, verify its checksum, and migrate it to the current format."""
    with ExitStack() as stack:
        with annotate_read_errors(path):
            local_path = fetch_local_path(path, stack)
        return _read_local_model_file(local_path, format_location(path))


def _read_local_model_file(local_path: Path | None, path: str) -> ModelFile:
    """`path` names the file in messages."""
    if not (local_path and local_path.is_file()):
        raise InputError(f"There is no model file {str(path)!r}.", code=ErrorCode.FILE_NOT_FOUND)
    try:
        with safe_open(str(local_path), "numpy") as file:
            header = json.loads(file.metadata()["itp"])
            if header["format"] > FORMAT_VERSION:
                raise InputError(
                    f"{str(path)!r} has model format {header['format']}, and this itp reads up to {FORMAT_VERSION}. "
                    "Upgrade itp.",
                    code=ErrorCode.INVALID_MODEL_FILE,
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        if header["sha256"] != _compute_digest(header["structure"], arrays):
            raise _make_damaged_error(path)
        structure = migrate_structure(json.loads(header["structure"]), header["format"])
        [tag] = structure
    except InputError:
        raise
    except _PARSE_ERRORS as error:
        raise _make_damaged_error(path) from error
    return ModelFile(str(path), tag, structure, arrays, header["sha256"])


def _make_damaged_error(path: str | Path) -> InputError:
    return InputError(
        f"{str(path)!r} is not an itp model file, or is damaged or truncated. Copy it again, or fit the model again.",
        code=ErrorCode.INVALID_MODEL_FILE,
    )


def _compute_digest(structure: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(structure.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def _encode_item(item: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Return `item` as JSON in which each object has one key, its type tag. Arrays are added to `arrays`."""
    if isinstance(item, np.generic):
        return item.item()
    if isinstance(item, np.ndarray) or (isinstance(item, str) and len(item) > MAX_INLINE_TEXT):
        name, is_text = str(len(arrays)), isinstance(item, str)
        arrays[name] = np.frombuffer(item.encode(), np.uint8) if isinstance(item, str) else item.copy(order="C")
        return {"text" if is_text else "array": name}
    if isinstance(item, list):
        return [_encode_item(part, arrays) for part in item]
    if isinstance(item, tuple):
        return {"tuple": _encode_item(list(item), arrays)}
    if isinstance(item, dict):
        return {"dict": [_encode_item(list(pair), arrays) for pair in item.items()]}
    if tag := TAG_BY_CLASS.get(type(item)):
        return {tag: {field.name: _encode_item(getattr(item, field.name), arrays) for field in fields(item)}}
    if item is None or isinstance(item, bool | int | float | str):
        return item
    raise InputError(f"The model cannot be saved: a model file cannot hold {type(item).__name__} objects.")


def _decode_item(item: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(item, list):
        return [_decode_item(part, arrays) for part in item]
    if not isinstance(item, dict):
        return item
    [(tag, content)] = item.items()
    if tag in ("array", "text"):
        return arrays[content] if tag == "array" else arrays[content].tobytes().decode()
    if tag in ("tuple", "dict"):
        return (tuple if tag == "tuple" else dict)(_decode_item(content, arrays))
    if tag not in CLASS_BY_TAG:
        raise _UnknownTypeError(tag)
    return CLASS_BY_TAG[tag](**{name: _decode_item(part, arrays) for name, part in dict(content).items()})
