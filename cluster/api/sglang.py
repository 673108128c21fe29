"""SGLang's routes."""

from typing import Any

from fastapi import APIRouter

from spillover.cluster.api.bodies import JsonRoute
from spillover.cluster.service import Service


class SglangApi:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.routes = APIRouter(route_class=JsonRoute)
        self.routes.get("/model_info")(self.model_info)
        self.routes.get("/get_model_info")(self.model_info)

    async def model_info(self) -> dict[str, Any]:
        config = self._service.config
        self._service.loaded()
        return {
            "model_path": config.replica.model,
            "tokenizer_path": config.replica.model,
            "served_model_name": config.served_model_name,
            "is_generation": not config.is_embedding,
        }
