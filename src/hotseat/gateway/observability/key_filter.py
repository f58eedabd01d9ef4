"""Removes from the status what a restricted key may not see: other models, other clients' work, and all reasons."""

from msgspec.structs import replace

from hotseat.config import ApiKeyPolicy
from hotseat.gateway.model_failure import ModelFailure
from hotseat.gateway.model_resolver import is_model_allowed
from hotseat.gateway.state import Gateway
from hotseat.status import Status


def filter_status(gateway: Gateway, status: Status, key: ApiKeyPolicy) -> Status:
    """A reason can name any model or reservation."""
    if not key.is_restricted:
        return status
    models = {
        name: replace(model, reason="") for name, model in status.models.items() if is_model_allowed(gateway, name, key)
    }
    return replace(
        status,
        models=models,
        seats=tuple(replica for replica in status.seats if replica.model in models),
        leases=(),
        queue=(),
        waiting=sum(model.waiting for model in models.values()),
    )


def filter_failures(gateway: Gateway, key: ApiKeyPolicy) -> dict[str, ModelFailure]:
    """The cause of a crash comes from the log, which can quote any client's prompt."""
    return {
        name: replace(failure, cause="") if key.is_restricted and failure.cause not in failure.detail else failure
        for name, failure in gateway.model_failures.items()
        if name in gateway.config.models and is_model_allowed(gateway, name, key)
    }
