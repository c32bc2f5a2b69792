"""The JSON service: its routes, and the worker pools that keep long requests from delaying short ones."""

import asyncio
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from threadpoolctl import threadpool_limits

from itp.engine.runtime import run_cancellable
from itp.errors import needs_extra
from itp.model import TableModel

with needs_extra("app"):
    from fastapi import FastAPI, Request, Response
    from fastapi.responses import RedirectResponse
    from pydantic_core import to_json

    from itp.app.service import schemas
    from itp.app.service.handlers import Json, RequestHandler
    from itp.app.service.schemas import RequestError, attribute_errors_to, register_error_handlers

if TYPE_CHECKING:
    from itp.estimators.supervised import TableClassifier

T = TypeVar("T")
# NumPy releases the GIL many times per suggestion, and each time a busy thread may hold it for this long.
SWITCH_INTERVAL_SECONDS = 0.0002
MAX_SMALL_REQUEST_ROWS = 100
CLIENT_CLOSED_REQUEST = 499  # the status of a response that nobody receives


class WorkerPool:
    """One worker thread with a bounded queue. A job that finds the queue full is rejected with status 429."""

    def __init__(self, thread_count: int, max_pending: int) -> None:
        self._executor = ThreadPoolExecutor(1, "itp-worker", _set_torch_threads, (thread_count,))
        self._free_slots = max_pending

    async def run_job(self, job: Callable[[], T]) -> T:
        """Return `job()`. If this coroutine is cancelled, a queued job never starts, and a running one stops early."""
        if not self._free_slots:
            raise RequestError("body", "Too many requests are waiting. Send this one again shortly.", 429)
        self._free_slots -= 1
        jobs, cancellation = [job], threading.Event()
        try:
            return await asyncio.wrap_future(self._executor.submit(lambda: run_cancellable(jobs[0], cancellation)))
        finally:
            cancellation.set()
            jobs.clear()  # a cancelled job stays in the executor's queue, where it must not keep its rows in memory
            self._free_slots += 1

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)


class WorkerPools(NamedTuple):
    suggest: WorkerPool
    short: WorkerPool
    long: WorkerPool


@contextmanager
def open_worker_pools() -> Iterator[WorkerPools]:
    """Create the worker pools, and pin the process-wide thread limits while they are open.

    Each job sets and restores these limits, which would otherwise race between concurrent jobs.
    """
    thread_count, interval = torch.get_num_threads(), sys.getswitchinterval()
    pools = WorkerPools(suggest=WorkerPool(1, 1000), short=WorkerPool(1, 1000), long=WorkerPool(thread_count, 32))
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    with threadpool_limits(1, user_api="blas"):
        try:
            yield pools
        finally:
            for pool in pools:
                pool.close()
            sys.setswitchinterval(interval)
            torch.set_num_threads(thread_count)


def _set_torch_threads(thread_count: int) -> None:
    torch.get_num_threads()  # forces torch's per-thread initialisation, which would undo the next line
    torch.set_num_threads(thread_count)


def create_service(model: "TableModel | TableClassifier", max_rows: int) -> FastAPI:
    """Create the ASGI app. It has no access control of its own, so run it with `itp.app.server`."""
    handler = RequestHandler(model, max_rows)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[Json]:
        with open_worker_pools() as pools:
            await pools.short.run_job(handler.warm_up)
            yield {"pools": pools}

    app = FastAPI(
        title="itp",
        summary="Suggest, fill, verify and classify the rows of one table.",
        version=version("itp-tables"),
        docs_url=None,  # both pages load scripts from a CDN
        redoc_url=None,
        lifespan=lifespan,
        responses={"4XX": {"model": schemas.ErrorResponse, "description": "Rejected, with the invalid field."}},
        generate_unique_id_function=lambda route: route.name,
    )
    register_error_handlers(app)

    @app.post("/suggest", response_model=schemas.SuggestResponse)
    async def suggest(body: schemas.SuggestBody, request: Request) -> Response:
        """The most probable values of each field that is not typed yet. A blank is unknown unless `empty` lists it."""
        return await _run_handler(request, request.state.pools.suggest, handler.handle_suggest, body)

    @app.post("/fill", response_model=schemas.FillResponse)
    async def fill(body: schemas.FillBody, request: Request) -> Response:
        """The rows, with their unknown cells and their gaps filled."""
        return await _run_handler(request, _select_pool(request, body), handler.handle_fill, body)

    @app.post("/verify", response_model=schemas.VerifyResponse)
    async def verify(body: schemas.VerifyBody, request: Request) -> Response:
        """The suspect cells, each with a reason and a repair."""
        return await _run_handler(request, _select_pool(request, body), handler.handle_verify, body)

    @app.post("/classify", response_model=schemas.ClassifyResponse)
    async def classify(body: schemas.ClassifyBody, request: Request) -> Response:
        """Each row's most probable classes. A blank is unknown unless `empty` lists it."""
        return await _run_handler(request, _select_pool(request, body), handler.handle_classify, body)

    @app.get("/schema", response_model=schemas.SchemaResponse)
    async def schema() -> Json:
        """The model's columns, with their kinds and levels."""
        return handler.describe_model()

    @app.get("/health")
    async def health() -> schemas.HealthResponse:
        return schemas.HealthResponse()

    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return RedirectResponse("openapi.json")

    _add_row_properties(app.openapi()["components"]["schemas"], handler.describe_model()["columns"])
    return app


def _select_pool(request: Request, body: schemas.RowsBody) -> WorkerPool:
    is_large = isinstance(body.rows, list) and len(body.rows) > MAX_SMALL_REQUEST_ROWS
    return request.state.pools.long if is_large else request.state.pools.short


async def _run_handler(
    request: Request, pool: WorkerPool, job: Callable[[Any], Json], body: schemas.RequestBody
) -> Response:
    """Run `job` and encode its result in `pool`, unless the client disconnects first.

    FastAPI would validate and encode on the event loop.
    """
    response = asyncio.create_task(pool.run_job(lambda: to_json(job(body))))
    disconnect = asyncio.ensure_future(request.receive())  # after the body, the only message is the disconnect
    try:
        await asyncio.wait((response, disconnect), return_when=asyncio.FIRST_COMPLETED)
    finally:
        response.cancel()
        disconnect.cancel()
    if not response.done():
        return Response(status_code=CLIENT_CLOSED_REQUEST)
    with attribute_errors_to("body"):
        return Response(response.result(), media_type="application/json")


def _add_row_properties(components: Json, columns: list[Json]) -> None:
    """Add the model's `columns` to the OpenAPI schema of `Row`."""
    cell_schema = {"type": ["string", "number", "boolean", "null"]}
    components["Row"]["additionalProperties"] = cell_schema  # names are case-insensitive
    components["Row"]["properties"] = {
        column["name"]: cell_schema | {"description": column["kind"], "examples": (column["levels"] or [])[:5]}
        for column in columns
    }
