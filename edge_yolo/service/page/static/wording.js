// Figures and times as people read them.

export const figure = (count) => count.toLocaleString();

export const plural = (count, noun) => `${figure(count)} ${noun}${count === 1 ? "" : "s"}`;

export function lasting(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.floor(seconds / size)}\u00a0${unit}`;
}

const dated = (parts) => (unixTime) => new Date(1000 * unixTime).toLocaleString([], { hourCycle: "h23", ...parts });

export const hourOf = dated({ hour: "2-digit", minute: "2-digit" });
export const timeOf = dated({ hour: "2-digit", minute: "2-digit", second: "2-digit" });
export const dayOf = dated({ day: "numeric", month: "short" });
