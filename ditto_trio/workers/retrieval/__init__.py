"""RETRIEVAL: an optional worker that searches corpora which it does not own."""

from ._bridges import create_context_bridge, create_memory_bridge, create_memory_provider
from ._contracts import (
    SEARCH,
    Candidate,
    CandidateSource,
    RetrievalError,
    RetrievalQuery,
    RetrievalTarget,
    SearchInput,
    SearchOutput,
    SearchProvider,
)
from ._embeddings import OpenAIEmbedder, create_batched_embedder
from ._providers import (
    create_hybrid_provider,
    create_keyword_provider,
    create_rerank_provider,
    create_vector_provider,
)
from ._worker import TargetProviders, create_retrieval_worker

__all__ = [
    "SEARCH",
    "Candidate",
    "CandidateSource",
    "OpenAIEmbedder",
    "RetrievalError",
    "RetrievalQuery",
    "RetrievalTarget",
    "SearchInput",
    "SearchOutput",
    "SearchProvider",
    "TargetProviders",
    "create_batched_embedder",
    "create_context_bridge",
    "create_hybrid_provider",
    "create_keyword_provider",
    "create_memory_bridge",
    "create_memory_provider",
    "create_rerank_provider",
    "create_retrieval_worker",
    "create_vector_provider",
]
