"""Pickle tasks and results for a cluster, in as few bytes as possible."""

import pickle
from functools import cached_property
from io import BytesIO
from typing import Any

import pyarrow as pa

from itp.serialization import SavedField, get_saved_field
from itp.stored import TAG_BY_CLASS


class _ModelPickler(pickle.Pickler):
    """Omits the caches of a model, such as its built networks and trees, which would double its size."""

    refers_to_files = False

    def reducer_override(self, item: Any) -> Any:
        if self.refers_to_files and (saved_field := get_saved_field(item)):
            return SavedField.load_value, (saved_field,)
        item_type = type(item)
        if item_type not in TAG_BY_CLASS and not item_type.__module__.startswith("itp.engine."):
            return NotImplemented
        if not (caches := _list_cached_properties(item)):
            return NotImplemented
        return object.__new__, (item_type,), {name: value for name, value in vars(item).items() if name not in caches}


def _list_cached_properties(item: Any) -> set[str]:
    # A field can override a cached property of a base class.
    names = getattr(item, "__dict__", {}).keys() - getattr(item, "__dataclass_fields__", {}).keys()
    return {name for name in names if isinstance(getattr(type(item), name, None), cached_property)}


def pack_object(item: Any, *, refer_to_files: bool = False) -> bytes:
    """Return a compressed pickle. With `refer_to_files`, a saved model in `item` is replaced by its file's path."""
    pickler, sink = _ModelPickler(pickled := BytesIO()), pa.BufferOutputStream()
    pickler.refers_to_files = refer_to_files
    pickler.dump(item)
    with pa.CompressedOutputStream(sink, "zstd") as stream:
        stream.write(pickled.getvalue())
    return sink.getvalue().to_pybytes()


def unpack_object(data: bytes) -> Any:
    return pickle.loads(pa.CompressedInputStream(pa.BufferReader(data), "zstd").read())


def embed_model_files(data: bytes) -> bytes:
    """Return the packed `data` with the models that it refers to. Raises `InputError` for a changed or absent file."""
    return pack_object(unpack_object(data))
