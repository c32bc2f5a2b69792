"""The page of `itp app`: `state` holds its logic, `screens` renders it, and `routes` serves browser requests."""

import warnings
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

from itp.app import server
from itp.app.server import ServerConfig
from itp.config import ModelConfig
from itp.errors import ErrorCode, InputError, needs_extra
from itp.estimators.supervised import TableClassifier
from itp.files import Table
from itp.locations import get_file_name
from itp.model import TableModel

FAVICON = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 16 16">'
    '<path d="M1 1h6v6H1zM9 1h6v6H9zM1 9h6v6H1z" fill="#2457c5"/><path d="M9 9h6v6H9z" fill="#f0b429"/></svg>'
)
RECONNECT_TIMEOUT_SECONDS = 60  # long enough for a fit that occupies every core


def serve_page(
    server_config: ServerConfig,
    *,
    table: Table | None = None,
    model: TableModel | None = None,
    classifier: TableClassifier | None = None,
    config: ModelConfig | None = None,
    read_options: dict[str, Any] | None = None,
    open_browser: bool = False,
    journal_root: Path | None = None,
) -> None:
    """Serve the page until Ctrl-C.

    `config` applies to each fit; `read_options` are those that `table` was read with. `journal_root` defaults
    to a directory in the user's state directory.
    """
    with needs_extra("app"):
        from fastapi import FastAPI
        from nicegui import ui
        from platformdirs import user_state_path

    from itp.app.page.routes import make_routes
    from itp.app.page.screens.shell import Shell, add_assets
    from itp.app.page.state.source import FileSource
    from itp.app.page.state.workspace import Workspace

    with TemporaryDirectory(prefix="itp-app-") as temp_directory, warnings.catch_warnings():
        # NiceGUI scans all objects for its server, and inspecting one of torch's emits a FutureWarning.
        warnings.filterwarnings("ignore", category=FutureWarning, module="nicegui")
        options = {name: value for name, value in (read_options or {}).items() if value not in (None, [])}
        source = (
            None if table is None else FileSource(table.path, get_file_name(table.origin.location or "table"), options)
        )
        workspace = Workspace(
            Path(temp_directory),
            config or ModelConfig(),
            model,
            classifier,
            source=source,
            table=table,
            journal_root=_prepare_journal_root(journal_root or user_state_path("itp", appauthor=False) / "journals"),
        )

        @ui.page("/", response_timeout=RECONNECT_TIMEOUT_SECONDS)
        async def render_page() -> None:
            add_assets()
            await ui.context.client.connected()  # the browser tab's id is known only then
            if tab_id := ui.context.client.tab_id:
                Shell(workspace, server_config.max_bytes, tab_id)

        app = FastAPI(openapi_url=None)
        app.include_router(make_routes(workspace))
        ui.run_with(
            app,
            title="itp",
            favicon=FAVICON,
            language="en-US",
            tailwind=False,
            binding_refresh_interval=None,
            reconnect_timeout=RECONNECT_TIMEOUT_SECONDS,
            gzip_middleware_factory=None,
            show_welcome_message=False,
        )
        try:
            server.run_server(app, server_config, open_browser=open_browser)
        finally:
            workspace.close()
            if workspace.document.has_unsaved_work:
                directory = workspace.document.journal.directory
                print(
                    f"Work that was not downloaded is kept in {directory}. Start itp app again to restore it.",
                    flush=True,
                )


def _prepare_journal_root(path: Path) -> Path:
    """Create the directory for journals, so that a problem is reported before the first edit."""
    path = path.expanduser().absolute()
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        TemporaryFile(dir=path).close()
    except OSError as error:
        message = (
            f"Cannot keep the journal of edits in {path}: {error.strerror}. Choose a directory with --journal-dir."
        )
        raise InputError(message, code=ErrorCode.UNWRITABLE_OUTPUT, option="journal_dir") from error
    return path
