// The link to the service: requests, and the clock by which their answers age.

const TIMEOUT_S = 10;
const clock = { seconds: 0, steady: performance.now(), wall: Date.now() };

/** Seconds. The steady clock stops while a laptop sleeps, and the wall clock can be set back; this does neither. */
export function now() {
  const [steady, wall] = [performance.now(), Date.now()];
  const slept = wall - clock.wall > steady - clock.steady + 1000;
  const seconds = clock.seconds + (slept ? wall - clock.wall : steady - clock.steady) / 1000;
  return Object.assign(clock, { seconds, steady, wall }).seconds;
}

export const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));

export function address(path, query = {}) {
  // Built from the origin, since fetch refuses an address that was opened with a login in it.
  const url = new URL(path, location.origin + location.pathname);
  url.search = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  return url.href;
}

/** An error has a `status` if the service answered, and then the service's own message. */
export async function get(path, query, timeoutS = TIMEOUT_S) {
  const options = { signal: AbortSignal.timeout(1000 * timeoutS), headers: { "X-Requested-With": "page" } };
  const response = await fetch(address(path, query), options);
  if (!response.ok) throw Object.assign(new Error(await response.text()), { status: response.status });
  return response;
}

export const getJson = async (path, query) => (await get(path, query)).json();

/**
 * Keeps asking while `query()` gives parameters, and less often where answers are slow.
 * Gives a function that asks again at once, and drops any answer to the earlier question.
 */
export function poll(path, everyS, query, show, fail) {
  let newest = 0;
  async function run() {
    for (const mine = ++newest; mine === newest; ) {
      const [startS, asked] = [now(), !document.hidden && query()];
      if (asked) {
        await getJson(path, asked).then(
          (answer) => mine === newest && show(answer),
          (error) => mine === newest && fail(error),
        );
      }
      await pause(Math.min(Math.max(everyS, 8 * (now() - startS)), 5 * everyS));
    }
  }
  return run;
}
