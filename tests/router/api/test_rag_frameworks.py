"""LangChain, LlamaIndex, LiteLLM and Cohere's client each build a RAG pipeline against one server."""

import asyncio
import json
import subprocess
from pathlib import Path

import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.support import ROOT, oneshots
from tests.support.agent_model import AgentModel
from tests.support.cluster import until
from tests.support.saved_models import load

QUESTION = "a blue mug"
# The first is longer than the embedder takes, as LlamaIndex's default chunks are for MiniLM.
DOCUMENTS = ["a blue mug " * 40 + "text", "long text", "query : text", "blue mug", "a long mug", "text text :"]


async def test_each_retrieves_reranks_and_answers(cluster, tmp_path):
    parts = [modules.Transformer(str(oneshots.save_encoder(tmp_path / "base"))), modules.Pooling(24)]
    embedder = SentenceTransformer(modules=[*parts, modules.Normalize()])
    embedder.save(str(tmp_path / "embedder"), create_model_card=False)
    oneshots.save_encoder(tmp_path / "reranker", transformers.AutoModelForSequenceClassification, num_labels=1)
    chat = await AgentModel("It is blue.").start(cluster, router={"auto_truncate": True})
    models = [load(tmp_path / name, name=name) for name in ("embedder", "reranker")]
    cluster.router.add_worker((await oneshots.add_worker(cluster, models)).endpoint.grpc_address)
    await until(lambda: len(cluster.connections()) == 2)

    environment = {
        "HOME": str(tmp_path),
        "SERVER_URL": f"http://{cluster.router.endpoint.http_address}",
        "LANGSMITH_TRACING": "false",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # Otherwise importing LiteLLM downloads its price list.
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
        "LITELLM_TELEMETRY": "False",
        "HF_HUB_OFFLINE": "1",
    }
    command = ROOT / ".venv/rag/bin/python", "-P", Path(__file__).with_name("rag_user.py")
    given = json.dumps([QUESTION, DOCUMENTS])
    result = await asyncio.to_thread(
        subprocess.run, command, input=given, env=environment, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr

    similarities = embedder.encode(DOCUMENTS) @ embedder.encode(QUESTION)
    found = [DOCUMENTS[index] for index in (-similarities).argsort()[:3]]
    best = found[CrossEncoder(str(tmp_path / "reranker")).rank(QUESTION, found)[0]["corpus_id"]]
    assert list(json.loads(result.stdout).values()) == [[found, best, "It is blue."]] * 4
    assert [best in prompt for prompt in chat.prompts] == [True] * 4
