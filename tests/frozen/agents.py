"""The agents whose sessions are in recorded.tar.xz. Their names and arguments are recorded, so don't change them."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal

import anthropic
import httpx2
import openai
from pydantic import BaseModel

from stepseal import RecordingTransport, recorded

ran = []


@dataclass
class Report:
    score: int
    issued: date


class Offer(BaseModel):
    amount: Decimal
    months: list[int]


class Frozen(LookupError):
    pass


@recorded
def credit_report(applicant: str, bureau: str = "north") -> Report:
    ran.append("credit_report")
    return Report(640, date(2026, 1, 2))


@recorded(name="make_offer", ignore=["password"])
def offer(applicant: str, password: str) -> Offer:
    ran.append("offer")
    return Offer(amount=Decimal("18000.10") + credit_report(applicant, "south").score, months=[12, 24])


@recorded
async def history(applicant: str, years: tuple[int, ...]):
    ran.append("history")
    await asyncio.sleep(0)
    return years, {"prêt"}, b"\x00\xff", datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC), {1: 2**70}, Decimal("0.10")


@recorded
def account(number: int):
    ran.append("account")
    raise Frozen("the account is frozen", number)


@recorded
def weather(city: str, unit: str = "C"):
    ran.append("weather")
    return 21


def underwrite(ledger, session_id, applicant="ann"):
    async def histories():
        return await asyncio.gather(history(applicant, (2024,)), history(applicant, (2025, 2026)))

    with ledger.session(session_id, "underwriter") as session:
        seen = [credit_report(applicant), offer(applicant, password="not stored"), *asyncio.run(histories())]
        try:
            account(7)
        except Frozen as error:
            seen.append(error.args)
        session.end("approved" if seen[0].score >= 600 else "denied")
    return seen


def converse(ledger, session_id, api, stream, model):
    """Two turns with a tool between them. `model` answers an HTTP request. Gives the replies as plain data."""
    kind = anthropic.Anthropic if api == "messages" else openai.OpenAI
    http = httpx2.Client(transport=RecordingTransport(httpx2.MockTransport(model)))

    def ask(said):
        if api == "messages":
            reply = client.messages.create(model="m", max_tokens=99, messages=said, stream=stream)
        elif api == "chat":
            reply = client.chat.completions.create(model="m", messages=said, stream=stream)
        else:
            reply = client.responses.create(model="m", input=said, stream=stream)
        return [part.to_dict(warnings=False) for part in (reply if stream else [reply])]

    client = kind(api_key="made-up", base_url="http://model.invalid", http_client=http, max_retries=0)
    with client, ledger.session(session_id, "guide"):
        question = {"role": "user", "content": "Weather in Oslo?"}
        first, text = ask([question]), str(weather("Oslo"))
        told = {
            "messages": {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": text}]},
            "chat": {"role": "tool", "tool_call_id": "c1", "content": text},
            "responses": {"type": "function_call_output", "call_id": "c1", "output": text},
        }
        return [first, ask([question, told[api]])]
