"""Fetch images from the hosts that the settings allow. A slow host holds no thread."""

import asyncio
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache

import httpx2

from serve_app.errors import RequestError
from serve_app.messages import Chat, Image, Prompt, RowSpec, images_in
from serve_app.settings.server import ServerSettings

FETCH_S = 20
_MOST_REDIRECTS = 5
_MOST_CONNECTIONS = 8

_tls = cache(httpx2.create_ssl_context)  # reading the certificates would hold up the event loop


def refusal(cause: str) -> RequestError:
    return RequestError(f"image_url: {cause}", field="messages")


def check_address(address: str, settings: ServerSettings) -> None:
    try:
        url = httpx2.URL(address)
        host = url.host
    except (httpx2.InvalidURL, UnicodeError):
        raise refusal("an image's URL is not valid.") from None
    if url.scheme not in ("http", "https") or not host:
        raise refusal("an image's URL should begin with data:, https:// or http://.")
    place = f"{host}:{url.port}" if url.port else host
    if not any(fnmatchcase(place, pattern.lower()) for pattern in settings.media_hosts):
        raise refusal(
            f"{place[:100]!r} is not among the server's `media_hosts`. Send the image as a "
            "data: URL."
        )


async def with_images_fetched(rows: list[RowSpec], settings: ServerSettings) -> list[RowSpec]:
    """The same rows, with the bytes of each image in place of its address."""
    prompts = {id(row.prompt): row.prompt for row in rows}  # the copies of one stay one object
    images = [image for prompt in prompts.values() for image in images_in(prompt)]
    fetched = await fetch_images(images, settings)
    if not fetched:
        return rows
    prompts = {key: _with_images(prompt, fetched) for key, prompt in prompts.items()}
    return [replace(row, prompt=prompts[id(row.prompt)]) for row in rows]


async def fetch_images(images: Iterable[Image], settings: ServerSettings) -> dict[Image, Image]:
    """Download the images that have an address."""
    addresses = {image: image.source for image in images if isinstance(image.source, str)}
    if not addresses:
        return {}
    client = httpx2.AsyncClient(
        verify=_tls(),
        timeout=None,
        headers={"accept-encoding": "identity"},
        limits=httpx2.Limits(max_connections=_MOST_CONNECTIONS),
    )
    fetcher = _Fetcher(client, settings)
    try:
        async with client, asyncio.timeout(FETCH_S), asyncio.TaskGroup() as group:
            tasks = {key: group.create_task(fetcher.fetch(url)) for key, url in addresses.items()}
    except TimeoutError:
        raise refusal(f"an image took over {FETCH_S} s to fetch.") from None
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return {image: replace(image, source=task.result()) for image, task in tasks.items()}


class _Fetcher:
    """A request's images may together be as large as its body could have been."""

    def __init__(self, client: httpx2.AsyncClient, settings: ServerSettings) -> None:
        self._client = client
        self._settings = settings
        self._bytes = 0

    async def fetch(self, address: str) -> bytes:
        """Redirects are followed here: the client would read each one's body without a limit."""
        try:
            for _ in range(1 + _MOST_REDIRECTS):
                check_address(address, self._settings)
                async with self._client.stream("GET", address) as response:
                    if response.next_request is None:
                        return await self._read(response)
                    address = str(response.next_request.url)
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            raise refusal(f"an image could not be fetched ({type(error).__name__}).") from None
        raise refusal("an image could not be fetched (TooManyRedirects).")

    async def _read(self, response: httpx2.Response) -> bytes:
        if not response.is_success:
            raise refusal(f"an image's host answered with {response.status_code}.")
        limits = self._settings.limits
        content = bytearray()
        async for chunk in response.aiter_raw():
            content += chunk
            self._bytes += len(chunk)
            if len(content) > limits.max_image_bytes:
                raise refusal(f"an image has over {limits.max_image_bytes} bytes.")
            if self._bytes > limits.max_body_bytes:
                raise refusal(f"the images have over {limits.max_body_bytes} bytes together.")
        return bytes(content)


def _with_images(prompt: Prompt, fetched: dict[Image, Image]) -> Prompt:
    if not isinstance(prompt, Chat):
        return prompt
    messages = [dict(message) for message in prompt.messages]
    for message in messages:
        if isinstance(message["content"], str):
            continue
        message["content"] = [dict(part) for part in message["content"]]
        for part in message["content"]:
            if part["type"] == "image":
                part["image"] = fetched.get(part["image"], part["image"])
    return replace(prompt, messages=messages)
