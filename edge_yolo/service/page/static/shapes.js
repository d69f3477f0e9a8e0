// Zones, lines, the region and ignored areas as one kind of thing: { kind, points, name, rest }.
// Points are fractions of the picture. A region's are its four corners; `rest` are the keys that the page leaves alone.

export const KINDS = {
  zone: { title: "Zone", polygon: true, named: true },
  line: { title: "Line", named: true },
  roi: { title: "Region" },
  ignore: { title: "Ignored area", polygon: true },
};

export const rounded = (fraction) => Math.round(1000 * Math.min(Math.max(fraction, 0), 1)) / 1000;

export const rectangle = ([left, top], [right, bottom]) => [[left, top], [right, top], [right, bottom], [left, bottom]];

export function bounds(points) {
  const [xs, ys] = [0, 1].map((axis) => points.map((point) => point[axis]));
  return [Math.min(...xs), Math.min(...ys), Math.max(...xs), Math.max(...ys)];
}

export const edges = (points) => points.map((point, at) => [point, points[(at + 1) % points.length]]);

export function fromLayout({ zones, lines, roi, ignore }) {
  return [
    ...(String(roi) !== "0,0,1,1" ? [{ kind: "roi", points: rectangle(roi.slice(0, 2), roi.slice(2)) }] : []),
    ...ignore.map((points) => ({ kind: "ignore", points })),
    ...zones.map(({ name, polygon, ...rest }) => ({ kind: "zone", name, points: polygon, rest })),
    ...lines.map(({ name, from, to, ...rest }) => ({ kind: "line", name, points: [from, to], rest })),
  ];
}

export function newShape(kind, points, others) {
  if (!KINDS[kind].named) return { kind, points };
  let number = 1;
  while (others.some((other) => other.name === `${kind} ${number}`)) number++;
  return { kind, points, name: `${kind} ${number}`, rest: {} };
}

/** As far as it can go without leaving the picture. */
export function moved(points, right, down) {
  const [left, top, far, low] = bounds(points);
  const [x, y] = [Math.min(Math.max(right, -left), 1 - far), Math.min(Math.max(down, -top), 1 - low)];
  return points.map((point) => [rounded(point[0] + x), rounded(point[1] + y)]);
}

export function withCorner(kind, points, corner, point) {
  if (kind !== "roi") return points.map((earlier, at) => (at === corner ? point : earlier));
  const corners = rectangle(point, points[(corner + 2) % 4]);
  return corners.map((_, at) => corners[(at - corner + 4) % 4]);
}

const turn = (a, b, c) => (b[0] - a[0]) * (c[1] - a[1]) - (b[1] - a[1]) * (c[0] - a[0]);
const area = (points) => Math.abs(edges(points).reduce((total, [a, b]) => total + turn([0, 0], a, b), 0)) / 2;

/** Why the pipeline file would refuse this shape, if it would. */
export function problem(shape, all) {
  const { kind, name, points } = shape;
  if (name?.trim() === "") return "Give it a name.";
  if (name && /[\p{C}\p{Z}]/u.test(name.replace(/[ \u00a0\u3000\u200c\u200d]/g, ""))) return "A name must be printable text.";
  if (name && all.some((other) => other !== shape && other.kind === kind && other.name === name)) {
    return `Another ${kind} has this name.`;
  }
  if (kind === "line") return String(points[0]) === String(points[1]) ? "Its ends are at the same point." : null;
  return area(points) < 1e-9 ? "It has no area. Move a corner." : null;
}
