// A camera's picture: fetched while it is on the screen, at a size that the link can carry, and dated.

import { get, now, pause } from "./link.js";

const SIDES = { least: 192, first: 256, decent: 480, most: 1920 };
const SLOW_S = 0.9;
const QUICK_S = 0.35;
const GIVE_UP_S = 4; // on a picture, while a smaller one is to be had
const LASTING_S = 4;
const SHORTEST_PAUSE_S = 0.07;
const MOST_AT_ONCE = 3; // browsers allow six connections, and the status must never wait for one

// Shared by all pictures, as the link is.
let affordable = SIDES.first;
let roundTripS = Infinity;
let squeezed = null; // while the link, and not the screen, keeps pictures small
let underWay = 0;
const waiting = [];

async function inTurn(task) {
  if (underWay < MOST_AT_ONCE) underWay++;
  else await new Promise((resolve) => waiting.push(resolve));
  try {
    return await task();
  } finally {
    if (waiting.length) waiting.shift()();
    else underWay--;
  }
}

/** A picture's bytes go with the square of its side. The round trip itself is the same at any size. */
function adapt(side, fitting, tookS) {
  const spentS = tookS - Math.min(roundTripS, SLOW_S);
  if (spentS > SLOW_S) affordable = Math.min(affordable, side * Math.sqrt(QUICK_S / spentS));
  else if (spentS < QUICK_S) affordable = Math.max(affordable, side * (spentS < QUICK_S / 3 ? 1.5 : 1.1));
  affordable = Math.min(Math.max(affordable, SIDES.least), SIDES.most);
  squeezed = affordable < Math.min(fitting, SIDES.decent) ? { sinceS: squeezed?.sinceS ?? now(), lastS: now() } : null;
}

/** One hiccup does not count. */
export const linkIsSlow = () => squeezed !== null && squeezed.lastS - squeezed.sinceS > LASTING_S && now() - squeezed.lastS < 3 * LASTING_S;

export class Picture {
  plain = false;
  fps = 0;
  #takenS = null;
  #tag = "";
  #camera = null;
  #visible = false;

  /** `wanted()` says whether to ask for more. `changed()` is called for each new picture. */
  constructor(image, name, wanted, changed) {
    Object.assign(this, { image, name, wanted, changed });
    this.observer = new IntersectionObserver((entries) => (this.#visible = entries.at(-1).isIntersecting));
    this.observer.observe(image.parentElement);
    this.#follow();
  }

  /** Seconds, or null without a picture. It errs on the old side. */
  get age() {
    return this.#takenS === null ? null : now() - this.#takenS;
  }

  /** Drops the picture if the name has passed to another camera. */
  belongTo(id) {
    if (id === this.#camera) return;
    [this.#camera, this.#takenS, this.#tag] = [id, null, ""];
    this.#show(null);
  }

  close() {
    this.observer.disconnect();
    this.observer = null;
    this.belongTo(null);
  }

  // One request at a time, so a slow link gets fewer pictures, and never a queue of old ones.
  async #follow() {
    while (this.observer) {
      const active = this.#visible && !document.hidden && this.wanted();
      const paced = pause(active ? Math.max(SHORTEST_PAUSE_S, 1 / Math.max(this.fps, 2)) : 0.1);
      if (active) await this.#fetch().catch(() => pause(0.5));
      await paced;
    }
  }

  async #fetch() {
    const { width, height } = this.image.parentElement.getBoundingClientRect();
    const [queuedS, fitting] = [now(), 1.1 * Math.max(width, height) * Math.min(devicePixelRatio, 2)];
    const picture = await inTurn(async () => {
      const [askedS, side] = [now(), Math.round(Math.min(fitting, affordable))];
      try {
        const query = { camera: this.name, side, plain: this.plain, unless: this.#tag };
        const response = await get("picture", query, side > SIDES.least ? GIVE_UP_S : undefined);
        roundTripS = Math.min(roundTripS, now() - askedS);
        if (response.status === 204) return null;
        const jpeg = await response.blob();
        adapt(side, fitting, now() - queuedS);
        const { headers } = response;
        return { jpeg, tag: headers.get("Picture-Tag"), takenS: askedS - Number(headers.get("Picture-Age")) };
      } catch (error) {
        if (!error.status) adapt(side, fitting, now() - queuedS);
        throw error;
      }
    });
    if (!picture?.tag.startsWith(`${this.#camera}-`)) return;
    this.#show(picture.jpeg);
    await this.image.decode();
    [this.#tag, this.#takenS] = [picture.tag, picture.takenS];
    this.changed();
  }

  #show(jpeg) {
    const earlier = this.image.src;
    if (jpeg) this.image.src = URL.createObjectURL(jpeg);
    else this.image.removeAttribute("src");
    URL.revokeObjectURL(earlier);
  }
}
