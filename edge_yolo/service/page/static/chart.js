// Counts by hour, as stacked bars. Exits are left out, since each would count its visit twice.

import { $, element, fill } from "./dom.js";
import { figure, hourOf } from "./wording.js";

export const HOUR_S = 3600;
const SERIES = { in: "in", out: "out", enter: "entered", loiter: "loitered" };

const sum = (counts) => counts.reduce((total, count) => total + count.events, 0);

const bySeries = (counts) =>
  Object.keys(SERIES)
    .map((series) => [series, sum(counts.filter((count) => (count.direction ?? count.type) === series))])
    .filter(([, total]) => total);

/** An even, round figure at or above the tallest bar. */
function ceiling(most) {
  const step = Math.max(10 ** Math.floor(Math.log10(Math.max(most, 1) / 2)), 2);
  return Math.max(Math.ceil(most / step), 1) * step;
}

function bar(hour, parts, top, chosen) {
  const made = element("button");
  for (const [series, total] of parts) made.appendChild(element(`i.${series}`)).style.height = `${(100 * total) / top}%`;
  const told = parts.map(([series, total]) => `${figure(total)} ${SERIES[series]}`).join(", ") || "nothing";
  made.title = made.ariaLabel = `${hourOf(hour)}: ${told}`;
  made.ariaPressed = hour === chosen;
  made.dataset.hour = hour;
  if (new Date(1000 * hour).getHours() % 6 === 0) made.append(element("time", hourOf(hour)));
  return made;
}

export function showChart({ since, until, counts }, chosen) {
  const hours = Array.from({ length: (until - since) / HOUR_S }, (_, at) => since + at * HOUR_S);
  const parts = hours.map((hour) => bySeries(counts.filter((count) => count.hour === hour)));
  const top = ceiling(Math.max(...parts.map((each) => each.reduce((all, [, total]) => all + total, 0))));
  const scale = element("div.scale", ...[top, top / 2, 0].map((level) => element("span", figure(level))));
  const focused = $("#chart :focus")?.dataset.hour;
  fill($("#chart"), scale, element("div.bars", ...hours.map((hour, at) => bar(hour, parts[at], top, chosen))));
  $(`#chart [data-hour="${focused}"]`)?.focus({ preventScroll: true });
  const totals = bySeries(counts.filter((count) => chosen === null || count.hour === chosen));
  const key = ([series, total]) => element("li", element(`i.${series}`), element("b", figure(total)), ` ${SERIES[series]}`);
  fill($("#legend"), ...(totals.length ? totals.map(key) : [element("li", "Nothing was counted.")]));
}
