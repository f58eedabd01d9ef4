"""Predicts the next model where the order of requests repeats."""

from typing import NamedTuple

MAX_RUN_LENGTH = 32
HORIZON_REQUESTS = 64
MAX_CONTEXTS = 4096
MIN_ACCURACY = 0.75
SCORE_DECAY = 0.9


class _Context(NamedTuple):
    previous_model: str = ""
    current_model: str = ""
    run_length: int = 0  # consecutive requests for `current_model`


class ModelPredictor:
    def __init__(self) -> None:
        self.next_model: str | None = None  # differs from the current model; None unless the predictor is accurate
        self._context = _Context()
        self._successors: dict[_Context, str] = {}
        self._hit_score = 0.0
        self._prediction_score = 0.0

    @property
    def is_accurate(self) -> bool:
        return self._hit_score > MIN_ACCURACY * (self._prediction_score + 0.5)

    def record_request(self, model: str) -> None:
        context = self._context
        prediction = self._successors.get(context)
        # Predicting the current model again is trivial and loads nothing, so only changes are scored.
        if prediction is not None and (prediction != context.current_model or model != context.current_model):
            self._hit_score = self._hit_score * SCORE_DECAY + (prediction == model)
            self._prediction_score = self._prediction_score * SCORE_DECAY + 1
        if prediction is None and len(self._successors) >= MAX_CONTEXTS:
            self._successors.clear()
        self._successors[context] = model
        self._context = _advance_context(context, model)
        prediction = self._successors.get(self._context)
        self.next_model = prediction if prediction != model and self.is_accurate else None

    def discard_prediction(self) -> None:
        self.next_model = None

    def predict_reuse_distances(self) -> dict[str, int]:
        """Return, for each model, the number of requests until it is predicted to be requested."""
        distances: dict[str, int] = {}
        context = self._context
        for distance in range(1, HORIZON_REQUESTS if self.is_accurate else 0):
            if (model := self._successors.get(context)) is None:
                break
            distances.setdefault(model, distance)
            context = _advance_context(context, model)
        return distances


def _advance_context(context: _Context, model: str) -> _Context:
    previous_model, current_model, run_length = context
    if model != current_model:
        return _Context(current_model, model, 1)
    return context if run_length == MAX_RUN_LENGTH else _Context(previous_model, model, run_length + 1)
