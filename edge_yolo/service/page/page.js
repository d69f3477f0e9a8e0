// Names and labels are users' text: they reach the page only through textContent.
"use strict";

const STATUS_MS = 1000;
const PICTURE_MS = 70;
const cards = [];
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function get(path) {
  // Built from the origin, since fetch refuses an address that was opened with a login in it.
  const address = new URL(path, location.origin + location.pathname);
  const response = await fetch(address, { signal: AbortSignal.timeout(5000) });
  if (!response.ok) throw new Error(response.statusText);
  return response;
}

function chip(name, value, kind = "") {
  const item = Object.assign(document.createElement("li"), { textContent: name, className: kind });
  item.append(Object.assign(document.createElement("b"), { textContent: value }));
  return item;
}

function setPill(pill, state, text) {
  pill.dataset.state = state;
  pill.textContent = text;
}

function lasting(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit}`;
}

// One request at a time, so a slow link gets fewer pictures and never old ones. A hidden tab asks for none.
async function followPictures(card, number) {
  const image = card.querySelector("img");
  while (card.isConnected) {
    const wanted = card.dataset.state === "up" || (card.dataset.state === "ended" && !image.src);
    const paced = pause(Math.max(PICTURE_MS, 1000 / Math.max(Number(card.dataset.fps), 2)));
    try {
      if (wanted && !document.hidden) {
        const picture = await (await get(`cameras/${number}.jpg`)).blob();
        const earlier = image.src;
        image.src = URL.createObjectURL(picture);
        URL.revokeObjectURL(earlier);
        await image.decode();
      }
    } catch {
      await pause(STATUS_MS);
    }
    await paced;
  }
}

function addCard(number) {
  const card = document.getElementById("card").content.firstElementChild.cloneNode(true);
  document.getElementById("cameras").append(card);
  queueMicrotask(() => followPictures(card, number));
  return card;
}

function showCamera(camera, number) {
  const card = (cards[number] ??= addCard(number));
  const texts = {
    ".name": camera.name,
    ".notice strong": camera.state === "down" ? "No signal" : "Connecting",
    ".notice span": camera.reason,
    ".fps": camera.fps.toFixed(1),
    ".latency": camera.latency_ms?.toFixed(0) ?? "\u2013",
    ".dropped": camera.dropped.toLocaleString(),
    ".reconnects": camera.reconnects.toLocaleString(),
    ".path": [camera.size, camera.path].filter(Boolean).join(" \u00b7 "),
  };
  for (const [selector, text] of Object.entries(texts)) card.querySelector(selector).textContent = text;
  Object.assign(card.dataset, { state: camera.state, fps: camera.fps });
  card.querySelector("img").alt = `What ${camera.name} sees`;
  setPill(card.querySelector(".state"), camera.state, camera.state === "up" ? "live" : camera.state);
  card.querySelector(".counts").replaceChildren(
    ...Object.entries(camera.zones).map(([name, count]) => chip(name, count, "area")),
    ...Object.entries(camera.lines).map(([name, totals]) => chip(name, `${totals.in} in, ${totals.out} out`, "area")),
    ...camera.objects.map(([label, count]) => chip(label, count)),
  );
}

function show(status) {
  const total = status.cameras.length;
  const up = status.cameras.filter((camera) => camera.state === "up").length;
  document.title = `${status.device} \u00b7 edge-yolo`;
  document.getElementById("device").textContent = status.device;
  document.getElementById("about").textContent =
    [status.model, status.backend, `running for ${lasting(status.uptime_s)}`].join(" \u00b7 ");
  const count = status.faults.length;
  const verdict = status.ok ? "" : `, ${count} ${count === 1 ? "fault" : "faults"}`;
  setPill(document.getElementById("summary"), status.ok ? "up" : "down", `${up} of ${total} live${verdict}`);
  document.getElementById("faults").replaceChildren(
    ...status.faults.map((fault) => chip(`${fault.name}: ${fault.cause}`, `for ${lasting(fault.for_s)}`, "failing")),
  );
  for (const card of cards.splice(total)) card.remove();
  status.cameras.forEach(showCamera);
  document.getElementById("sinks").replaceChildren(...status.sinks.map((sink) => {
    const text = !sink.working ? "failing" : sink.dropped ? `${sink.dropped.toLocaleString()} skipped` : "ok";
    return chip(sink.name, text, sink.working ? "" : "failing");
  }));
}

async function followStatus() {
  for (;;) {
    try {
      show(await (await get("status")).json());
      document.body.classList.remove("unreachable");
    } catch {
      document.body.classList.add("unreachable");
      setPill(document.getElementById("summary"), "down", "board unreachable");
    }
    await pause(STATUS_MS);
  }
}

followStatus();
