import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ditto_trio.config import SandboxPolicy, load_config
from ditto_trio.contracts import ContractError, DittoError, PermissionDeniedError
from ditto_trio.workers.retrieval import OpenAIEmbedder, RetrievalError, create_batched_embedder
from tests.support.docs import run_page
from tests.support.programs import free_port

pytestmark = pytest.mark.anyio


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append((self.path, self.headers["authorization"], request))
        if self.server.reply == "silence":
            self.rfile.read()  # until the client hangs up
            return
        data = [{"index": index, "embedding": [len(text), 1]} for index, text in enumerate(request["input"])]
        reply = self.server.troubles.pop() if self.server.troubles else self.server.reply
        status, body = reply or (200, json.dumps({"data": data[::-1]}).encode())
        self.send_response(status)
        self.send_header("content-length", str(len(body) if body != b"huge" else 2**30))
        self.send_header("location", "/elsewhere")
        self.send_header("retry-after", "0")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.reply, server.origin = [], None, f"http://127.0.0.1:{server.server_port}"
        server.troubles = []
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def embedder(origin, **options):
    options.setdefault("sandbox", SandboxPolicy(network=[origin]))
    return OpenAIEmbedder(base_url=f"{origin}/v1/", model="small", api_key="hunter2", **options)


async def test_texts_go_in_the_configured_batches_and_vectors_come_back_in_order(server, tmp_path):
    (tmp_path / "ditto.yaml").write_text("workers: {retrieval: {embedding: {batchSize: 2}}}")
    config = load_config(tmp_path / "ditto.yaml", {"DITTO_SHARED_SANDBOX_ALLOW_NETWORK": server.origin})
    async with embedder(server.origin, sandbox=None, config=config, dimensions=2) as embed:
        assert await embed([]) == []
        assert await embed(["a", "猫猫", "ccc"]) == [[1, 1], [2, 1], [3, 1]]
        assert "hunter2" not in repr(embed)
    fields = {"model": "small", "encoding_format": "float", "dimensions": 2}
    assert server.requests == [
        ("/v1/embeddings", "Bearer hunter2", {**fields, "input": batch}) for batch in (["a", "猫猫"], ["ccc"])
    ]


async def test_nothing_is_sent_without_the_network_permission(server):
    async with embedder(server.origin, sandbox=None) as embed:
        with pytest.raises(PermissionDeniedError, match="network="):
            await embed(["a"])
    assert server.requests == []


@pytest.mark.parametrize(
    ("reply", "code", "says"),
    [
        ((401, b"wrong key hunter2"), "RETRIEVAL_BACKEND_ERROR", "401. Check api_key"),
        ((307, b""), "RETRIEVAL_BACKEND_ERROR", "307"),
        ((429, b""), "RETRIEVAL_PROVIDER_UNAVAILABLE", "429"),
        ((200, b"huge"), "RETRIEVAL_PROVIDER_UNAVAILABLE", "larger than"),
        ((200, b"<html>"), "INVALID_EMBEDDING", "not a numbered list"),
        ((200, b'{"data": [{"index": 1, "embedding": [1]}]}'), "INVALID_EMBEDDING", "not a numbered list"),
        ((200, b'{"data": []}'), "INVALID_EMBEDDING", "0 vectors for 1"),
        ((200, b'{"data": [{"embedding": [NaN]}]}'), "INVALID_EMBEDDING", "not finite"),
        ((200, b'{"data": [{"embedding": "AAAA"}]}'), "INVALID_EMBEDDING", "lists of numbers"),
        ("silence", "RETRIEVAL_TIMEOUT", "0.2 s"),
    ],
)
async def test_a_bad_reply_is_a_clear_error_without_the_key(server, reply, code, says):
    server.reply = reply
    async with embedder(server.origin, timeout=0.2 if reply == "silence" else 30) as embed:
        with pytest.raises(DittoError, match=says) as caught:
            await embed(["a"])
    assert caught.value.code == code
    assert "hunter2" not in str(caught.value)
    assert len(server.requests) <= (3 if reply[0] == 429 else 1)


async def test_a_busy_service_is_asked_again_for_that_batch_only(server):
    server.troubles = [(503, b""), (429, b""), None]
    async with embedder(server.origin, batch_size=1) as embed:
        assert await embed(["a", "bb"]) == [[1, 1], [2, 1]]
    assert [request["input"] for *_, request in server.requests] == [["a"], ["bb"], ["bb"], ["bb"]]


async def test_an_embedder_that_is_closed_or_has_no_server_says_so():
    async with embedder(f"http://127.0.0.1:{free_port()}", max_retries=0) as embed:
        with pytest.raises(RetrievalError, match="refused"):
            await embed(["a"])
    with pytest.raises(RetrievalError, match="not open"):
        await embed(["a"])


async def test_a_plain_function_is_batched_and_its_sizes_must_agree():
    async def embed(texts):
        return [[len(texts)] * len(text) for text in texts]

    batched = create_batched_embedder(embed, batch_size=2)
    assert await batched(["a", "b", "c"]) == [[2], [2], [1]]
    with pytest.raises(DittoError, match="different sizes"):
        await batched(["a", "b", "cc"])
    with pytest.raises(ContractError, match=r"\[text\]"):
        await batched("abc")


async def test_the_manual_page_runs(server):
    await run_page(
        "docs/retrieval.md", needs={"embeddings"}, replace={"http://localhost:8080": server.origin}
    )
    assert len(server.requests) == 1
