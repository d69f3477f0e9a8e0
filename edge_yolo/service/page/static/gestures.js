// What a mouse, a finger and the keys do to a draft on the picture.

import { drawOverlay, svg } from "./overlay.js";
import { KINDS, moved, rectangle, rounded, withCorner } from "./shapes.js";

const SLACK_PX = { mouse: 5, other: 12 }; // a press that strays less than this is a tap
const NUDGE = 0.002;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export class Surface {
  element = svg("svg", { class: "surface", tabindex: 0, "aria-label": "The shapes on the picture" });
  draft = null;
  #press = null;
  #pointer = null;

  constructor(changed) {
    const handlers = {
      pointerdown: this.#down,
      pointermove: this.#move,
      pointerup: this.#up,
      pointercancel: () => (this.#press = this.#pointer = null),
      pointerleave: () => (this.#pointer = null),
    };
    for (const [type, handler] of Object.entries(handlers)) {
      this.element.addEventListener(type, (event) => {
        if (!event.isPrimary) return;
        handler.call(this, event);
        if (type !== "pointerdown") changed(); // what was hit must still be there for the touchstart that follows
      });
    }
    // Or Chromium takes a quick drag for a fling, and swallows the next tap to stop it.
    this.element.addEventListener("touchstart", (event) => event.preventDefault(), { passive: false });
    addEventListener("keydown", (event) => {
      if (!this.element.isConnected || event.target.closest?.("input, select, pre") || !this.#key(event)) return;
      event.preventDefault();
      changed();
    });
    new ResizeObserver(() => this.draft && this.draw()).observe(this.element);
  }

  draw() {
    const [{ tool, sketch }, pointer, press] = [this.draft, this.#pointer, this.#press];
    const start = sketch[0] ?? (press?.dragged ? press.point : null);
    let ahead = { points: [] };
    if (tool && start && pointer && (!KINDS[tool].polygon || !sketch.length)) ahead = { points: this.#between(start, pointer), closed: true };
    else if (tool && start) ahead = { points: pointer ? [...sketch, pointer] : sketch };
    drawOverlay(this.element, this.draft, ahead);
  }

  #between(start, end) {
    return this.draft.tool === "line" ? [start, end] : rectangle(start, end);
  }

  #pointOf({ clientX, clientY }) {
    const { left, top, width, height } = this.element.getBoundingClientRect();
    return [rounded((clientX - left) / width), rounded((clientY - top) / height)];
  }

  #near(a, b, { pointerType }, slacks = 1) {
    const { width, height } = this.element.getBoundingClientRect();
    return Math.hypot((a[0] - b[0]) * width, (a[1] - b[1]) * height) < slacks * (SLACK_PX[pointerType] ?? SLACK_PX.other);
  }

  #down(event) {
    if (event.button !== 0) return;
    getSelection().removeAllRanges(); // or the browser may drag the selected text instead
    this.element.focus({ preventScroll: true });
    this.element.setPointerCapture(event.pointerId); // what was hit is about to be drawn anew
    const [{ draft }, point] = [this, this.#pointOf(event)];
    const { shape, corner, split } = event.target.closest("[data-shape], [data-corner], [data-split]")?.dataset ?? {};
    this.#press = { point, dragged: false };
    if (draft.tool) return;
    if (split) {
      const { points } = draft.selected;
      draft.reshape(draft.selected, [...points.slice(0, split), point, ...points.slice(split)]);
      this.#press.remembered = true;
    }
    if (split ?? corner) draft.corner = Number(split ?? corner);
    else draft.select(draft.shapes[shape] ?? null);
    this.#press.points = draft.selected?.points;
  }

  #move(event) {
    const [{ draft }, press, point] = [this, this.#press, (this.#pointer = this.#pointOf(event))];
    if (!press || !(press.dragged ||= !this.#near(point, press.point, event)) || !draft.selected) return;
    if (!press.remembered) draft.remember();
    press.remembered = true;
    draft.selected.points = this.#shifted(press.points, point[0] - press.point[0], point[1] - press.point[1]);
  }

  #shifted(points, right, down) {
    const { selected, corner } = this.draft;
    if (corner === null) return moved(points, right, down);
    return withCorner(selected.kind, points, corner, moved([points[corner]], right, down)[0]);
  }

  #up(event) {
    const [{ draft }, press, point] = [this, this.#press, this.#pointOf(event)];
    const { tool, sketch } = draft;
    this.#press = null;
    if (!press || !tool) return;
    const again = sketch.length > 0 && [sketch[0], sketch.at(-1)].some((placed) => this.#near(point, placed, event, 2));
    if (!sketch.length && press.dragged) draft.add(this.#between(press.point, point));
    else if (again && draft.canFinish) draft.add(sketch);
    else if (again) return;
    else if (sketch.length && !KINDS[tool].polygon) draft.add(this.#between(sketch[0], point));
    else sketch.push(point);
  }

  /** Whether the key did something. */
  #key({ key, ctrlKey, metaKey, shiftKey }) {
    const { draft } = this;
    if (key === "Escape") draft.select(null);
    else if (key === "Enter" && draft.canFinish) draft.add(draft.sketch);
    else if (key === "z" && (ctrlKey || metaKey)) draft.undo();
    else if (!draft.selected) return false;
    else if (key in ARROWS) {
      const step = ARROWS[key].map((sign) => sign * NUDGE * (shiftKey ? 10 : 1));
      draft.reshape(draft.selected, this.#shifted(draft.selected.points, ...step));
    } else if (key !== "Delete" && key !== "Backspace") return false;
    else if (draft.canRemoveCorner) draft.removeCorner();
    else draft.remove(draft.selected);
    return true;
  }
}
