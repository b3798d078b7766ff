"""A negotiation fails just under the price floor. Would a lower floor have made the sale?

Run: python examples/price_what_if.py ./ledger
Then: stepseal replay deal-7 --ledger ./ledger --policy examples/price_what_if.py:policy \\
          --override context.product_floor=390 --dry-run
"""

import sys
import tempfile

from stepseal import Ledger

CONTEXT = {"product_floor": 400, "list_price": 499}


def policy(input: dict, context: dict) -> dict:
    if input["offer"] >= context["product_floor"]:
        return {"decision": "accept", "price": input["offer"], "outcome": "sale"}
    return {"decision": "reject", "price": None}


def negotiate(ledger: Ledger, session_id: str, offers: list[int]) -> None:
    with ledger.session(session_id, "seller") as session:
        for offer in offers:
            answer = policy({"offer": offer}, CONTEXT)
            session.log_step(
                "decision",
                f"{answer['decision']} an offer of {offer}",
                input={"offer": offer},
                context=CONTEXT,
                reasoning={"decision": answer["decision"]},
                output={"price": answer["price"]},
            )
            if "outcome" in answer:
                break
        session.end(answer.get("outcome", "no_sale"))


def main(location: str) -> None:
    with Ledger.open(location) as ledger:
        negotiate(ledger, "deal-7", [350, 375, 392])
        negotiate(ledger, "deal-8", [380, 420])
        negotiate(ledger, "deal-9", [250])

        lower = {"context.product_floor": 390}
        result = ledger.what_if("deal-7", policy, lower)
        for step in result["steps"]:
            print(f"Offer {step['input']['offer']}: {step['recorded']['decision']} -> {step['simulated']['decision']}")
        print(f"Outcome: {result['recorded_outcome']} -> {result['simulated_outcome']}")

        tested = ledger.backtest(policy, lower, agent="seller")
        print(f"Back-test: {tested['flipped']} of {tested['sessions']} sessions would flip")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if len(sys.argv) > 1 else f"{scratch}/ledger")
