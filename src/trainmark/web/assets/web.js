"use strict";

const RUNNING_MILLISECONDS = 1500, IDLE_MILLISECONDS = 5000, LOOKING_MILLISECONDS = 1000;
const byId = (id) => document.getElementById(id);

// Returns the server's JSON. If there is none, it shows the reason and returns null.
async function ask(address, options) {
  let reason = "The server does not answer.";
  try {
    const response = await fetch(address, options);
    if (response.ok) {
      const answer = await response.json();
      byId("lost").hidden = true;
      return answer;
    }
    reason = response.status < 500 ? await response.text() : `The server failed with status ${response.status}. Its terminal shows why.`;
  } catch {
    // The connection failed, as the first reason says.
  }
  Object.assign(byId("lost"), { textContent: `${reason} This page may be out of date.`, hidden: false });
  return null;
}

function setUpList(form) {
  const runs = [...form.querySelectorAll(".run")];
  const update = () => {
    const words = byId("filter").value.toLowerCase().split(/[\s,]+/).filter(Boolean);
    for (const run of runs) {
      const known = `${run.dataset.words} ${run.dataset.state}`.toLowerCase(), box = run.querySelector("input");
      run.hidden = !words.every((word) => known.includes(word));
      // A disabled box keeps its tick for when it shows again, but is not sent.
      box.disabled = run.hidden || "empty" in box.dataset;
    }
    const picked = form.querySelectorAll(":checked:enabled").length, shown = runs.filter((run) => !run.hidden).length;
    byId("compare").disabled = picked !== 2;
    byId("history").disabled = picked < 2;
    byId("matches").hidden = !words.length;
    byId("matches").textContent = shown ? `Showing ${shown} of ${runs.length}.` : "No run matches.";
  };
  form.addEventListener("input", update);
  addEventListener("pageshow", update);
}

function showDevices(select, kinds) {
  const shown = [...select.options].slice(1), chosen = select.value;
  if (shown.map((option) => option.value).join() === kinds.join()) return;
  select.replaceChildren(select.options[0], ...kinds.map((kind) => new Option(kind)));
  select.value = kinds.includes(chosen) ? chosen : "";
}

function showCheck(form, check) {
  for (const place of form.querySelectorAll("[data-problem]")) {
    const problem = check.problems[place.dataset.problem] ?? "";
    if (place.textContent !== problem) place.textContent = problem;
    byId(`field-${place.dataset.problem}`)?.setAttribute("aria-invalid", Boolean(problem));
  }
  for (const place of form.querySelectorAll("[data-default]")) {
    const value = check.defaults[place.dataset.default];
    if (place.matches("input")) place.placeholder = value;
    else place.textContent = `default: ${value}`;
  }
  if (!Object.keys(check.problems).length) byId("refused")?.remove();
  showDevices(byId("field-device"), check.devices);
  byId("devices-note").textContent = check.devices_note;
  byId("warnings").replaceChildren(...check.warnings.map((text) => Object.assign(document.createElement("li"), { textContent: text })));
}

function setUpForm(form) {
  let latestRequest = 0;
  const update = async () => {
    const request = ++latestRequest, body = new URLSearchParams(new FormData(form));
    const check = await ask(form.dataset.check, { method: "POST", body });
    if (!check || request !== latestRequest) return;
    showCheck(form, check);
    if (check.looking) setTimeout(() => request === latestRequest && update(), LOOKING_MILLISECONDS);
  };
  form.addEventListener("change", update);
  addEventListener("pageshow", update);
  form.querySelector("[aria-invalid=true]")?.focus();
}

// The server has escaped the HTML. Whatever the reader had opened stays open.
function replace(place, html) {
  const name = (fold) => fold.querySelector("span").textContent;
  const opened = new Set([...place.querySelectorAll("details[open]")].map(name));
  place.querySelectorAll(".chart").forEach((chart) => Plotly.purge(chart));
  place.innerHTML = html;
  place.querySelectorAll("details").forEach((fold) => (fold.open = opened.has(name(fold))));
  place.querySelectorAll(".chart").forEach((chart) => drawChart(chart));
}

function showState(now, state) {
  now.dataset.version = state.version;
  byId("sentence").textContent = state.sentence;
  byId("stop").hidden = !state.stoppable;
  if (state.total) Object.assign(now.querySelector("progress"), { max: state.total, value: state.done });
  if (state.running) replace(byId("live"), state.live);
  if (state.rates !== null) replace(byId("rates"), state.rates);
  if (state.report !== null) replace(byId("report"), state.report);
}

async function follow(now) {
  const state = await ask(`${now.dataset.address}&seen=${encodeURIComponent(now.dataset.version)}`);
  now.hidden = !state?.running;
  setTimeout(follow, state?.running ? RUNNING_MILLISECONDS : IDLE_MILLISECONDS, now);
  if (state) showState(now, state);
}

if (byId("runs")) setUpList(byId("runs"));
if (byId("new")) setUpForm(byId("new"));
if (byId("now")) follow(byId("now"));
