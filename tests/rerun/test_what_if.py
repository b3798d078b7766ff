import pytest

from stepseal import InvalidInput
from tests.sites import step

FLOOR = "context.product_floor"


def policy(input, context):
    return "accept" if input["offer_price"] >= context["product_floor"] else "reject"


def haggle(ledger, session_id, offers, decide=policy, **fields):
    context = {"product_floor": 400, "strict": True, "tiers": [{"code": "07"}]}
    for offer in offers:
        given = {"offer_price": offer}
        why = {"decision": decide(given, context)}
        ledger.log_step(**step(session_id, "…", "reasoning", input=given, context=context, reasoning=why, **fields))


def test_steps_after_the_first_change_are_hypothetical(embedded):
    haggle(embedded, "s", [350, 392, 395])
    result = embedded.what_if("s", policy, {FLOOR: 390})
    marks = [(each["changed"], each["hypothetical"]) for each in result["steps"]]
    assert marks == [(False, False), (True, False), (True, True)]
    assert (result["simulated_outcome"], result["outcome_hypothetical"], result["disagreements"]) == (
        "accept",
        True,
        [],
    )


def test_an_outcome_from_the_policy_ends_the_session_there(embedded):
    haggle(embedded, "s", [392, 350])

    async def ending(input, context):
        return {"action": "accept", "outcome": "sale"} if policy(input, context) == "accept" else "REJECT"

    result = embedded.what_if("s", ending, {FLOOR: 390})
    assert (result["simulated_outcome"], result["flipped"], result["outcome_hypothetical"]) == ("sale", True, False)


def test_a_policy_that_logs_and_changes_its_arguments_leaves_no_trace(embedded):
    haggle(embedded, "s", [392])
    before = embedded.checkpoint()

    def careless(input, context):
        embedded.log_step(**step("s"))
        input["offer_price"] += 5
        return policy(input, context)

    assert not embedded.what_if("s", careless, {FLOOR: 400})["flipped"]
    assert embedded.checkpoint() == before


def test_typed_text_becomes_the_kind_of_value_that_it_replaces(embedded):
    haggle(embedded, "s", [1])
    seen = []
    overrides = {FLOOR: "390.5", "context.strict": "False", "context.tiers.0.code": "12"}
    embedded.what_if("s", lambda _, context: seen.append(context) or "reject", overrides)
    assert seen[-1] == {"product_floor": 390.5, "strict": False, "tiers": [{"code": "12"}]}


@pytest.mark.parametrize(
    ("function", "overrides", "message"),
    [
        (policy, {"context.product_flor": 1}, f"did you mean {FLOOR}"),
        (policy, {"product_floor": 1}, f"did you mean {FLOOR}"),
        (policy, {FLOOR: "390,5"}, "is a number in the record"),
        (lambda step: 1, {}, "two arguments"),
        (lambda input, context: input["nope"], {}, "failed at step 1 of 's': KeyError"),
        (lambda input, context: None, {}, "no decision"),
    ],
)
def test_a_bad_override_or_policy_is_an_error(embedded, function, overrides, message):
    haggle(embedded, "s", [1])
    with pytest.raises(InvalidInput, match=message):
        embedded.what_if("s", function, overrides)
    with pytest.raises(InvalidInput, match=message):
        embedded.backtest(function, overrides)


def test_a_backtest_counts_flips_and_says_what_it_left_out(ledger):
    for session_id, offers in {"flips": [395], "low": [300], "sold": [395, 450]}.items():
        haggle(ledger, session_id, offers)
    haggle(ledger, "theirs", [395], agent_id="other")
    haggle(ledger, "odd", ["n/a"], lambda *_: "reject")
    ledger.log_step(**step("chat"))
    result = ledger.backtest(policy, {FLOOR: 390}, agent="agent")
    assert [result[name] for name in ("sessions", "flipped", "changed_decisions", "without_decisions")] == [3, 1, 2, 1]
    assert result["flips"] == [{"recorded": "reject", "simulated": "accept", "sessions": 1}]
    assert [each["session_id"] for each in result["failures"]] == ["odd"]


def test_the_command_warns_where_the_policy_disagrees_without_overrides(embedded, cli, tmp_path):
    haggle(embedded, "s", [450], lambda *_: "reject")
    for chosen in (["s"], ["--since", "1d"]):
        shown = cli("replay", *chosen, "--policy", f"{__file__}:policy", "--dry-run", at=tmp_path / "ledger")
        assert shown.code == 0 and "even without overrides" in shown.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give a session"),
        (["s", "--agent", "a"], "not both"),
        (["s", "--override", "a=1"], "needs --policy"),
        (["s", "--policy", "policy"], "MODULE:FUNCTION"),
        (["s", "--policy", "no_such_module:f"], "can't load"),
        (["s", "--policy", "operator:eq", "--override", "a"], "PATH=VALUE"),
    ],
)
def test_bad_usage_exits_2_with_the_remedy(embedded, cli, tmp_path, arguments, message):
    shown = cli("replay", *arguments, at=tmp_path / "ledger")
    assert shown.code == 2 and message in shown.err


def test_an_imported_decision_log_becomes_a_sale_at_395(cli, data, tmp_path):
    at = tmp_path / "ledger"
    assert cli("import", data / "logs/decision-log.jsonl", at=at).code == 0
    arguments = ("--policy", f"{__file__}:policy", "--override", f"{FLOOR}=390", "--dry-run", "--json")
    result = cli("replay", "deal_02", *arguments, at=at).json()
    assert (result["recorded_outcome"], result["simulated_outcome"]) == ("reject", "accept")
    assert [each["input"]["offer_price"] for each in result["steps"] if each["changed"]] == [395]
