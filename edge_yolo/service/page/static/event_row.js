// One event: its row in the list, and the viewer for its snapshot and clip.

import { $, element, fill, named } from "./dom.js";
import { address, now, pause } from "./link.js";
import { dayOf, lasting, timeOf } from "./wording.js";

const QUICK_S = 0.25;
const viewer = $("#viewer");

const file = (event, name, query) => address(`events/${encodeURIComponent(event.id)}/${name}`, query);

// Thumbnails on the screen load one by one, with rests between, so that they leave a slow link to the cameras.
let loading = Promise.resolve();
const thumbnails = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    thumbnails.unobserve(target);
    loading = loading.then(() => target.isConnected && load(target));
  }
});

async function load(image) {
  const startS = now();
  image.src = image.dataset.src;
  await image.decode().catch(() => image.remove());
  const tookS = now() - startS;
  await pause(tookS > QUICK_S ? Math.min(tookS, 2) : 0);
}

function sentence(event) {
  const verbs = { enter: "entered", exit: "left", loiter: "loiters in", cross: `went ${event.direction} at` };
  const stay = event.dwell_s === undefined ? "" : `${event.type === "exit" ? " after" : " for"} ${lasting(event.dwell_s)}`;
  return [element("b", named(event.label)), ` ${verbs[event.type]} `, named(event.zone ?? event.line), stay];
}

function snapshot(event) {
  const image = Object.assign(element("img"), { src: file(event, "snapshot.jpg"), alt: "The event's snapshot" });
  const mark = element("i");
  image.onload = () => {
    const [left, top, right, bottom] = event.xyxy.map((at, axis) => at / (axis % 2 ? image.naturalHeight : image.naturalWidth));
    mark.style.inset = [top, 1 - right, 1 - bottom, left].map((share) => `${100 * share}%`).join(" ");
  };
  image.onerror = () => image.parentElement.replaceWith(element("p.empty", "The snapshot is no longer stored."));
  return element("div.snapshot", image, mark);
}

function clip(event) {
  const video = Object.assign(element("video"), { controls: true, muted: true, playsInline: true, preload: "metadata" });
  video.onerror = () => video.replaceWith(element("p.empty", "This browser cannot play the clip. Download it instead."));
  video.src = file(event, "clip.mp4");
  return video;
}

function view(event) {
  fill($("h2", viewer), ...sentence(event));
  const when = `${dayOf(event.timestamp)}, ${timeOf(event.timestamp)}`;
  fill($(".faint", viewer), named(event.source), ` \u00b7 ${when} \u00b7 object #${event.tracker_id}`);
  Object.assign($(".download", viewer), { hidden: !event.clip, href: file(event, "clip.mp4") });
  $(".download", viewer).download = event.clip?.split("/").at(-1) ?? "";
  $(".media", viewer).replaceChildren(...(event.snapshot ? [snapshot(event)] : []), ...(event.clip ? [clip(event)] : []));
  viewer.showModal();
}

export class EventRow {
  #opener = element("button");
  #lead = element("span.lead");
  #text = element("span.text");
  #when = element("time");
  element = element("li", this.#opener);

  constructor(event) {
    this.#lead.append(element(`i.${event.direction ?? event.type}`));
    this.#opener.append(this.#lead, this.#text, this.#when);
  }

  close() {
    for (const image of this.#lead.querySelectorAll("img")) thumbnails.unobserve(image);
  }

  /** A snapshot or a clip may come after its event, and go before it. */
  update(event) {
    Object.assign(this.#opener, { disabled: !event.snapshot && !event.clip, onclick: () => view(event) });
    this.#lead.classList.toggle("pictured", "snapshot" in event);
    if (event.snapshot && !$("img", this.#lead)) {
      const [left, top, right, bottom] = event.xyxy.map((at) => Math.max(at, 0));
      const image = Object.assign(element("img"), { alt: "" });
      image.dataset.src = file(event, "thumbnail.jpg", { left, top, right, bottom });
      this.#lead.prepend(image);
      thumbnails.observe(image);
    }
    const where = element("small", named(event.source), event.clip ? " \u00b7 clip" : "");
    fill(this.#text, element("span", ...sentence(event)), where);
    const today = dayOf(event.timestamp) === dayOf(Date.now() / 1000);
    fill(this.#when, timeOf(event.timestamp), element("small", today ? "" : dayOf(event.timestamp)));
  }
}

viewer.onclose = () => $(".media", viewer).replaceChildren();
viewer.addEventListener("click", ({ target }) => target === viewer && viewer.close());
