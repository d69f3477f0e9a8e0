// Making and updating elements. Users' names reach the page only as text nodes, never as markup.

export const $ = (selector, within = document) => within.querySelector(selector);

export const fromTemplate = (id) => $(`template#${id}`).content.firstElementChild.cloneNode(true);

/** `tag` may carry classes, as in "li.chip". */
export function element(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const made = document.createElement(name);
  made.classList.add(...classes);
  made.append(...children);
  return made;
}

/** A user's name, set apart so that a right-to-left one does not reorder the words around it. */
export const named = (name) => element("bdi", name);

export function button(text, onclick, label = text) {
  return Object.assign(element("button", text), { onclick, ariaLabel: label });
}

/** Leaves what has not changed alone, so that it can be selected and copied. */
export function fill(parent, ...children) {
  const wanted = parent.cloneNode(false);
  wanted.append(...children);
  if (!wanted.isEqualNode(parent)) parent.replaceChildren(...wanted.childNodes);
}

/** Puts exactly these elements in `parent`, and moves as few as it can, since a move takes away the focus. */
export function arrange(parent, children) {
  for (const child of [...parent.children]) if (!children.includes(child)) child.remove();
  children.forEach((child, at) => parent.children[at] === child || parent.insertBefore(child, parent.children[at]));
}

export function setPill(pill, tone, text) {
  pill.dataset.tone = tone;
  fill(pill, text);
}
