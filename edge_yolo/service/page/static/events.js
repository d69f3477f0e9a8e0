// The list of events and the chart beside it, and what narrows the two.

import { HOUR_S, showChart } from "./chart.js";
import { $, arrange, fill } from "./dom.js";
import { EventRow } from "./event_row.js";
import { now, poll } from "./link.js";
import { dayOf, hourOf } from "./wording.js";

const PAGE = 20;
const STEADY_S = 2; // rows hold still for this long under a pointer that moves

const choice = { camera: null, label: null, daysAgo: 0, hour: null };
let pages = []; // the last event's id on each newer page
let rows = new Map(); // by id
let hours = null;
let running = [];
let pointedS = -Infinity;

const active = () => !$("#history").hidden && !document.body.classList.contains("out-of-touch");

function span() {
  if (choice.hour !== null) return { since: choice.hour, until: choice.hour + HOUR_S };
  return choice.daysAgo && hours ? { until: hours.until } : {};
}

function listQuery() {
  const { camera, label } = choice;
  return active() && now() - pointedS > STEADY_S && { camera, label, ...span(), before: pages.at(-1), limit: PAGE + 1 };
}

function hoursQuery() {
  const { camera, label, daysAgo } = choice;
  return active() && { camera, label, days_ago: daysAgo, utc_offset_s: -60 * new Date().getTimezoneOffset() };
}

function note(text) {
  fill($("#events-note"), text);
  $("#events-note").hidden = !text;
}

function showList({ events }) {
  const shown = events.slice(0, PAGE);
  for (const [id, row] of rows) if (!shown.some((event) => event.id === id)) row.close();
  rows = new Map(shown.map((event) => [event.id, rows.get(event.id) ?? new EventRow(event)]));
  for (const event of shown) rows.get(event.id).update(event);
  arrange($("#events"), [...rows.values()].map((row) => row.element));
  $("#older").disabled = events.length <= PAGE;
  $("#newer").disabled = !pages.length;
  const narrowed = Object.values(choice).some(Boolean) || pages.length;
  note(shown.length ? "" : narrowed ? "No events match." : "No events yet.");
}

function showOptions(select, everything, names, chosen) {
  const sorted = [...new Set([...names, chosen ?? []].flat())].sort((a, b) => a.localeCompare(b));
  fill(select, new Option(everything, ""), ...sorted.map((name) => new Option(name, name)));
  if (select.value !== (chosen ?? "")) select.value = chosen ?? "";
}

function showChoice() {
  showOptions($("#by-camera"), "All cameras", [...running, ...(hours?.cameras ?? [])], choice.camera);
  showOptions($("#by-label"), "All classes", hours?.labels ?? [], choice.label);
  $("#later").disabled = !choice.daysAgo;
  $("#by-hour").hidden = choice.hour === null;
  if (choice.hour !== null) fill($("#by-hour"), `${hourOf(choice.hour)}\u2013${hourOf(choice.hour + HOUR_S)} \u00d7`);
  if (!hours) return;
  fill($("#day"), choice.daysAgo ? `${dayOf(hours.since)} \u2013 ${dayOf(hours.until - 1)}` : "last 24 h");
  showChart(hours, choice.hour);
}

function showHours(answer) {
  const moved = hours && answer.until !== hours.until;
  hours = answer;
  showChoice();
  if (moved) askList();
}

const failed = (error) => error.status && note(error.message);
const askList = poll("events", 2, listQuery, showList, failed);
const askHours = poll("events/hours", 4, hoursQuery, showHours, failed);

function turnTo(newerPages) {
  [pages, pointedS] = [newerPages, -Infinity];
  $("#events").scrollTop = 0;
  askList();
}

function choose(changes) {
  Object.assign(choice, changes);
  showChoice();
  turnTo([]);
  askHours();
}

export const narrowTo = (camera) => choose({ camera });

/** `kept` is "stored" or "recent", or null to hide it all. */
export function showHistory(kept, cameras) {
  const appears = kept && $("#history").hidden;
  running = cameras;
  $("#history").hidden = !kept;
  $("#unstored").hidden = kept !== "recent";
  if (appears) choose({});
}

$("#by-camera").onchange = ({ target }) => choose({ camera: target.value || null });
$("#by-label").onchange = ({ target }) => choose({ label: target.value || null });
$("#by-hour").onclick = () => choose({ hour: null });
$("#earlier").onclick = () => choose({ daysAgo: choice.daysAgo + 1, hour: null });
$("#later").onclick = () => choose({ daysAgo: choice.daysAgo - 1, hour: null });
$("#older").onclick = () => turnTo([...pages, [...rows.keys()].at(-1)]);
$("#newer").onclick = () => turnTo(pages.slice(0, -1));
$("#events").onpointermove = () => (pointedS = now());
$("#chart").onclick = ({ target }) => {
  const hour = Number(target.closest("button")?.dataset.hour);
  if (hour) choose({ hour: hour === choice.hour ? null : hour });
};
