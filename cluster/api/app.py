"""The HTTP server: the routes put together, on uvicorn."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial

import uvicorn
from fastapi import APIRouter, FastAPI

from spillover.cluster.access import Access
from spillover.cluster.api.admin import AdminApi
from spillover.cluster.api.errors import handle_errors
from spillover.cluster.api.gate import Gate
from spillover.cluster.api.openai import OpenAiApi
from spillover.cluster.api.openapi import document
from spillover.cluster.api.probes import ProbesApi
from spillover.cluster.api.protocol import HttpProtocol
from spillover.cluster.api.sglang import SglangApi
from spillover.cluster.api.status import StatusApi
from spillover.cluster.api.verify import VerifyApi
from spillover.cluster.listener import is_loopback
from spillover.cluster.service import Service
from spillover.cluster.tls import tls_context


def routers(service: Service) -> list[APIRouter]:
    return [api(service).routes for api in (OpenAiApi, SglangApi, ProbesApi, StatusApi, AdminApi, VerifyApi)]


def application(service: Service) -> FastAPI:
    # The interactive documentation pages would load scripts from another site.
    app = FastAPI(title="Spillover", version="1", docs_url=None, redoc_url=None)
    handle_errors(app)
    for router in routers(service):
        app.include_router(router)
    app.openapi = cache(partial(document, app))  # type: ignore[method-assign]
    return app


class HttpServer(uvicorn.Server):
    def __init__(self, service: Service, listener: socket.socket) -> None:
        super().__init__(
            uvicorn.Config(
                Gate(application(service), Access(service.config.access), is_loopback(listener)),
                lifespan="off",
                http=HttpProtocol,
                ws="none",
                log_level="error",
                access_log=False,
                proxy_headers=False,
                timeout_keep_alive=75,  # longer than clients keep theirs, so that we never close one as it is reused
                timeout_graceful_shutdown=1,
            )
        )
        self.config.load()
        self.config.ssl = tls_context(service.config.access)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to the caller, which has replicas to stop as well."""
        yield
