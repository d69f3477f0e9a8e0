// Shapes as a camera's keys in the pipeline file.

import { bounds } from "./shapes.js";

const PLAIN = /^(?!(y|n|yes|no|on|off|true|false|null)$)[a-z]\w*([ -]\w+)*$/i;

function value(given) {
  if (Array.isArray(given)) return `[${given.map(value).join(", ")}]`;
  if (typeof given !== "string" || PLAIN.test(given)) return String(given);
  // A JSON string is a YAML string. The file reads ${NAME} as a variable, and $${ as the two signs themselves.
  return JSON.stringify(given.replaceAll("${", () => "$${"));
}

function entry(keys, rest) {
  const isDefault = ([key, given]) => given === null || (key === "min_s" && given === 0);
  return Object.entries({ ...keys, ...rest })
    .filter((pair) => !isDefault(pair))
    .map(([key, given], at) => `${at ? "   " : "  -"} ${key}: ${value(given)}`);
}

export function toYaml(shapes, indent = 0) {
  const all = (kind) => shapes.filter((shape) => shape.kind === kind);
  const list = (key, lines) => (lines.length ? [`${key}:`, ...lines] : []);
  const lines = [
    ...list("zones", all("zone").flatMap(({ name, points, rest }) => entry({ name, polygon: points }, rest))),
    ...list("lines", all("line").flatMap(({ name, points: [from, to], rest }) => entry({ name, from, to }, rest))),
    ...all("roi").map(({ points }) => `roi: ${value(bounds(points))}`),
    ...list("ignore", all("ignore").map(({ points }) => `  - ${value(points)}`)),
  ];
  return lines.map((line) => `${" ".repeat(indent)}${line}\n`).join("");
}
