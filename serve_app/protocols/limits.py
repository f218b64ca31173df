"""Refuse a request that is past a limit, before any of its rows is sent to a model."""

from collections.abc import Sequence

from serve_app.errors import RequestError
from serve_app.files.images import check_images
from serve_app.messages import Prompt, images_in
from serve_app.settings import Settings


def check_prompts(
    prompts: Sequence[Prompt], field: str, settings: Settings, most_rows: int, copies: int = 1
) -> None:
    count = len(prompts) * copies
    if count > most_rows:
        raise RequestError(
            f"{field}: this asks for {count} answers, and one request may ask for {most_rows}.",
            field=field,
        )
    for prompt in prompts:
        check_images(images_in(prompt), settings)
