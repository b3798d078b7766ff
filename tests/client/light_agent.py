"""What test_distribution.py runs where only stepseal-client is installed."""

import inspect
import json
import sys

import httpx

import stepseal
from stepseal import ConfigurationError, Ledger, StepsealError

ran = []


@stepseal.recorded
def weather(city):
    ran.append(city)
    return 21


def agent(model_url):
    with httpx.Client(transport=stepseal.RecordingTransport(), trust_env=False) as http:
        question = {"model": "m", "messages": [{"role": "user", "content": "Weather in Oslo?"}]}
        reply = http.post(f"{model_url}/v1/chat/completions", json=question).raise_for_status().json()
    return [reply["choices"][0]["message"], weather("Oslo")]


def record(url, token, model_url):
    with Ledger.open(url, token=token) as ledger:
        with ledger.session("light", "agent") as session:
            recorded = agent(model_url)
            session.end("done")
        with ledger.rerun("light"):
            assert agent(model_url) == recorded
        evidence, key = json.dumps(ledger.evidence("light")), ledger.key()
        forged = evidence.replace("Oslo", "Rome")
        return {"ran": ran, "ok": [stepseal.verify_evidence(each, key).ok for each in (evidence, forged)]}


def publish(location, spool=None):
    with Ledger.open(location, spool=spool) as ledger:
        return ledger.log_step(session_id="light", agent_id="agent", step_type="observation", content="é").wait()


def refusal(location, method=None):
    try:
        with Ledger.open(location) as ledger:
            getattr(ledger, method)()
    except ConfigurationError as error:
        return str(error)


def failed_imports(location, token=None):
    """Every public name and method, with arguments that may be wrong. None may fail for want of a module."""
    failed = [name for name in stepseal.__all__ if not hasattr(stepseal, name)]
    for name in dir(Ledger):
        if name.startswith(("_", "open", "wait_for")) or inspect.iscoroutinefunction(getattr(Ledger, name)):
            continue
        with Ledger.open(location, token=token) as ledger:
            try:
                method = getattr(ledger, name)
                needed = [each for each in inspect.signature(method).parameters.values() if each.default is each.empty]
                method(**{each.name: "x" for each in needed if each.kind != each.VAR_KEYWORD})
            except ImportError:
                failed.append(name)
            except (StepsealError, TypeError, AttributeError):
                pass
    return failed


print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
