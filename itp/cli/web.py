"""The `itp app` and `itp serve` commands."""

import gc
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from itp.cli.options import ModelOptions, ReadOptions, make_option
from itp.errors import ErrorCode, InputError

if TYPE_CHECKING:
    from itp.app.server import ServerConfig

DEFAULT_APP_PORT, DEFAULT_SERVICE_PORT = 8080, 8000
DEFAULT_APP_UPLOAD_MB, DEFAULT_SERVICE_UPLOAD_MB = 200, 10
DEFAULT_MAX_ROWS = 10_000


def _make_server_option(names: str, metavar: str, help_text: str, **kwargs: Any) -> Any:
    return make_option(names, metavar, help_text, "Listening", **kwargs)


@dataclass(kw_only=True)
class ServerOptions:
    host: Annotated[str, _make_server_option("--host", "ADDRESS", "A non-loopback address requires a token.")] = (
        "127.0.0.1"
    )
    port: Annotated[
        int | None,
        _make_server_option(
            "--port",
            "N",
            f"{DEFAULT_APP_PORT} for app, {DEFAULT_SERVICE_PORT} for serve; 0 picks a free one.",
            min=0,
            max=65535,
        ),
    ] = None
    token: Annotated[
        str | None,
        _make_server_option("--token", "TEXT", "The access token. Safer in the environment.", envvar="ITP_TOKEN"),
    ] = None
    allow_origin: Annotated[
        list[str] | None,
        _make_server_option("--allow-origin", "SITE", "An allowed origin, such as http://localhost:3000."),
    ] = None
    allow_host: Annotated[
        list[str] | None, _make_server_option("--allow-host", "NAME", "An additional host name of this server.")
    ] = None
    max_upload: Annotated[
        int | None,
        _make_server_option(
            "--max-upload",
            "MB",
            f"The size limit of a request: {DEFAULT_APP_UPLOAD_MB} for app, {DEFAULT_SERVICE_UPLOAD_MB} for serve.",
            min=1,
        ),
    ] = None

    def build_server_config(self, default_port: int, default_upload_mb: int) -> "ServerConfig":
        """Combine these options with the command's defaults, and check that the port is free."""
        from itp.app.server import MEGABYTE, ServerConfig

        server_config = ServerConfig(
            host=self.host,
            port=default_port if self.port is None else self.port,
            token=self.token or None,
            allowed_origins=self.allow_origin or (),
            allowed_hosts=self.allow_host or (),
            max_bytes=(self.max_upload or default_upload_mb) * MEGABYTE,
        )
        server_config.open_listener().close()  # fail on a busy port before the slow loading
        return server_config


def app(
    read_options: ReadOptions,
    model_options: ModelOptions,
    server_options: ServerOptions,
    data: Annotated[
        str | None, typer.Argument(metavar="DATA", help="The path or URL of a table to start with.")
    ] = None,
    model: Annotated[
        str | None, make_option("--model", "M", "A saved model or classifier, instead of learning.")
    ] = None,
    browser: Annotated[bool, make_option("--browser/--no-browser", None, "Open the page in a browser.")] = True,
    journal_dir: Annotated[
        Path | None, make_option("--journal-dir", "DIR", "Where unsaved edits are kept.", envvar="ITP_JOURNAL_DIR")
    ] = None,
) -> None:
    """Open a local page to type rows with suggestions, fill gaps, review suspect cells and classify."""
    server_config = server_options.build_server_config(DEFAULT_APP_PORT, DEFAULT_APP_UPLOAD_MB)
    if data is None and any(value is not None for value in vars(read_options).values()):
        raise InputError("The options for reading describe DATA, so name that file too.", code=ErrorCode.INVALID_OPTION)
    from itp.app import page
    from itp.estimators.loading import load_any_model
    from itp.model import TableModel

    table = None if data is None else read_options.read_table(data, model_options)
    loaded = load_any_model(model) if model else None
    classifier = None if isinstance(loaded, TableModel) else loaded
    loaded_model = model_options.configure_model(loaded) if isinstance(loaded, TableModel) else None
    _install_signal_handlers()
    page.serve_page(
        server_config,
        table=table,
        model=loaded_model,
        classifier=classifier,
        config=model_options.to_config(),
        read_options=vars(read_options) | {"text_columns": model_options.list_text_columns()},
        open_browser=browser,
        journal_root=journal_dir,
    )


def serve(
    model: Annotated[str, typer.Argument(metavar="M", help="A model saved by itp fit, or a saved classifier.")],
    server_options: ServerOptions,
    max_rows: Annotated[int, make_option("--max-rows", "N", "The row limit of a request.", min=1)] = DEFAULT_MAX_ROWS,
) -> None:
    """Answer /suggest, /fill, /verify and /classify as a JSON service."""
    server_config = server_options.build_server_config(DEFAULT_SERVICE_PORT, DEFAULT_SERVICE_UPLOAD_MB)
    from itp.app import server
    from itp.app.service import create_service
    from itp.estimators.loading import load_any_model

    service = create_service(load_any_model(model), max_rows)
    gc.freeze()  # keeps torch's and pandas' objects out of full collections, which block requests
    gc.set_threshold(1000)  # frequent collection is now cheap, and keeps memory use flat
    server.run_server(service, server_config)


def _install_signal_handlers() -> None:
    """Treat SIGTERM and SIGHUP like Ctrl-C, so that temporary files and a finished journal are removed."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # not under nohup
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
