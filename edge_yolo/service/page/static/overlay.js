// A draft's shapes and handles, drawn over the picture. `data-` attributes tell the gestures what was hit.

import { KINDS, edges, rectangle } from "./shapes.js";

const LAYERS = ["roi", "ignore", "zone", "line"];
const ARROW_PX = 30;
const SHORTEST_SPLIT_PX = 56; // a shorter edge has no room for a handle of its own

export function svg(tag, attributes = {}, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const middle = ([a, b]) => [(a[0] + b[0]) / 2, (a[1] + b[1]) / 2];
const length = ([a, b]) => Math.hypot(b[0] - a[0], b[1] - a[1]);

function handle(kind, [cx, cy], data) {
  return svg("g", { class: kind, ...data }, svg("circle", { class: "reach", cx, cy }), svg("circle", { class: "dot", cx, cy }));
}

/** It points the way that counts as in: downwards, on a line drawn from left to right. */
function arrow(ends) {
  const [[x, y], angle] = [middle(ends), Math.atan2(ends[1][1] - ends[0][1], ends[1][0] - ends[0][0])];
  const transform = `translate(${x} ${y}) rotate(${(180 * angle) / Math.PI})`;
  const [textX, textY] = [x - (ARROW_PX + 13) * Math.sin(angle), y + (ARROW_PX + 13) * Math.cos(angle)];
  return [
    svg("path", { class: "edge", d: `M0 0V${ARROW_PX}m-7 -8l7 8l7 -8`, transform }),
    svg("text", { class: "way", x: textX, y: textY + 4 }, "in"),
  ];
}

function label(text, points, [width, height]) {
  const [x, y] = points.reduce((best, point) => (point[0] + point[1] < best[0] + best[1] ? point : best));
  const atRight = x > 0.8 * width;
  const place = { x: x + (atRight ? -12 : 12), y: Math.min(y + 21, height - 8) };
  return svg("text", { ...place, "text-anchor": atRight ? "end" : "start" }, text);
}

function outline(kind, points, size, closed) {
  const tag = closed && kind !== "line" ? "polygon" : "polyline";
  const parts = [svg(tag, { class: "reach", points }), svg(tag, { class: "edge", points })];
  if (kind === "line" && points.length > 1) parts.push(...arrow(points));
  if (kind === "roi") parts.unshift(svg("path", { class: "outside", d: `M${rectangle([0, 0], size)}ZM${points}Z` }));
  return parts;
}

function handles({ kind }, points, corner) {
  const splits = (KINDS[kind].polygon ? edges(points) : []).flatMap((edge, at) =>
    length(edge) < SHORTEST_SPLIT_PX ? [] : handle("split", middle(edge), { "data-split": at + 1 }),
  );
  const corners = points.map((point, at) => handle(at === corner ? "corner chosen" : "corner", point, { "data-corner": at }));
  return svg("g", { class: kind }, ...splits, ...corners);
}

/** `sketch` is the shape that is being drawn, as far as the pointer. */
export function drawOverlay(surface, draft, sketch) {
  const { width, height } = surface.getBoundingClientRect();
  const size = [width, height];
  const inPixels = (points) => points.map(([x, y]) => [x * width, y * height]);
  const layered = [...draft.shapes].sort((a, b) => LAYERS.indexOf(a.kind) - LAYERS.indexOf(b.kind));
  const parts = layered.map((shape) => {
    const [points, { kind }] = [inPixels(shape.points), shape];
    const attributes = { class: shape === draft.selected ? `${kind} selected` : kind, "data-shape": draft.shapes.indexOf(shape) };
    return svg("g", attributes, ...outline(kind, points, size, true), label(shape.name ?? KINDS[kind].title, points, size));
  });
  if (draft.selected) parts.push(handles(draft.selected, inPixels(draft.selected.points), draft.corner));
  if (sketch.points.length) {
    const placed = inPixels(draft.sketch).map((point) => handle("corner", point));
    parts.push(svg("g", { class: draft.tool }, ...outline(draft.tool, inPixels(sketch.points), size, sketch.closed), ...placed));
  }
  surface.classList.toggle("drawing", draft.tool !== null);
  surface.replaceChildren(...parts);
}
