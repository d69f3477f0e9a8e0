// One camera: its picture, its state and its counts, in the grid or large.

import { $, element, fill, fromTemplate, named, setPill } from "./dom.js";
import { Picture } from "./picture.js";
import { FRESH_S, patience } from "./verdict.js";
import { figure, lasting, plural } from "./wording.js";

const NOTICES = { down: "No signal", connecting: "Connecting" };

function chip(kind, name, counts, title = "") {
  return Object.assign(element(`li.${kind}`, named(name), element("b", counts)), { title });
}

const crossings = (totals) => `${figure(totals.in)} in \u00b7 ${figure(totals.out)} out`;

function counts({ zones, lines }) {
  const byClass = (totals) => Object.entries(totals.by_class ?? {}).map(([label, at]) => `${label}: ${crossings(at)}`);
  return [
    ...Object.entries(lines).map(([name, totals]) => chip("line", name, crossings(totals), byClass(totals).join("\n"))),
    ...Object.entries(zones).map(([name, count]) => chip("zone", name, `${figure(count)} inside`)),
  ];
}

function inView({ objects, state }) {
  const title = objects.length ? "In view" : state === "up" ? "Nothing in view" : "\u00a0";
  return [element("li", title), ...objects.map(([label, count]) => element("li", element("b", figure(count)), named(label)))];
}

export class Card {
  element = fromTemplate("card");
  #camera = null;
  #fault = null;
  #inTouch = true;

  constructor(name) {
    this.link = `#${new URLSearchParams({ camera: name })}`;
    for (const link of this.element.querySelectorAll(".open")) link.href = this.link;
    fill($(".name", this.element), name);
    const image = Object.assign($("img", this.element), { alt: `What ${name} sees` });
    this.picture = new Picture(image, name, () => this.#inTouch && this.#camera?.size, () => this.tick(this.#inTouch));
  }

  setEditing(editing) {
    this.picture.plain = editing;
    const link = $(".edit", this.element);
    link.href = editing ? this.link : `${this.link}&edit`;
    fill(link, editing ? "Done" : "Draw zones");
  }

  update(camera, fault) {
    [this.#camera, this.#fault] = [camera, fault];
    this.picture.belongTo(camera.id);
    this.picture.fps = camera.fps;
    if (camera.size) this.element.style.setProperty("--shape", camera.size.replace("x", " / "));
    const share = camera.inferred_share;
    const texts = {
      ".reason": camera.reason,
      ".fps": `${camera.fps.toFixed(1)} fps`,
      ".latency": camera.latency_ms === null ? "\u2013" : `${camera.latency_ms.toFixed(0)} ms`,
      ".inferred": share === null ? "\u2013" : `${(100 * share).toFixed(share > 0 && share < 0.01 ? 1 : 0)}%`,
      ".dropped": plural(camera.dropped, "frame"),
      ".reconnects": figure(camera.reconnects),
      ".path": [camera.size, camera.path].filter(Boolean).join(" \u00b7 "),
    };
    for (const [selector, text] of Object.entries(texts)) fill($(selector, this.element), text);
    fill($(".counts", this.element), ...counts(camera));
    fill($(".objects", this.element), ...inView(camera));
  }

  /** The picture ages whether or not the service answers. */
  tick(inTouch) {
    this.#inTouch = inTouch;
    const [{ age }, [tone, text]] = [this.picture, this.#state()];
    const notice = (inTouch && NOTICES[this.#camera.state]) || "";
    setPill($(".state", this.element), tone, text);
    fill($(".notice strong", this.element), notice);
    fill($(".notice .age", this.element), age === null ? "" : `This picture is ${lasting(age)} old`);
    this.element.dataset.tone = tone;
    this.element.classList.toggle("blind", Boolean(notice));
    this.element.classList.toggle("stale", !inTouch || age > patience(this.#camera));
  }

  #state() {
    const [{ age }, { state }] = [this.picture, this.#camera];
    const old = age === null ? "no picture" : `${lasting(age)} old`;
    if (!this.#inTouch) return ["idle", old];
    if (state === "down") return ["bad", this.#fault ? `down for ${lasting(this.#fault.for_s)}` : "down"];
    if (state === "connecting") return ["wait", state];
    if (state === "ended") return ["idle", age === null ? state : `ended, ${old}`];
    if (age === null) return ["idle", old];
    if (age < FRESH_S) return ["good", "live"];
    return [age > patience(this.#camera) ? "wait" : "idle", old];
  }
}
