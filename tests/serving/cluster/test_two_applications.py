"""An embedder and a translator in one config, with only `model` set, asked by real clients."""

import socket

import httpx2
import openai
import psutil
import pytest
import tiktoken.registry
import torch
from huggingface_hub import InferenceClient
from langchain_openai import OpenAIEmbeddings
from sentence_transformers import SentenceTransformer

from tests.support import encoders, tiny
from tests.support.ray_server import application, serve_run, wait_for

pytestmark = pytest.mark.ray

TASKS = {"translation_en_to_fr": {"prefix": "to French: "}}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("two")
    model = SentenceTransformer(str(encoders.save_encoder(root / "bert")), device="cpu")
    encoders.train(model, root / "embedder")
    t5 = tiny.save_model(root / "t5", "t5", task_specific_params=TASKS)
    tiny.save_adapter(root / "writer", t5)
    return root, model


@pytest.fixture(scope="module")
def server(folders):
    names = ("embedder", "writer")
    applications = [application(name, {"model": str(folders[0] / name)}) for name in names]
    with serve_run({"applications": applications}) as server:
        for name in names:
            server.wait_until_healthy(f"/{name}")
        yield server


def langchain(server, **options):
    return OpenAIEmbeddings(
        base_url=f"{server.url}/embedder/v1", api_key="unused", model="embedder", **options
    )


def test_langchain_embeds_a_thousand_texts_in_one_request(server, folders):
    texts = [f"{'the river ' * (n % 10)}{'a stone ' * (n % 7)}one" for n in range(1000)]
    vectors = langchain(server, check_embedding_ctx_length=False).embed_documents(texts)
    expected = folders[1].encode(texts, normalize_embeddings=True, convert_to_tensor=True)
    torch.testing.assert_close(torch.tensor(vectors), expected, atol=2e-4, rtol=0)
    count = sum(len(encoders.make_tokenizer().encode(text)) for text in texts)
    wait_for(lambda: f", {count} tokens, " in server.log, "the prompts' tokens in the log", 30)


def test_langchains_default_is_refused_with_its_cure(server, monkeypatch):
    """OpenAI's vocabulary would be downloaded, so one of a few letters stands in for it."""
    ranks = {bytes([letter]): rank for rank, letter in enumerate(b"the riv", 5)}
    letters = tiktoken.Encoding("letters", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setitem(tiktoken.registry.ENCODINGS, "cl100k_base", letters)
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        langchain(server).embed_documents(["the river"])


def test_hugging_faces_client_summarizes_and_translates(server, folders):
    reference = tiny.Reference(folders[0] / "t5", folders[0] / "writer")
    client = InferenceClient(f"{server.url}/writer")
    short = {"generate_parameters": {"max_new_tokens": 12}}
    assert client.summarization("the river").summary_text == reference.text("the river", 128)
    summary = client.summarization("one", truncation="longest_first", **short)
    assert summary.summary_text == reference.text("one")
    french = client.translation("one", src_lang="en", tgt_lang="fr", **short)
    assert french.translation_text == reference.text("to French: one")


def test_a_body_that_is_declared_too_large_is_refused_before_it_is_sent(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        head = b"POST /embedder/embed HTTP/1.1\r\nhost: localhost\r\ncontent-length: 500000000\r\n"
        connection.sendall(head + b"\r\n{")
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_the_proxy_passes_on_no_more_than_the_limit(server):
    """With the ingress frozen, the proxy alone decides how much of a body it keeps."""
    [proxy] = server.replicas("ProxyActor")
    [ingress] = server.replicas("embedder:Ingress")
    before = proxy.memory_info().rss
    held = []

    def body():
        for _ in range(400):
            yield b" " * 1_000_000
        held.append(proxy.memory_info().rss - before)
        ingress.resume()

    ingress.suspend()
    try:
        reply = httpx2.post(f"{server.url}/embedder/embed", content=body(), timeout=60)
    finally:
        if ingress.status() == psutil.STATUS_STOPPED:
            ingress.resume()
    assert (reply.status_code, reply.json()["error_type"]) == (413, "validation")
    assert held[0] < 200_000_000
