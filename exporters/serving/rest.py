"""TF Serving's REST routes."""

import asyncio
import json
import re
import urllib.parse
from collections.abc import AsyncIterator, Iterator
from typing import Any

import tensorflow as tf
from aiohttp import web
from google.protobuf import json_format
from tensorflow_serving.apis.model_pb2 import ModelSpec

from exporters.formats.routes import MODEL_PATH, model_spec
from exporters.serving import json_answers, json_tensors
from exporters.serving.limits import LARGEST_REQUEST, invalid, message_of, not_found
from exporters.serving.models import Models
from exporters.serving.server_config import METRICS_PATH

HEALTH_PATH = "/healthz"
_ROUTE = re.compile(rf"/v1/models{MODEL_PATH}(?P<end>:predict|(?i:/metadata)|)")
_STATUSES = {
    tf.errors.INVALID_ARGUMENT: 400,
    tf.errors.FAILED_PRECONDITION: 400,
    tf.errors.OUT_OF_RANGE: 400,
    tf.errors.NOT_FOUND: 404,
    tf.errors.RESOURCE_EXHAUSTED: 429,
    tf.errors.UNIMPLEMENTED: 501,
}
_PIECE = 2**20
_TOO_LARGE = f"The body is too large. The limit is {LARGEST_REQUEST // 2**20} MiB."


def application(models: Models) -> web.Application:
    """Returns the routes for predictions, status, metadata, health and metrics."""

    async def handle(request: web.Request) -> web.Response:
        try:
            if (body := await _read(request)) is None:
                return web.json_response({"error": _TOO_LARGE}, status=413)
            texts = _answer(models, request.method, request.rel_url.raw_path, body)
            first = await asyncio.to_thread(_next_piece, texts)
            reply = first if len(first) < _PIECE else _stream(first, texts)
            return web.Response(body=reply, content_type="application/json", charset="utf-8")
        except (web.RequestPayloadError, ConnectionError) as error:
            return web.json_response({"error": f"The body cannot be read: {error}"}, status=400)
        except tf.errors.OpError as error:
            status = _STATUSES.get(error.error_code, 500)
            return web.json_response({"error": message_of(error)}, status=status)

    async def health(request: web.Request) -> web.Response:
        # The first model is the base's own. A label that is still loading is no ill health.
        is_ready = bool(next(iter((live := models.live()).values())))
        return web.json_response({"ready": is_ready, "live": live}, status=200 if is_ready else 503)

    async def metrics(request: web.Request) -> web.Response:
        return web.Response(text=models.metrics_page())

    app = web.Application()
    app.router.add_get(HEALTH_PATH, health)
    app.router.add_get(METRICS_PATH, metrics)
    app.router.add_route("*", "/{path:.*}", handle)
    return app


async def _read(request: web.Request) -> bytes | None:
    """Returns None for a body past the limit. A chunked or compressed one has to be counted."""
    if (request.content_length or 0) > LARGEST_REQUEST:
        return None
    body = bytearray()
    async for chunk in request.content.iter_any():
        if len(body) + len(chunk) > LARGEST_REQUEST:
            return None
        body += chunk
    return bytes(body)


def _next_piece(texts: Iterator[str]) -> bytes:
    piece = bytearray()
    while len(piece) < _PIECE and (text := next(texts, None)) is not None:
        piece += text.encode()
    return bytes(piece)


async def _stream(piece: bytes, texts: Iterator[str]) -> AsyncIterator[bytes]:
    while piece:
        yield piece
        piece = await asyncio.to_thread(_next_piece, texts)


def _answer(models: Models, method: str, path: str, body: bytes) -> Iterator[str]:
    """Yields the answer's text. Any error comes before the first of it."""
    route = _ROUTE.fullmatch(re.sub("(?i)^/v1/models", "/v1/models", path))
    if not route or method != ("POST" if route["end"] == ":predict" else "GET"):
        raise (invalid if path.startswith("/v1/") else not_found)(
            f"Malformed request: {method} {urllib.parse.unquote(path)}. The routes are "
            "POST /v1/models/NAME:predict, GET /v1/models/NAME and GET /v1/models/NAME/metadata."
        )
    try:
        spec = ModelSpec(**model_spec(route))
    except ValueError as error:
        raise invalid(f"The version is out of range: {error}") from None
    if route["end"] == ":predict":
        with models.counting(spec, "REST"):
            request = json_tensors.parse(body)
            spec.signature_name = request.get("signature_name", "")
            target = models.find(spec)
            outputs = target.predict(json_tensors.inputs(request, target))
            texts = json_answers.write(outputs, by_rows="instances" in request)
        yield from texts
    elif not route["end"]:
        yield json.dumps(_plain(models.status(spec)))
    else:
        metadata = _plain(models.metadata(spec))
        del metadata["metadata"]["signature_def"]["@type"]
        yield json.dumps(metadata)


def _plain(message: Any) -> dict[str, Any]:
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
