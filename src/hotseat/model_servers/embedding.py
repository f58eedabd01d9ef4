"""OpenAI's `/v1/embeddings`, on `SentenceTransformer.encode`."""

import base64
from typing import Annotated, Any, Literal

from aiohttp import web
from msgspec import Meta, Struct
from sentence_transformers import SentenceTransformer

from hotseat.model_servers.http_server import InvalidInputError, encode_json_response, read_json_body
from hotseat.model_servers.inference import InferenceThread, TokenCounter


class EmbeddingRequest(Struct):
    input: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    model: str = ""
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    truncate: Any = True  # false, as in Ollama's API, rejects a long input. Other APIs send strings here.


class EmbeddingService:
    def __init__(self, model_directory: str) -> None:
        self._model = SentenceTransformer(model_directory, local_files_only=True)
        self._thread = InferenceThread(self._model)
        self._counter = TokenCounter(self._model)
        self.handlers = {"/embeddings": self._handle_request}

    async def _handle_request(self, request: web.Request) -> web.Response:
        return await self._thread.run_call(self._embed_inputs, await read_json_body(request, EmbeddingRequest))

    def _embed_inputs(self, request: EmbeddingRequest) -> web.Response:
        texts = self._get_texts(request.input)
        self._check_limits(request, texts)
        self._counter.token_count = 0
        # OpenAI's shortened vectors have unit length.
        is_shortened = request.dimensions is not None
        vectors = self._model.encode(texts, truncate_dim=request.dimensions, normalize_embeddings=is_shortened)
        is_base64 = request.encoding_format == "base64"
        embeddings = [base64.b64encode(row.astype("<f4")).decode() if is_base64 else row.tolist() for row in vectors]
        data = [{"object": "embedding", "index": index, "embedding": item} for index, item in enumerate(embeddings)]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), self._counter.token_count)
        return encode_json_response({"object": "list", "model": request.model, "data": data, "usage": usage})

    def _check_limits(self, request: EmbeddingRequest, texts: list[str]) -> None:
        max_dimensions, max_tokens = self._model.get_embedding_dimension(), self._model.max_seq_length
        if request.dimensions and max_dimensions and request.dimensions > max_dimensions:
            raise InvalidInputError(f"`dimensions` is {request.dimensions}, but this model has only {max_dimensions}.")
        if request.truncate is False and max_tokens:
            token_count = max(map(len, self._model.tokenizer(texts, verbose=False)["input_ids"]))
            if token_count > max_tokens:
                raise InvalidInputError(
                    f"An input has {token_count} tokens, but this model's context length is {max_tokens}. "
                    "Shorten it, or remove `truncate: false`."
                )

    def _get_texts(self, inputs: str | list[str | int | list[int]]) -> list[str]:
        if isinstance(inputs, str):
            return [inputs]
        if not (token_ids := [item for item in inputs if isinstance(item, int)]):
            return [self._decode_tokens(item) if isinstance(item, list) else str(item) for item in inputs]
        if len(token_ids) < len(inputs):
            raise InvalidInputError("`input` mixes token ids with other values. Put each input's ids in an array.")
        return [self._decode_tokens(token_ids)]

    def _decode_tokens(self, token_ids: list[int]) -> str:
        """Require the model's special tokens: some clients send tiktoken's ids, which would embed unrelated text."""
        tokenizer = self._model.tokenizer
        probe = tokenizer("a", return_special_tokens_mask=True)
        prefix_length, suffix_length = (probe["special_tokens_mask"][::step].index(0) for step in (1, -1))
        prefix, suffix = probe["input_ids"][:prefix_length], probe["input_ids"][::-1][:suffix_length][::-1]
        content = token_ids[prefix_length : len(token_ids) - suffix_length]
        is_in_vocabulary = min(token_ids, default=-1) >= 0 and max(token_ids) < len(tokenizer)
        if not is_in_vocabulary or [*prefix, *content, *suffix] != token_ids:
            raise InvalidInputError(
                "The token ids in `input` are not the output of this model's tokenizer, with its special tokens. "
                "Send text instead. In LangChain, set `check_embedding_ctx_length=False`."
            )
        return str(tokenizer.decode(content, clean_up_tokenization_spaces=False))
