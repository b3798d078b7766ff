"""Routes for erasure, holds and retention. They need an admin, and the admin key on the server."""

from typing import Annotated, Any

from fastapi import Query, Response
from pydantic import BaseModel, ConfigDict, Field

from stepseal.core.step import Id
from stepseal.server import schemas
from stepseal.server.admission import Caller, guarded_router
from stepseal.server.responses import respond
from stepseal.server.routes.administration import sliced

router = guarded_router("Forget")

_Reason = Annotated[str, Field(min_length=1, max_length=2000, description="It is kept for good.")]


class NewErasure(BaseModel):
    model_config = ConfigDict(extra="forbid")

    audit_ids: list[str] = []
    subject_id: Id | None = None
    session_id: Id | None = None
    reason: _Reason
    dry_run: bool = False


class NewHold(BaseModel):
    model_config = ConfigDict(extra="forbid")

    subject_id: Id | None = None
    session_id: Id | None = None
    agent_id: Id | None = None
    reason: _Reason


class NewPeriod(BaseModel):
    model_config = ConfigDict(extra="forbid")

    keep: str | None = Field(max_length=60, examples=["395d"], description="Null removes the period.")
    agent_id: Id | None = None


@router.post("/erasures", response_model=dict[str, Any])
def erase(actor: Caller, new: NewErasure) -> Response:
    """It can't be undone. A hold refuses it with 409."""
    return respond(actor.erase(**dict(new)))


@router.get("/erasures", response_model=schemas.Page)
def list_erasures(actor: Caller, asked: Annotated[schemas.Paging, Query()]) -> Response:
    """Each with the state of the server's own stores."""
    return sliced(asked, actor.erasures())


@router.post("/holds", response_model=dict[str, Any])
def create_hold(actor: Caller, new: NewHold) -> Response:
    return respond(actor.hold(**dict(new)))


@router.get("/holds", response_model=schemas.Page)
def list_holds(actor: Caller, asked: Annotated[schemas.Paging, Query()]) -> Response:
    return sliced(asked, actor.holds())


@router.delete("/holds/{hold_id:text}", response_model=dict[str, Any])
def release_hold(actor: Caller, hold_id: str) -> Response:
    return respond(actor.release_hold(hold_id))


@router.get("/retention", response_model=dict[str, Any])
def list_periods(actor: Caller) -> Response:
    return respond({"periods": actor.retention()})


@router.put("/retention", response_model=dict[str, Any])
def set_period(actor: Caller, new: NewPeriod) -> Response:
    """Erases nothing by itself."""
    return respond({"periods": actor.set_retention(new.keep, agent_id=new.agent_id)})


@router.post("/retention/apply", response_model=dict[str, Any])
def apply_retention(actor: Caller, dry_run: bool = False) -> Response:
    return respond(actor.apply_retention(dry_run=dry_run))
