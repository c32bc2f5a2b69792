"""Read a large JSON Lines file in chunks."""

from dataclasses import dataclass

from itp.errors import ErrorCode, InputError
from itp.files import ReaderOptions, limits
from itp.files.chunked.text import ChunkedTextReader, ChunkParser, ChunkSpan, merge_empty_spans
from itp.files.inputs import InputFile
from itp.files.jsonl import JsonlSource, JsonSchema
from itp.files.layout import Layout
from itp.files.source import Grid


@dataclass
class _JsonlParser(ChunkParser):
    schema: JsonSchema

    def split_chunk(self, text: bytes, span: ChunkSpan) -> tuple[JsonlSource, Grid, Layout]:
        source = JsonlSource(text, span.line_offset, self.schema)
        return source, source.grid, self.schema.build_layout(source.row_count)

    def make_empty_source(self) -> JsonlSource:
        return JsonlSource(b"")


class ChunkedJsonlReader(ChunkedTextReader):
    def __init__(self, file: InputFile, options: ReaderOptions) -> None:
        super().__init__(file)
        schema, line_offset, self.row_count = JsonSchema(), 0, 0
        offset = file.content.seek(0)
        while block := file.content.read(limits.CHUNK_BYTES):
            text = block + (line_end := file.content.readline(limits.MAX_ROW_BYTES))
            if len(line_end) == limits.MAX_ROW_BYTES:
                line = line_offset + block.count(b"\n") + 1
                message = f"line {line} is longer than the limit of {limits.MAX_ROW_BYTES:,} bytes. Shorten it."
                raise InputError(message, code=ErrorCode.LIMIT_EXCEEDED)
            source = JsonlSource(text, line_offset)
            schema.add_schema(source.schema)
            self._spans.append(ChunkSpan(offset, len(text), line_offset, 0, self.row_count, source.row_count))
            offset, line_offset = offset + len(text), line_offset + text.count(b"\n")
            self.row_count += source.row_count
        schema.check_not_empty()
        self._spans, self._parser, self.uncompressed_bytes = (
            merge_empty_spans(self._spans),
            _JsonlParser(schema),
            offset,
        )
        chunks = map(self._read_chunk_cells, range(len(self._spans)))
        self._infer_formats(chunks, schema.build_layout(0).names, options, None, schema.list_literal_columns())
