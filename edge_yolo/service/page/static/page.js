// Follows the service's status and the page's address, and shows what the two call for.

import { Card } from "./card.js";
import { $, arrange, element, fill, named } from "./dom.js";
import { edit } from "./editor.js";
import { narrowTo, showHistory } from "./events.js";
import { getJson, now, pause } from "./link.js";
import { linkIsSlow } from "./picture.js";
import { showAbout, showSilence, showVerdict } from "./verdict.js";

const SILENT_S = 5;
const cards = new Map(); // by name
const noCamera = $("#no-camera");
let status = null;
let heardS = now();
let silence = null; // why the service gives no status, once that is known

function chosen() {
  const query = new URLSearchParams(location.hash.slice(1));
  return { name: query.get("camera"), editing: query.has("edit") };
}

function showCameras() {
  for (const [name, card] of cards) {
    if (status.cameras.some((camera) => camera.name === name)) continue;
    card.picture.close();
    cards.delete(name);
  }
  for (const camera of status.cameras) {
    if (!cards.has(camera.name)) cards.set(camera.name, new Card(camera.name));
    const fault = status.faults.find(({ kind, name }) => kind === "camera" && name === camera.name);
    cards.get(camera.name).update(camera, fault);
  }
  arrange($("#cameras"), [noCamera, ...status.cameras.map(({ name }) => cards.get(name).element)]);
}

function showView() {
  if (!status) return;
  const { name, editing } = chosen();
  const opened = cards.get(name);
  for (const card of cards.values()) {
    card.element.hidden = name !== null && card !== opened;
    card.setEditing(editing && card === opened);
  }
  const shown = name === null ? cards.size : Number(Boolean(opened));
  Object.assign($("#cameras").dataset, { shown, view: shown === 1 ? "large" : "grid", others: cards.size > 1 });
  noCamera.hidden = shown > 0;
  const back = Object.assign(element("a", "Show all cameras"), { href: "#" });
  fill(noCamera, ...(name === null ? ["There are no cameras."] : ["There is no camera ", named(name), " now. ", back]));
  edit(editing && opened ? opened : null, status.revision);
  showHistory(editing && opened ? null : status.events, [...cards.keys()]);
  tick();
}

function tick() {
  const silentS = now() - heardS;
  const inTouch = !silence && silentS < SILENT_S;
  for (const card of cards.values()) card.tick(inTouch);
  document.body.classList.toggle("out-of-touch", !inTouch);
  if (!inTouch) showSilence(status, silence, silentS);
  else if (status) showVerdict(status, linkIsSlow());
}

async function followStatus() {
  for (;;) {
    try {
      status = await getJson("status", status && !silence ? { follow: 1 } : {});
      [heardS, silence] = [now(), status.ending];
      showAbout(status);
      showCameras();
    } catch (error) {
      silence = [401, 403].includes(error.status) ? error.status : (silence ?? "unknown");
    }
    showView();
    tick();
    if (silence) await pause(1);
  }
}

addEventListener("hashchange", () => {
  narrowTo(chosen().name);
  showView();
  scrollTo(0, 0);
});
document.addEventListener("visibilitychange", tick);
// A large picture takes the height that the header and the faults leave.
new ResizeObserver(([{ target }]) => document.body.style.setProperty("--top", `${target.offsetHeight}px`)).observe($("#top"));
setInterval(tick, 250);
narrowTo(chosen().name);
followStatus();
