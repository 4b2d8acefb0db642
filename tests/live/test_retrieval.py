"""A real embedding model, all-MiniLM-L6-v2 on ONNX Runtime."""

import os

import anyio
import numpy as np
import pytest

from ditto_trio import Runtime, SandboxPolicy, create_context_worker
from ditto_trio.flows import run_rag_flow
from ditto_trio.workers import memory, retrieval
from tests.live.hub import download

pytestmark = [pytest.mark.live, pytest.mark.anyio]

MODEL = "Xenova/all-MiniLM-L6-v2"
PARAPHRASE = "Can I get my money back?"
PASSAGES = [
    "Parcels leave our warehouse within two days.",
    "Purchases are refunded in full for thirty days.",
    "Passwords need twelve characters or more.",
    "Our office closes on public holidays.",
]


@pytest.fixture(scope="session")
def embed():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    import tokenizers

    folder = download(MODEL, "tokenizer.json", "onnx/model.onnx")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    model = onnxruntime.InferenceSession(folder / "onnx/model.onnx", providers=["CPUExecutionProvider"])

    def vector_of(text):
        ids = np.array([tokenizer.encode(text).ids])
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return model.run(None, feed)[0][0].mean(axis=0)

    async def embed(texts):
        return await anyio.to_thread.run_sync(lambda: [vector_of(text) for text in texts])

    return embed


async def test_rag_finds_a_paraphrase_that_keywords_miss(embed):
    async with memory.SqliteMemoryStore(":memory:", embed=embed, embedding_model=MODEL) as store:
        await store.write(memory.WriteInput(memories=[memory.MemoryDraft(content=text) for text in PASSAGES]))
        providers = {
            strategy: retrieval.create_memory_provider(store.search, strategy=strategy)
            for strategy in ("keyword", "vector", "hybrid")
        }
        target = retrieval.TargetProviders(default_strategy="vector", providers=providers)
        workers = [
            retrieval.create_retrieval_worker(targets={"help": target}),
            create_context_worker(rag=retrieval.create_context_bridge(target="help")),
        ]
        async with Runtime(workers=workers) as runtime:

            async def best(query, strategy):
                found = await run_rag_flow(runtime, query, limit=1, strategy_options={"strategy": strategy})
                return [item.content for item in found.context.items]

            assert await best("refunds", "keyword") == [PASSAGES[1]]
            assert await best(PARAPHRASE, "keyword") == []
            assert await best(PARAPHRASE, "vector") == [PASSAGES[1]]
            assert await best(PARAPHRASE, "hybrid") == [PASSAGES[1]]


async def test_embeddings_endpoint_gives_each_text_its_own_vector(llama):
    async with retrieval.OpenAIEmbedder(
        base_url=f"{llama}/v1", model="any", sandbox=SandboxPolicy(network=[llama]), batch_size=2
    ) as embed:
        vectors = await embed(PASSAGES[:3])
    assert np.unique(vectors, axis=0).shape == (3, 576)
