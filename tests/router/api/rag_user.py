"""RAG pipelines as users of LangChain, LlamaIndex, LiteLLM and Cohere write them. It runs in their own environment.

Each one embeds the documents and the question, retrieves three, reranks them, and asks the chat model about the best.
"""

import json
import math
import os
import sys

URL, KEY = os.environ["SERVER_URL"], "unused"
QUESTION, DOCUMENTS = json.load(sys.stdin)


def stay_on_loopback(event, arguments):
    """Stop the program before any library looks up another host, whatever exceptions that library ignores."""
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        print(f"a library tried to reach {arguments[0]}", file=sys.stderr, flush=True)
        os._exit(1)


def nearest(query, vectors):
    order = sorted(range(len(vectors)), key=lambda index: math.dist(query, vectors[index]))
    return [DOCUMENTS[index] for index in order[:3]]


def messages(context):
    return [{"role": "user", "content": f"{context}\n{QUESTION}"}]


def with_langchain():
    import cohere
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    embeddings = OpenAIEmbeddings(model="embedder", base_url=f"{URL}/v1", api_key=KEY, check_embedding_ctx_length=False)
    retriever = InMemoryVectorStore.from_texts(DOCUMENTS, embeddings).as_retriever(search_kwargs={"k": 3})
    found = [each.page_content for each in retriever.invoke(QUESTION)]
    ranked = cohere.Client(KEY, base_url=URL).rerank(model="reranker", query=QUESTION, documents=found, top_n=1)
    best = found[ranked.results[0].index]
    return found, best, ChatOpenAI(model="fake", base_url=f"{URL}/v1", api_key=KEY).invoke(messages(best)).content


def with_llamaindex():
    from llama_index.core import Document, VectorStoreIndex
    from llama_index.embeddings.openai_like import OpenAILikeEmbedding
    from llama_index.llms.openai_like import OpenAILike
    from llama_index.postprocessor.cohere_rerank import CohereRerank

    embeddings = OpenAILikeEmbedding(model_name="embedder", api_base=f"{URL}/v1", api_key=KEY)
    index = VectorStoreIndex.from_documents([Document(text=each) for each in DOCUMENTS], embed_model=embeddings)
    found = [each.text for each in index.as_retriever(similarity_top_k=3).retrieve(QUESTION)]
    answer = index.as_query_engine(
        llm=OpenAILike(model="fake", api_base=f"{URL}/v1", api_key=KEY, is_chat_model=True),
        similarity_top_k=3,
        node_postprocessors=[CohereRerank(model="reranker", base_url=URL, api_key=KEY, top_n=1)],
    ).query(QUESTION)
    return found, answer.source_nodes[0].text, str(answer)


def with_litellm():
    import litellm

    server = {"api_base": f"{URL}/v1", "api_key": KEY}
    reply = litellm.embedding("hosted_vllm/embedder", [QUESTION, *DOCUMENTS], **server)
    query, *vectors = (each["embedding"] for each in reply.data)
    found = nearest(query, vectors)
    (best,) = {
        found[
            litellm.rerank(f"{provider}/reranker", QUESTION, found, top_n=1, api_base=URL, api_key=KEY).results[0][
                "index"
            ]
        ]
        for provider in ("hosted_vllm", "cohere", "jina_ai")
    }
    return found, best, litellm.completion("hosted_vllm/fake", messages(best), **server).choices[0].message.content


def with_cohere():
    import cohere
    import openai

    client = cohere.ClientV2(KEY, base_url=URL)

    def embed(texts, input_type):
        return client.embed(model="embedder", texts=texts, input_type=input_type, embedding_types=["float"]).embeddings

    found = nearest(embed([QUESTION], "search_query").float_[0], embed(DOCUMENTS, "search_document").float_)
    best = found[client.rerank(model="reranker", query=QUESTION, documents=found, top_n=1).results[0].index]
    reply = openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY).chat.completions.create(
        model="fake", messages=messages(best)
    )
    return found, best, reply.choices[0].message.content


sys.addaudithook(stay_on_loopback)
print(json.dumps({each.__name__: each() for each in (with_langchain, with_llamaindex, with_litellm, with_cohere)}))
