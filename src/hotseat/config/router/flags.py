"""Separates llama-server's flags from the model arguments on hotseat's command line."""

from collections.abc import Iterable

from hotseat.config.errors import ConfigError
from hotseat.config.router.options import LlamaArguments, find_option, load_known_options
from hotseat.config.text import format_suggestion

# These configure the public HTTP listener or the router, which hotseat replaces. No model's server receives them.
GATEWAY_FLAG_PREFIXES = (
    "--host",
    "--port",
    "--api-key",
    "--api-prefix",
    "--ssl-",
    "--models-",
    "--cors-",
    "--dedup-cache-models",
)


def parse_llama_flags(words: Iterable[str], own_flags: Iterable[str] = ()) -> tuple[list[str], LlamaArguments]:
    """Return the model arguments, and the arguments for every llama-server.

    `own_flags` are hotseat's, and are only suggested as corrections for an unknown flag.
    """
    model_arguments: list[str] = []
    llama_arguments: LlamaArguments = {}
    words = iter(words)
    for word in words:
        if not word.startswith("-"):
            model_arguments.append(word)
            continue
        flag, separator, value = word.partition("=")
        key = flag.lstrip("-").replace("_", "-")
        if not (option := find_option(key)):
            known_flags = [*own_flags, *(option.name for option in load_known_options().values())]
            raise ConfigError(
                f"{flag} is not an option of hotseat or of llama-server.{format_suggestion(flag, known_flags)}"
            )
        if not separator:
            value = next(words, "") if option.takes_value else "true"
        try:
            if not value or (not separator and value.lstrip("-")[:1].isalpha() and value.startswith("-")):
                raise ValueError("expected a value after it.")
            llama_arguments[option.name] = option.build_arguments(key, value)
        except ValueError as error:
            raise ConfigError(f"{flag}: {error}") from None
        if option.name == "--model":
            model_arguments.append(llama_arguments.pop("--model")[-1])
    return model_arguments, llama_arguments
