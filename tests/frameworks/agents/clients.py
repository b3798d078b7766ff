import httpx2
from openai import AsyncOpenAI

from stepseal import RecordingTransport


def async_openai(url, transport):
    http = httpx2.AsyncClient(transport=RecordingTransport() if transport else None, trust_env=False)
    return AsyncOpenAI(base_url=url, http_client=http)
