"""`/v1/rerank` in the format of Jina, Cohere and llama-server, on `CrossEncoder.predict`."""

from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta, Struct
from sentence_transformers import CrossEncoder

from hotseat.model_servers.http_server import encode_json_response, read_json_body
from hotseat.model_servers.inference import InferenceThread, TokenCounter


class TextDocument(Struct):
    text: str


class RerankingRequest(Struct):
    query: str
    documents: list[str | TextDocument]
    model: str = ""
    top_n: Annotated[int, Meta(ge=0)] | None = None  # 0, as in vLLM, returns every document
    return_documents: bool | None = None


class RerankingService:
    def __init__(self, model_directory: str) -> None:
        self._model = CrossEncoder(model_directory, local_files_only=True)
        self._thread = InferenceThread(self._model)
        self._counter = TokenCounter(self._model)
        self.handlers = dict.fromkeys(("/rerank", "/reranking"), self._handle_request)

    async def _handle_request(self, request: web.Request) -> web.Response:
        return await self._thread.run_call(self._rank_documents, await read_json_body(request, RerankingRequest))

    def _rank_documents(self, request: RerankingRequest) -> web.Response:
        texts = [document if isinstance(document, str) else document.text for document in request.documents]
        self._counter.token_count = 0
        scores = self._model.predict([(request.query, text) for text in texts]).tolist()
        results: list[dict[str, Any]] = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": TextDocument(texts[index])} if request.return_documents else {})
            for index in sorted(range(len(texts)), key=scores.__getitem__, reverse=True)[: request.top_n or None]
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), self._counter.token_count)
        return encode_json_response({"object": "list", "model": request.model, "results": results, "usage": usage})
