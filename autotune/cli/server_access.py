"""Reaching the server that `--url` names."""

from typing import NamedTuple

from autotune.engine.endpoint import Endpoint, EndpointError
from autotune.errors import InputError
from autotune.launch.secrets import redact

_PATIENCE = 600


class Reached(NamedTuple):
    endpoint: Endpoint
    context: int


def endpoint_of(url: str, api_key: str) -> Endpoint:
    if not ((api_key := api_key.strip()).isascii() and api_key.isprintable()):
        raise InputError("--api-key holds a character that no key can have. Copy it again.")
    endpoint = Endpoint(url if "://" in url else f"http://{url}", api_key, _PATIENCE)
    if "@" in endpoint.url:
        raise InputError("--url holds a user or a password, which vLLM does not take. Give its key with --api-key.")
    return endpoint


def reach_server(url: str, api_key: str) -> Reached:
    endpoint = endpoint_of(url, api_key)
    try:
        return Reached(endpoint, endpoint.models[endpoint.model] or 2**30)
    except EndpointError as error:
        why = redact(str(error), {"API_KEY": endpoint.api_key})
        raise InputError(
            f"--url {url} is not a server that lists its model ({why}). Check it, and --api-key."
        ) from None
