"""Comes before every page of the viewer: who is signed in, and whether a form is our own."""

import hmac
import re
import secrets
import threading
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import parse_qsl

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute

from stepseal.core.errors import AccessDenied, InvalidInput, StepsealError, Unauthenticated
from stepseal.server.admission import limit_queries, read_body, signed_in
from stepseal.server.limits import MAX_BODY_BYTES
from stepseal.server.viewer.render import link, redirect, render

LOGIN_S = 12 * 3600
LOGINS_PER_NAME = 20

_MAX_PURPOSE_CHARS = 1024
_OWN_PAGE = re.compile(r"/[a-z]*(\?[!-~]*)?")

Handler = Callable[[Request], Coroutine[Any, Any, Response]]


@dataclass
class Login:
    name: str
    token: str
    purpose: str | None
    ends_at: float


class Logins:
    """Tokens stay in this process's memory. A browser holds only a random cookie that points at one."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._lock, self._secret = clock, threading.Lock(), secrets.token_bytes(32)
        self._by_cookie: dict[str, Login] = {}

    def start(self, name: str, token: str, purpose: str | None) -> str:
        """Returns the cookie. Only a name's own logins make way for its new one."""
        cookie, now = secrets.token_urlsafe(32), self._clock()
        with self._lock:
            live = {key: each for key, each in self._by_cookie.items() if each.ends_at > now}
            live[cookie] = Login(name, token, purpose, now + LOGIN_S)
            for key in [key for key, each in live.items() if each.name == name][:-LOGINS_PER_NAME]:
                del live[key]
            self._by_cookie = live
        return cookie

    def find(self, cookie: str) -> Login | None:
        login = self._by_cookie.get(cookie)
        return login if login and login.ends_at > self._clock() else None

    def end(self, cookie: str) -> None:
        with self._lock:
            self._by_cookie.pop(cookie, None)

    def csrf(self, cookie: str) -> str:
        return hmac.digest(self._secret, cookie.encode(), "sha256").hex()


class OpenRoute(APIRoute):
    """Checks every form, and shows every error as a page."""

    def get_route_handler(self) -> Handler:
        handle = super().get_route_handler()

        async def admitted(request: Request) -> Response:
            await self.admit(request)
            if request.method == "POST":
                request.state.form = await _read_form(request)
            return await handle(request)

        async def answered(request: Request) -> Response:
            sent = request.cookies.get(_cookie_name(request))
            request.state.cookie = cookie = sent or secrets.token_urlsafe(32)
            request.state.csrf = request.app.state.logins.csrf(cookie)
            try:
                response: Response = await request.app.state.reading.run(request, lambda: admitted(request))
            except Unauthenticated:
                wanted = request.url.path + "?" * bool(request.url.query) + request.url.query
                back = wanted if request.method == "GET" and wanted != "/" else None
                known = request.app.state.logins.find(cookie)
                request.app.state.logins.end(cookie)
                return redirect(link("/login", next=back, ended=1 if known or request.method == "POST" else None))
            except RequestValidationError as error:
                why = "; ".join(f"{each['loc'][-1]}: {each['msg']}" for each in error.errors())
                response = render(request, "error.html", error=InvalidInput(why))
            except StepsealError as error:
                response = render(request, "error.html", error=error)
            # A form posted from another site comes without the cookie in use, and must not replace it.
            if request.state.cookie != cookie or (not sent and request.method == "GET"):
                secure = request.url.scheme == "https"
                response.set_cookie(_cookie_name(request), request.state.cookie, secure=secure, httponly=True)
            return response

        return answered

    async def admit(self, request: Request) -> None:
        """Anyone may come to sign in or out."""


class SignedInRoute(OpenRoute):
    async def admit(self, request: Request) -> None:
        """The token is checked anew each time, so that its revocation or expiry holds at once."""
        state = request.app.state
        if not (login := state.logins.find(request.state.cookie)):
            raise Unauthenticated("sign in")
        request.state.login = login
        request.state.guard = await run_in_threadpool(signed_in, state, login.token, login.purpose)
        limit_queries(request)


def _cookie_name(request: Request) -> str:
    """Browsers share cookies between a host's ports. The prefix keeps other hosts from setting this one."""
    return "__Host-" * (request.url.scheme == "https") + f"stepseal-{(request.scope.get('server') or ('', 0))[1]}"


async def _read_form(request: Request) -> dict[str, str]:
    body = await read_body(request, MAX_BODY_BYTES)
    form = dict(parse_qsl(body.decode(errors="replace")))
    from_here = request.headers.get("sec-fetch-site", "same-origin") == "same-origin"
    if not (from_here and hmac.compare_digest(form.get("csrf", "").encode(), request.state.csrf.encode())):
        raise AccessDenied(
            "that form is out of date or came from another site, so nothing was done; "
            "open the page again, with cookies allowed"
        )
    return form


async def _form(request: Request) -> dict[str, str]:
    form: dict[str, str] = request.state.form
    return form


Form = Annotated[dict[str, str], Depends(_form)]

door = APIRouter(route_class=OpenRoute, include_in_schema=False)
account = APIRouter(route_class=SignedInRoute, include_in_schema=False)


@door.get("/login")
def login_page(request: Request, ended: bool = False) -> Response:
    return render(request, "login.html", ended=ended, purpose=None)


@door.post("/login")
def sign_in(request: Request, form: Form, back: Annotated[str, Query(alias="next")] = "/") -> Response:
    token, logins = form.get("token", "").strip(), request.app.state.logins
    try:
        guard = signed_in(request.app.state, token, _purpose(form))
        guard.admit("sign_in")
    except StepsealError as error:
        return render(request, "login.html", error=error, ended=False, purpose=form.get("purpose"))
    logins.end(request.state.cookie)
    request.state.cookie = logins.start(guard.identity.name, token, guard.purpose)
    return _go_back(back)


@door.post("/logout")
def sign_out(request: Request) -> Response:
    request.app.state.logins.end(request.state.cookie)
    request.state.cookie = secrets.token_urlsafe(32)
    return redirect("/login")


@account.post("/purpose")
def change_purpose(request: Request, form: Form) -> Response:
    request.state.login.purpose = _purpose(form)
    return _go_back(form.get("next", "/"))


def _purpose(form: dict[str, str]) -> str | None:
    if len(purpose := form.get("purpose", "").strip()) > _MAX_PURPOSE_CHARS:
        raise InvalidInput(f"a purpose is at most {_MAX_PURPOSE_CHARS:,} characters")
    return purpose or None


def _go_back(address: str) -> Response:
    return redirect(address if _OWN_PAGE.fullmatch(address) else "/")
