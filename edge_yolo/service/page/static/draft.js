// One camera's shapes while they are edited, with what is selected and what can be undone.

import { KINDS, fromLayout, newShape } from "./shapes.js";
import { toYaml } from "./yaml.js";

export class Draft {
  shapes = [];
  running = []; // the service's own
  selected = null;
  corner = null;
  tool = null; // the kind that is being drawn
  sketch = []; // its points so far
  #earlier = [];

  get changed() {
    return toYaml(this.shapes) !== toYaml(this.running);
  }

  get canUndo() {
    return this.sketch.length > 0 || this.#earlier.length > 0;
  }

  get canRemoveCorner() {
    return this.corner !== null && KINDS[this.selected.kind].polygon && this.selected.points.length > 3;
  }

  get canFinish() {
    return this.sketch.length >= 3;
  }

  /** Follows the service, unless that would lose an edit. */
  learn(layout) {
    const untouched = !this.changed;
    [this.running, this.anchor] = [fromLayout(layout), layout.anchor];
    if (untouched && this.changed) this.#become(this.running);
  }

  /** Call it before each change. */
  remember() {
    this.#earlier.push(structuredClone(this.shapes));
  }

  undo() {
    if (!this.sketch.pop() && this.#earlier.length) this.#become(this.#earlier.pop());
  }

  revert() {
    this.remember();
    this.#become(this.running);
  }

  select(shape, corner = null) {
    Object.assign(this, { selected: shape, corner, tool: null, sketch: [] });
  }

  take(tool) {
    this.select(null);
    this.tool = tool;
  }

  /** A camera has one region, so a new one replaces the old. */
  add(points) {
    this.remember();
    const shape = newShape(this.tool, points, this.shapes);
    this.shapes = [...this.shapes.filter(({ kind }) => kind !== "roi" || this.tool !== "roi"), shape];
    this.select(shape);
  }

  remove(shape) {
    this.remember();
    this.shapes = this.shapes.filter((other) => other !== shape);
    this.select(null);
  }

  reshape(shape, points) {
    this.remember();
    shape.points = points;
  }

  removeCorner() {
    this.reshape(this.selected, this.selected.points.filter((_, at) => at !== this.corner));
    this.corner = null;
  }

  #become(shapes) {
    this.shapes = structuredClone(shapes);
    this.select(null);
  }
}
