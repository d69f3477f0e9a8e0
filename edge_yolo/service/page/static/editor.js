// The editor's tools, its list of shapes and its YAML. It only reads from the service.

import { $, arrange, button, element, fill, fromTemplate, setPill } from "./dom.js";
import { Draft } from "./draft.js";
import { Surface } from "./gestures.js";
import { getJson } from "./link.js";
import { KINDS, problem } from "./shapes.js";
import { toYaml } from "./yaml.js";

const POLYGON_HINT = "Tap each corner and then the first again, or drag out a box.";
const HINTS = {
  zone: POLYGON_HINT,
  ignore: POLYGON_HINT,
  line: "Drag from one end to the other.",
  roi: "Drag a box around the part that the network is to see.",
};
const ANCHORS = { bottom: "the middle of its box's lower edge", centre: "the centre of its box" };

const drafts = new Map(); // by camera, so that an edit outlasts a look at the others
const rows = new WeakMap(); // by shape
const tools = fromTemplate("tools");
const surface = new Surface(show);
let open = null;
let learned = null; // the camera and the pipeline's revision that were last asked about

/** A handler that changes the draft, and shows the outcome. */
const editing = (change) => (event) => {
  change(surface.draft, event);
  show();
};

function newRow(shape) {
  const { title, named } = KINDS[shape.kind];
  const name = named ? element("input") : button(title, editing((draft) => draft.select(shape)));
  name.className = "name";
  if (named) {
    Object.assign(name, { value: shape.name, dir: "auto", ariaLabel: `${title} name`, spellcheck: false });
    name.onfocus = editing((draft) => draft.select(shape));
    name.oninput = editing(() => (shape.name = name.value));
  }
  const flip = button("Flip", editing((draft) => draft.reshape(shape, [...shape.points].reverse())), "Swap in and out");
  const remove = button("\u00d7", editing((draft) => draft.remove(shape)), "Remove");
  return element(`li.${shape.kind}`, element("i"), name, shape.kind === "line" ? flip : "", remove, element("p.problem"));
}

function showShapes({ shapes, selected }) {
  for (const shape of shapes) {
    if (!rows.has(shape)) rows.set(shape, newRow(shape));
    rows.get(shape).classList.toggle("selected", shape === selected);
    fill($(".problem", rows.get(shape)), problem(shape, shapes) ?? "");
  }
  arrange($("#shapes"), shapes.map((shape) => rows.get(shape)));
  $("#no-shapes").hidden = shapes.length > 0;
}

function showYaml({ shapes, changed }) {
  const [text, area] = [toYaml(shapes, Number($("#indent").value)), $("#yaml")];
  const broken = shapes.some((shape) => problem(shape, shapes));
  if (area.textContent !== text) fill($("#copy"), "Copy");
  fill(area, text);
  $("#copy").disabled = broken || !text;
  if (broken) setPill($("#applied"), "bad", "A shape needs mending");
  else if (changed) setPill($("#applied"), "wait", "Not in the running pipeline yet");
  else setPill($("#applied"), "good", "Same as the running pipeline");
}

function show() {
  const { draft } = surface;
  surface.draw();
  showShapes(draft);
  showYaml(draft);
  for (const tool of tools.querySelectorAll("[data-kind]")) tool.ariaPressed = tool.dataset.kind === draft.tool;
  const idle = draft.selected ? "Drag the shape or one of its dots." : "Choose what to draw, or tap a shape.";
  fill($(".hint", tools), HINTS[draft.tool] ?? idle);
  $(".finish", tools).hidden = !draft.canFinish;
  $(".remove-corner", tools).hidden = !draft.canRemoveCorner;
  $("#undo").disabled = !draft.canUndo;
  $("#revert").disabled = !draft.changed;
  fill($("#anchor"), `An object counts by ${ANCHORS[draft.anchor]}.`);
}

/** Opens the editor on a card, or with null closes it. The tools wait for the shapes that are configured. */
export async function edit(card, revision) {
  if (card !== open) {
    open?.element.classList.remove("editing");
    tools.remove();
    surface.element.remove();
    [open, learned, $("#editor").hidden] = [card, null, true];
  }
  if (!card || learned === revision) return;
  learned = revision;
  const { name } = card.picture;
  const layout = await getJson("layout", { camera: name }).catch(() => (learned = null));
  if (!layout || card !== open) return;
  if (!drafts.has(name)) drafts.set(name, new Draft());
  surface.draft = drafts.get(name);
  surface.draft.learn(layout);
  if (!tools.isConnected) {
    $(".stage", card.element).after(tools);
    $(".frame", card.element).append(surface.element);
    card.element.classList.add("editing");
    $("#editor").hidden = false;
  }
  show();
}

for (const tool of tools.querySelectorAll("[data-kind]")) {
  tool.classList.add(tool.dataset.kind);
  tool.prepend(element("i"));
  tool.onclick = editing((draft) => draft.take(draft.tool === tool.dataset.kind ? null : tool.dataset.kind));
}
$(".finish", tools).onclick = editing((draft) => draft.add(draft.sketch));
$(".remove-corner", tools).onclick = editing((draft) => draft.removeCorner());
$("#undo").onclick = editing((draft) => draft.undo());
$("#revert").onclick = editing((draft) => draft.revert());
$("#indent").onchange = show;
$("#copy").onclick = () => {
  getSelection().selectAllChildren($("#yaml")); // navigator.clipboard is missing over plain HTTP
  fill($("#copy"), document.execCommand("copy") ? "Copied" : "Selected");
};
