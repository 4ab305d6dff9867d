"""The routes of the web view."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlencode

from markupsafe import Markup
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from trainmark.analysis.compare.across_runs import compare_runs
from trainmark.analysis.regression.history import join_samples, make_history
from trainmark.errors import UserError
from trainmark.present.document import plain
from trainmark.present.html import render
from trainmark.present.html.between import comparison_page, history_page
from trainmark.present.html.blocks import Page
from trainmark.web.auth import AccessControl
from trainmark.web.form import Choices, Form
from trainmark.web.run_index import NotFoundError, RunIndex, explain
from trainmark.web.run_launcher import BusyError, RunLauncher
from trainmark.web.run_view import RunView

_ASSETS = Path(__file__).with_name("assets")
_SHARED_FILES, _WEB_FILES = ("plotly.js", "page.js", "page.css"), ("web.js", "web.css")
_MAX_FORM_BYTES = 1 << 16
_FOR_SCRIPTS = ("/state", "/check")


def _names(request: Request) -> list[str]:
    return parse_qs(request.url.query, errors="surrogateescape").get("name", [""])


async def _read_form(request: Request) -> Choices:
    body = b""
    async for piece in request.stream():
        if len(body := body + piece) > _MAX_FORM_BYTES:
            raise UserError("The form is too large.")
    return parse_qs(body.decode(errors="replace"))


class WebApp:
    """The routes that only read runs."""

    def __init__(self, run_index: RunIndex, token: str, view: RunView, may_start: bool) -> None:
        self._run_index, self._token, self._view = run_index, token, view
        self._templates = render.make_environment(_ASSETS)
        self._templates.globals.update(link=self.link, token=token, may_start=may_start)

    def link(self, route: str, **fields: Any) -> str:
        """Return the URL of a route, with these query fields and the access token."""
        return f"/{route}?{urlencode({**fields, 'token': self._token}, doseq=True, errors='surrogateescape')}"

    def show(self, template: str, title: str, status: int = 200, **fields: Any) -> Response:
        """Return a response that renders a template with these fields."""
        return HTMLResponse(self._templates.get_template(template).render(title=title, **fields), status)

    def _page(self, page: Page, status: int = 200) -> Response:
        return self.show("served.html", page.title, status, body=Markup(render.render_body(page)))

    def refuse(self, request: Request, error: Exception) -> Response:
        """Return the error page for a UserError, or only its message to a page's script."""
        status = 404 if isinstance(error, NotFoundError) else 400
        if request.url.path in _FOR_SCRIPTS:
            return PlainTextResponse(plain(error), status)
        return self._page(Page("trainmark", "The request failed", "bad", explain(error)), status)

    def static(self, request: Request) -> Response:
        name = request.path_params["name"]
        if name not in (*_SHARED_FILES, *_WEB_FILES):
            raise NotFoundError("There is no such file.")
        text = render.asset(name) if name in _SHARED_FILES else (_ASSETS / name).read_text(encoding="utf-8")
        kind = "text/css" if name.endswith(".css") else "text/javascript"
        return Response(text, media_type=kind, headers={"cache-control": "private, max-age=86400"})

    def index(self, request: Request) -> Response:
        return self.show("runs.html", "Runs", root=self._run_index.root, entries=self._run_index.entries())

    def run(self, request: Request) -> Response:
        name = _names(request)[0]
        state = self._view.state(name, "")
        return self.show("run.html", f"Run {name}", name=name, state=state, body=Markup(state.report))

    def state(self, request: Request) -> Response:
        """Return a run's progress as JSON, for its page to poll."""
        return JSONResponse(vars(self._view.state(_names(request)[0], request.query_params.get("seen", ""))))

    def compare(self, request: Request) -> Response:
        """Show the comparison of two runs. The older run is the baseline."""
        if len(names := _names(request)) != 2:
            raise UserError("Pick exactly two runs to compare.")
        runs = [self._run_index.read(self._run_index.require(name)) for name in names]
        return self._page(comparison_page(compare_runs(*sorted(runs, key=lambda run: run.manifest.created))))

    def history(self, request: Request) -> Response:
        """Show the history of the named runs, or of all runs that have results."""
        if names := [name for name in _names(request) if name]:
            history = make_history(
                (self._run_index.read(self._run_index.require(name)) for name in names), []
            )
        else:
            entries = self._run_index.entries()
            skipped = [f"{entry.name}: {entry.answer}" for entry in entries if not entry.has_results]
            samples = (entry.samples for entry in entries if entry.has_results and entry.samples)
            history = join_samples(samples, skipped)
        if not history.series:
            raise UserError("No run has results yet.")
        return self._page(history_page(history))


class LaunchRoutes:
    """The routes that --allow-run adds."""

    def __init__(self, web_app: WebApp, form: Form, launcher: RunLauncher) -> None:
        self._web_app, self._form, self._launcher = web_app, form, launcher

    def _show_form(
        self, chosen: Choices, busy: str | None, problems: Mapping[str, str], status: int
    ) -> Response:
        fields = {"fields": self._form.shown_fields(), "defaults": self._form.defaults(chosen)}
        return self._web_app.show(
            "form.html", "New run", status, chosen=chosen, busy=busy, problems=problems, **fields
        )

    def form(self, request: Request) -> Response:
        return self._show_form({}, self._launcher.busy(self._form.hosts), {}, 200)

    async def warnings(self, request: Request) -> Response:
        try:
            return JSONResponse(self._form.warnings(await _read_form(request)))
        except UserError as error:
            return JSONResponse([str(error)])

    def _check(self, chosen: Choices) -> Response:
        devices, problems = self._form.devices, self._form.problems(chosen)
        # Looking for devices loads PyTorch, which would disturb a run.
        if is_looking := not (devices.found or self._launcher.busy(self._form.hosts)):
            devices.look()
        answer = {
            "problems": problems,
            "warnings": [] if problems else self._form.warnings(chosen),
            "defaults": self._form.defaults(chosen),
            "devices": devices.kinds,
            "devices_note": "Looking for accelerators" if is_looking else devices.note,
            "looking": is_looking,
        }
        return JSONResponse(answer)

    async def check(self, request: Request) -> Response:
        """Return what the form shows beside its fields for these choices, as JSON."""
        return await run_in_threadpool(self._check, await _read_form(request))

    def _start(self, chosen: Choices) -> Response:
        if problems := self._form.problems(chosen):
            return self._show_form(chosen, self._launcher.busy(self._form.hosts), problems, 400)
        try:
            name = self._launcher.start(self._form.arguments(chosen), self._form.hosts)
        except BusyError as error:
            return self._show_form(chosen, error.run, {}, 400)
        return RedirectResponse(self._web_app.link("run", name=name), 303)

    async def start(self, request: Request) -> Response:
        return await run_in_threadpool(self._start, await _read_form(request))

    def stop(self, request: Request) -> Response:
        self._launcher.stop(name := _names(request)[0])
        return RedirectResponse(self._web_app.link("run", name=name), 303)


def make_app(root: Path, token: str, form: Form | None) -> Starlette:
    """Return the web application for a folder of runs. Without a form, it cannot start or stop runs."""
    launcher = RunLauncher(run_index := RunIndex(root))
    web_app = WebApp(run_index, token, RunView(run_index, launcher, form), may_start=form is not None)
    routes = [Route("/", web_app.index), Route("/static/{name}", web_app.static)]
    routes += [
        Route(f"/{handler.__name__}", handler)
        for handler in (web_app.run, web_app.state, web_app.compare, web_app.history)
    ]
    if form:
        launch = LaunchRoutes(web_app, form, launcher)
        routes.append(Route("/new", launch.form))
        routes += [
            Route(f"/{handler.__name__}", handler, methods=["POST"])
            for handler in (launch.warnings, launch.check, launch.start, launch.stop)
        ]
    middleware = [Middleware(AccessControl, token=token), Middleware(GZipMiddleware, compresslevel=3)]
    app = Starlette(routes=routes, middleware=middleware, exception_handlers={UserError: web_app.refuse})
    app.state.run_index = run_index
    return app
