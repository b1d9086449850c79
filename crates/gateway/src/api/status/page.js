// Whatever comes from the service enters the page as text, never as markup.

/**
 * @typedef {{name: string, rank: number, model: ?string, state: string, health: string, health_error: ?string,
 *   last_seq: ?number, blocks: number, block_size: ?number, offloaded_blocks: number, capacity_tokens: ?number,
 *   error: ?string, caveats: Record<string, string>, load: {leases: number, other_requests: number}}} Stream
 * @typedef {{code: string, severity: string, fix: string, workers: string[],
 *   examples: {worker: ?string, since: ?string, cause: string}[]}} Problem
 * @typedef {{time: number, routed: number, routed_predicted: number, compared: number, predicted: number,
 *   delivered: number}} Sample
 * @typedef {{priority: number, tenant: string, reason: string, requests: number, longest_wait_seconds: number}} Flow
 * @typedef {{model: string, saturation: number, is_thrashing: boolean, live_sessions: number, live_tokens: number,
 *   capacity_tokens: ?number, waiting: Flow[]}} Queue
 * @typedef {{version: string, not_ready: ?string, index_bytes: number, index_limit_bytes: number, other_replicas: number,
 *   dependencies: Record<string, ?string>, workers: Stream[], problems: Problem[], history: Sample[],
 *   recent: {prompt_tokens: number, chosen_tokens: number, delivered_tokens: number}, queues: Queue[]}} Status
 * @typedef {{time: number, predicted: ?number, delivered: ?number}} Point
 * @typedef {{prompt_tokens: number, fallback?: {message: string}, likely?: unknown[], no_worker_scored?: boolean,
 *   scores: {worker: string, rank: number, cached_tokens: number, state: string}[]}} Scores
 */

const REFRESH_MS = 2000;
const ANSWER_TIMEOUT_MS = 10_000;
const RECENT_MS = 60_000;
const MAX_STREAMS = 200;
const MAX_PROBLEMS = 20;
const MAX_NAMES = 5;
const MAX_FLOWS = 20;
const MAX_POINTS = 60;
const MAX_TOKEN_ID = 2 ** 32 - 1;
/** @type {Record<string, {tone: string, one: string, several: string}>} */
const SEVERITIES = {
  outage: { tone: "bad", one: "outage", several: "outages" },
  degraded: { tone: "warn", one: "problem", several: "problems" },
  advice: { tone: "faint", one: "piece of advice", several: "pieces of advice" },
};
/** @type {Record<string, string>} */
const TONES = { exact: "good", healthy: "good", idle: "faint", down: "bad", ejected: "bad", unhealthy: "bad" };
/** @type {Record<string, string>} */
const REASONS = {
  prefill: "Their workers have a full step of prefill waiting.",
  room: "They would evict sessions that are about to return.",
};

/** @type {Stream[]} */
let streams = [];
/** @type {Problem[]} */
let problems = [];
/** @type {Point[]} */
let points = [];
/** @type {?number} */
let chosenTime = null;
let answeredAt = 0;

/**
 * @template {Element} T
 * @param {string} id
 * @param {new () => T} kind
 */
function find(id, kind) {
  const found = document.getElementById(id);
  if (!(found instanceof kind)) throw new Error(`the page has no ${id}`);
  return found;
}

/** @type {(id: string, ...content: (Node | string)[]) => void} */
const fill = (id, ...content) => {
  const [target, fresh] = [find(id, Element), document.createElement("div")];
  fresh.append(...content);
  // Replacing what has not changed would undo the reader's selection.
  if (fresh.innerHTML !== target.innerHTML) target.replaceChildren(...fresh.childNodes);
};

/** @type {(tag: string, className: string, ...content: (Node | string)[]) => HTMLElement} */
const make = (tag, className, ...content) => {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...content);
  return element;
};

/** @type {(tag: string, attributes: Record<string, string | number>, text?: string) => Element} */
const draw = (tag, attributes, text = "") => {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.append(text);
  return element;
};

/** @type {(number: number) => string} */
const count = (number) => number.toLocaleString("en");
/** @type {(part: number, whole: number) => string} */
const percent = (part, whole) => (whole > 0 ? `${((100 * part) / whole).toFixed(1)}%` : "–");
/** @type {(value: number, max: number) => HTMLElement} */
const bar = (value, max) =>
  make("td", "", Object.assign(make("meter", ""), { max, value }), percent(Math.min(value, max), max));
/** @type {(number: number, one: string, several: string) => string} */
const counted = (number, one, several) => `${count(number)} ${number === 1 ? one : several}`;
/** @type {(words: string) => string} */
const sentence = (words) => `${words.replace(/^[a-z](?=[a-z']* )/, (first) => first.toUpperCase())}.`;
/** @type {(time: number) => string} */
const clock = (time) => {
  const date = new Date(time);
  return date.toDateString() === new Date().toDateString() ? date.toLocaleTimeString() : date.toLocaleString();
};
/** @type {(some: Stream[]) => Set<string>} */
const namesOf = (some) => new Set(some.map((stream) => stream.name));
/** @type {(stream: Stream) => boolean} */
const isKnown = (stream) => ["exact", "partial", "idle"].includes(stream.state);
/** @type {(word: string) => HTMLElement} */
const toned = (word) => make("td", TONES[word] ?? "warn", word);
/** @type {(stream: Stream) => number} */
const cachedTokens = (stream) => stream.blocks * (stream.block_size ?? 0);
/** @type {(measure: (stream: Stream) => number) => number} */
const total = (measure) => streams.reduce((sum, stream) => sum + measure(stream), 0);
/** @type {(error: unknown) => string} */
const wordsOf = (error) => (error instanceof Error ? error.message : String(error));

class Unauthorized extends Error {}

/** @type {(route: string, options: RequestInit) => Promise<any>} */
const call = async (route, options) => {
  const token = sessionStorage.getItem("kvatlas-token");
  /** @type {HeadersInit} */
  const headers = token ? { authorization: `Bearer ${token}` } : {};
  // Relative, so that the page also works behind a path prefix.
  const response = await fetch(route, { ...options, headers, signal: AbortSignal.timeout(ANSWER_TIMEOUT_MS) }).catch(
    () => {
      throw new Error("The service does not answer.");
    },
  );
  if (response.status === 401) throw new Unauthorized(token ? "The service refuses that token." : "");
  const answer = await response.json().catch(() => null);
  if (response.ok && answer) return answer;
  const message = answer?.error?.message;
  throw new Error(
    message ? sentence(String(message)) : `The answer, with the status ${response.status}, is not kvatlas's.`,
  );
};

/** @param {Status} status */
function showStanding({ not_ready, problems }) {
  const summaries = Object.entries(SEVERITIES).flatMap(([severity, { tone, one, several }]) => {
    const number = problems.filter((it) => it.severity === severity).length;
    return number ? [make("span", tone, `${counted(number, one, several)}. `)] : [];
  });
  if (not_ready) summaries.unshift(make("span", "warn", `Not ready: ${not_ready}. `));
  fill("standing", ...(summaries.length ? summaries : [make("span", "good", "Ready, and nothing is wrong.")]));
}

/** @param {Status} status */
function showFigures(status) {
  const { recent, history } = status;
  const last = history.at(-1);
  const first = history.find((it) => last && it.time >= last.time - RECENT_MS);
  const routed =
    first && last ? percent(last.routed_predicted - first.routed_predicted, last.routed - first.routed) : "–";
  const [workers, ailing] = [namesOf(streams), namesOf(streams.filter((it) => it.health !== "healthy"))];
  const mebibytes = [status.index_bytes, status.index_limit_bytes].map((bytes) => count(Math.ceil(bytes / 2 ** 20)));
  const figures = {
    "Healthy workers": `${count(workers.size - ailing.size)} of ${count(workers.size)}`,
    "Exact streams": `${count(total((stream) => Number(stream.state === "exact")))} of ${count(streams.length)}`,
    "Cached tokens": count(total((stream) => (isKnown(stream) ? cachedTokens(stream) : 0))),
    "Recent predicted hits": recent.prompt_tokens ? percent(recent.chosen_tokens, recent.prompt_tokens) : routed,
    "Recent delivered hits": percent(recent.delivered_tokens, recent.prompt_tokens),
    "Index, MiB": mebibytes.join(" of "),
    ...("store" in status.dependencies && { "Other replicas": count(status.other_replicas) }),
  };
  const cards = Object.entries(figures).map(([name, value]) =>
    make("div", "", make("dt", "", name), make("dd", "", value)),
  );
  fill("figures", ...cards);
}

/** @param {Sample[]} history */
function takeHistory(history) {
  const stride = Math.ceil(history.length / MAX_POINTS);
  const samples = history.filter((_, at) => at === 0 || (history.length - 1 - at) % stride === 0);
  const isCompared = (samples.at(-1)?.compared ?? 0) > (samples[0]?.compared ?? 0);
  points = samples.map((sample, at) => {
    const before = samples[at - 1] ?? sample;
    /** @type {(part: keyof Sample, whole: keyof Sample) => ?number} */
    const share = (part, whole) =>
      sample[whole] > before[whole]
        ? Math.min((sample[part] - before[part]) / (sample[whole] - before[whole]), 1)
        : null;
    const predicted = isCompared ? share("predicted", "compared") : share("routed_predicted", "routed");
    return { time: sample.time, predicted, delivered: share("delivered", "compared") };
  });
  const untold = "No answer has told its cached_tokens. On vLLM that takes --enable-prompt-tokens-details.";
  const idle = "No request has been routed in this time.";
  fill("chart-note", isCompared ? "" : points.some((it) => it.predicted !== null) ? untold : idle);
}

/** The one nearest to the moment that the reader has chosen, or else the latest that has a value. */
function chosenPoint() {
  const time = chosenTime;
  if (time === null) return points.findLast((it) => it.predicted !== null) ?? points.at(-1);
  return points.toSorted((a, b) => Math.abs(a.time - time) - Math.abs(b.time - time))[0];
}

function showChart() {
  const [first, last, chosen] = [points[0], points.at(-1), chosenPoint()];
  if (!first || !last || !chosen) return;
  /** @type {(point: Point) => string} */
  const x = (point) => ((100 * (point.time - first.time)) / Math.max(last.time - first.time, 1)).toFixed(2);
  /** @type {(kind: "predicted" | "delivered") => Element} */
  const line = (kind) => {
    const steps = points.map((point, at) => {
      const [share, isJoined] = [point[kind], typeof points[at - 1]?.[kind] === "number"];
      return share === null ? "" : `${isJoined ? "L" : "M"}${x(point)} ${(100 - 100 * share).toFixed(2)}h0`;
    });
    return draw("path", { class: kind, d: steps.join("") });
  };
  // Only the lines are stretched to the chart's width, so that the labels keep their size.
  const lines = draw("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" });
  lines.append(
    draw("path", { class: "rule", d: "M0 0h100M0 50h100M0 100h100" }),
    draw("path", { class: "cursor", d: `M${x(chosen)} 0v100` }),
    line("predicted"),
    line("delivered"),
  );
  fill(
    "chart",
    ...[0, 50, 100].map((share) =>
      draw("text", { x: -6, y: `${100 - share}%`, dy: 4, "text-anchor": "end" }, `${share}%`),
    ),
    draw("text", { y: "100%", dy: 18 }, clock(first.time)),
    draw("text", { x: "100%", y: "100%", dy: 18, "text-anchor": "end" }, clock(last.time)),
    lines,
  );
  /** @type {(kind: "predicted" | "delivered") => HTMLElement} */
  const value = (kind) => make("span", kind, `${kind} ${chosen[kind] === null ? "–" : percent(chosen[kind], 1)}`);
  fill("chart-values", value("predicted"), " ", value("delivered"), ` at ${clock(chosen.time)}`);
}

/** @param {?number} time */
function chooseTime(time) {
  chosenTime = time;
  showChart();
}

/** @param {Queue[]} queues */
function showQueues(queues) {
  const summaries = queues.map(({ model, saturation, is_thrashing, live_sessions, live_tokens, capacity_tokens }) => {
    const room = capacity_tokens === null ? "No cache has been full yet" : `The caches hold ${count(capacity_tokens)}`;
    return make(
      "li",
      "",
      make("span", "name", model),
      " is ",
      make("strong", saturation >= 1 ? "warn" : "", `${Math.round(100 * saturation)}% saturated`),
      `. Live sessions: ${count(live_sessions)}, with ${count(live_tokens)} tokens. ${room}. `,
      make("span", "warn", is_thrashing ? "Sessions lose their caches before they return." : ""),
    );
  });
  fill("saturation", ...summaries);
  const flows = queues.flatMap(({ model, waiting }) => waiting.map((flow) => ({ model, ...flow })));
  const rows = flows.slice(0, MAX_FLOWS).map((flow) => {
    const names = [flow.model, flow.tenant || "–"].map((name) => make("td", "name", name));
    const facts = [String(flow.priority), count(flow.requests), `${flow.longest_wait_seconds.toFixed(1)} s`];
    const reason = make("td", "name notes", REASONS[flow.reason] ?? flow.reason);
    return make("tr", "", ...names, ...facts.map((it) => make("td", "", it)), reason);
  });
  fill("waiting", ...rows);
  find("waiting-table", HTMLElement).hidden = rows.length === 0;
  const more = flows.length > rows.length ? `These are ${rows.length} of ${count(flows.length)} rows.` : "";
  fill("waiting-note", rows.length ? more : "No request is waiting.");
}

/** @param {Problem} problem */
function describeProblem({ code, severity, fix, workers, examples }) {
  const names = workers.slice(0, MAX_NAMES).flatMap((name, at) => [at ? ", " : "", make("span", "name", name)]);
  const among = workers.length > MAX_NAMES ? `${count(workers.length)} workers, among them ` : "";
  const causes = examples.map(({ worker, since, cause }) => {
    const whose =
      worker !== null && examples.length > 1 && workers.length > 1 ? [make("span", "name", worker), ": "] : [];
    return make("p", "", ...whose, sentence(since ? `since ${clock(Date.parse(since))}, ${cause}` : cause));
  });
  const subject = workers.length ? [` on ${among}`, ...names] : [];
  const title = make("strong", SEVERITIES[severity]?.tone ?? "warn", code);
  return make("li", "", title, ...subject, ` (${severity})`, ...causes, make("p", "faint", `Fix: ${fix}.`));
}

function showFindings() {
  const items = problems.slice(0, MAX_PROBLEMS).map(describeProblem);
  const more = problems.length - items.length;
  if (more > 0) items.push(make("li", "faint", `And ${count(more)} more, which kvatlas doctor lists.`));
  fill("findings", ...(items.length ? items : [make("li", "good", "None.")]));
}

function showStreams() {
  const wanted = find("filter", HTMLInputElement).value.toLowerCase();
  const matching = streams.filter((it) =>
    `${it.name} ${it.model} ${it.state} ${it.health}`.toLowerCase().includes(wanted),
  );
  // Problems come worst first, so a worker keeps the place of its worst.
  const places = new Map(
    problems.flatMap((it, at) => it.workers.map((name) => /** @type {const} */ ([name, at]))).reverse(),
  );
  /** @type {(stream: Stream) => number} */
  const ease = (it) => 2 * (places.get(it.name) ?? problems.length) + Number(isKnown(it) && it.health === "healthy");
  const rows = matching
    .toSorted((a, b) => ease(a) - ease(b))
    .slice(0, MAX_STREAMS)
    .map((stream) => {
      const notes = [stream.health_error, stream.error, ...Object.values(stream.caveats)];
      const held = Math.max(stream.blocks, stream.offloaded_blocks) * (stream.block_size ?? 0);
      const capacity = isKnown(stream) ? stream.capacity_tokens : null;
      return make(
        "tr",
        "",
        make("td", "name", stream.name),
        make("td", "", String(stream.rank)),
        make("td", "name", stream.model ?? "–"),
        toned(stream.state),
        toned(stream.health),
        make("td", "", count(stream.load.leases + stream.load.other_requests)),
        make("td", "", isKnown(stream) ? count(cachedTokens(stream)) : "–"),
        capacity ? bar(held, capacity) : make("td", "faint", "unknown"),
        make("td", "", count(stream.offloaded_blocks)),
        make("td", "", String(stream.last_seq ?? "–")),
        make("td", "name notes faint", notes.flatMap((note) => (note ? sentence(note) : [])).join(" ")),
      );
    });
  fill("streams", ...rows);
  const shown = rows.length < matching.length ? ` The first ${rows.length} are shown.` : "";
  const sizes = `${counted(namesOf(matching).size, "worker", "workers")} with ${counted(matching.length, "stream", "streams")}`;
  fill("streams-note", `${sizes}, those in trouble first.${shown}`);
}

function showModels() {
  const select = find("model", HTMLSelectElement);
  const [chosen, models] = [select.value, [...new Set(streams.flatMap((stream) => stream.model ?? []))].sort()];
  fill("model", ...models.map((model) => new Option(model, model)));
  if (models.includes(chosen)) select.value = chosen;
}

async function refresh() {
  try {
    /** @type {Status} */
    const status = await call("v1/status", {});
    [streams, problems, answeredAt] = [status.workers, status.problems, Date.now()];
    fill("version", status.version);
    showStanding(status);
    showFigures(status);
    showFindings();
    takeHistory(status.history);
    showChart();
    showQueues(status.queues);
    showStreams();
    showModels();
    showSignIn(false);
    showStaleness("");
  } catch (error) {
    fill("standing");
    if (error instanceof Unauthorized) {
      fill("sign-in-error", error.message);
      showSignIn(true);
      showStaleness("");
    } else {
      const since = answeredAt ? `This page is out of date since ${clock(answeredAt)}. ` : "";
      showStaleness(since + wordsOf(error));
    }
  }
}

/** @param {string} words */
function showStaleness(words) {
  fill("stale", words);
  find("stale", HTMLElement).hidden = !words;
}

/** @param {boolean} isNeeded */
function showSignIn(isNeeded) {
  find("sign-in", HTMLElement).hidden = !isNeeded;
  find("status", HTMLElement).hidden = isNeeded;
}

/** @type {(kind: string, text: string) => unknown} */
const promptAs = (kind, text) => {
  if (kind === "messages") return [{ role: "user", content: text }];
  if (kind === "prompt") return text;
  const ids = (text.match(/\d+/g) ?? []).map(Number);
  if (/[^\d\s,[\]]/.test(text) || !ids.length || ids.some((id) => id > MAX_TOKEN_ID)) {
    throw new Error(`Token ids are whole numbers up to ${count(MAX_TOKEN_ID)}, with commas or spaces between them.`);
  }
  return ids;
};

/** @type {(answer: Scores, model: string) => HTMLElement} */
const summarise = ({ prompt_tokens, scores, likely, fallback, no_worker_scored }, model) => {
  if (no_worker_scored)
    return make("span", "bad", "No worker could be scored, since no event stream is connected and caught up.");
  if (fallback) {
    const known = prompt_tokens
      ? `Only the first ${count(prompt_tokens)} tokens were scored`
      : "The text was not scored";
    return make("span", "warn", `${known}, since its token ids are not known. ${sentence(fallback.message)}`);
  }
  const unscored = namesOf(streams.filter((it) => it.model === model && !isKnown(it))).size;
  const miss = likely ? "No worker is sure to have any cached." : "No worker has any of them cached.";
  const sentences = [
    `The prompt has ${counted(prompt_tokens, "token", "tokens")}.`,
    scores.length ? "" : unscored ? "No worker that was scored has any of them cached." : miss,
    unscored ? `${counted(unscored, "worker", "workers")} could not be scored.` : "",
  ];
  return make("span", unscored ? "warn" : "", sentences.filter(Boolean).join(" "));
};

/** @param {HTMLElement[]} rows */
function showScores(rows) {
  fill("scores", ...rows);
  find("scores-table", HTMLElement).hidden = rows.length === 0;
}

async function score() {
  const [kind, text] = [find("kind", HTMLSelectElement).value, find("prompt", HTMLTextAreaElement).value];
  const model = find("model", HTMLSelectElement).value;
  showScores([]);
  fill("score-note", "Scoring…");
  try {
    if (!model) throw new Error("No worker could be scored, since none has told its model.");
    const body = { model, [kind]: promptAs(kind, text), limit: MAX_STREAMS };
    /** @type {Scores} */
    const answer = await call("v1/score", { method: "POST", body: JSON.stringify(body) });
    fill("score-note", summarise(answer, model));
    const rows = answer.scores.map(({ worker, rank, cached_tokens, state }) => {
      const cells = [make("td", "name", worker), make("td", "", String(rank)), make("td", "", count(cached_tokens))];
      return make("tr", "", ...cells, bar(cached_tokens, answer.prompt_tokens), toned(state));
    });
    showScores(rows);
  } catch (error) {
    fill("score-note", make("span", "bad", wordsOf(error) || "The service needs its token."));
  }
}

async function signIn() {
  const token = find("token", HTMLInputElement).value.trim();
  // A header cannot carry other characters, and no token has them.
  sessionStorage.setItem("kvatlas-token", token.replace(/[^!-~]/g, "?"));
  await refresh();
}

for (const [id, submit] of Object.entries({ score, "sign-in": signIn })) {
  find(id, HTMLFormElement).addEventListener("submit", (event) => {
    event.preventDefault();
    submit();
  });
}
find("filter", HTMLInputElement).addEventListener("input", showStreams);

const plot = find("plot", HTMLElement);
plot.addEventListener("pointermove", ({ clientX }) => {
  const [{ left, width }, first, last] = [find("chart", Element).getBoundingClientRect(), points[0], points.at(-1)];
  if (first && last) chooseTime(first.time + ((last.time - first.time) * (clientX - left)) / width);
});
plot.addEventListener("keydown", (event) => {
  const [step, chosen] = [{ ArrowLeft: -1, ArrowRight: 1 }[event.key], chosenPoint()];
  if (!step || !chosen) return;
  event.preventDefault();
  chooseTime((points[points.indexOf(chosen) + step] ?? chosen).time);
});
for (const name of ["pointerleave", "blur"]) plot.addEventListener(name, () => chooseTime(null));

for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resume) => setTimeout(resume, REFRESH_MS));
}
