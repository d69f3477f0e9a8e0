// What is seen first: whether all is well, and if not, why and for how long.

import { $, element, fill, named, setPill } from "./dom.js";
import { figure, lasting, plural } from "./wording.js";

export const FRESH_S = 3;

/** How old a camera's newest result may be before something is amiss. A slow `fps` is no fault. */
export const patience = (camera) => FRESH_S + 2 * camera.period_s;

const SILENCES = {
  finished: ["idle", "Finished", "Every recording has been read to its end."],
  stopped: ["bad", "Stopped", "The service has stopped. This page carries on when it is back."],
  changed: ["bad", "Page moved", "The service's settings for this page have changed. It may be at another address."],
  401: ["bad", "Token changed", "The service no longer takes this token. Reload the page to give the new one."],
  403: ["bad", "Host refused", "The service no longer answers to this host name. Add it to serve's hosts."],
  unknown: ["bad", "No answer", "The service does not answer. It has stopped or hung, or the network is down."],
};

function row(tone, name, cause, when) {
  const made = element("li", element("strong", named(name)), element("span", named(cause)), element("time", when));
  made.dataset.tone = tone;
  return made;
}

function show(tone, summary, rows, device) {
  setPill($("#summary"), tone, summary);
  document.title = [tone !== "good" && summary, device, "edge-yolo"].filter(Boolean).join(" \u00b7 ");
  const list = $("#faults");
  while (list.children.length > rows.length) list.lastChild.remove();
  rows.forEach((wanted, at) => {
    const shown = list.children[at] ?? list.appendChild(wanted.cloneNode(true));
    shown.dataset.tone = wanted.dataset.tone;
    [...wanted.children].forEach((part, number) => fill(shown.children[number], ...part.childNodes));
  });
}

/** `why` is the run's ending, or the HTTP status of the refusal. */
export function showSilence(status, why, forS) {
  const [tone, summary, cause] = SILENCES[why] ?? SILENCES.unknown;
  show(tone, summary, [row(tone, summary, cause, `last heard ${lasting(forS)} ago`)], status?.device);
}

export function showVerdict(status, slowLink) {
  const { faults, cameras } = status;
  const late = cameras.filter((at) => at.healthy && at.state === "up" && at.silent_s > patience(at));
  const rows = [
    ...faults.map((at) => row("bad", at.name, at.cause, `for ${lasting(at.for_s)}`)),
    ...late.map((at) => row("wait", at.name, "it is connected, but gives no results", `for ${lasting(at.silent_s)}`)),
  ];
  if (faults.length) show("bad", plural(faults.length, "fault"), rows, status.device);
  else if (late.length) show("wait", `${plural(late.length, "camera")} late`, rows, status.device);
  else if (slowLink) show("wait", "Slow link", rows, status.device);
  else show("good", "All well", rows, status.device);
}

export function showAbout(status) {
  fill($("#device"), status.device);
  fill($("#about"), named(status.model), ` \u00b7 ${status.backend} \u00b7 running for ${lasting(status.uptime_s)}`);
  const chips = status.sinks.map(({ name, working, dropped }) => {
    const missed = dropped ? `, ${figure(dropped)} missed` : "";
    return element(working ? "li" : "li.failing", named(name), element("b", (working ? "ok" : "failing") + missed));
  });
  fill($("#sinks"), ...chips);
}
