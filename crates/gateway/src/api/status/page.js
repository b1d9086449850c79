// Whatever comes from the service enters the page as text, never as markup.

/**
 * @typedef {{name: string, rank: number, model: ?string, state: string, health: string, health_error: ?string,
 *   last_seq: ?number, blocks: number, block_size: ?number, offloaded_blocks: number, error: ?string,
 *   caveats: Record<string, string>, load: {leases: number, other_requests: number}}} Stream
 * @typedef {{code: string, worker: ?string, cause: string, fix: string}} Finding
 * @typedef {{time: number, routed: number, routed_predicted: number, compared: number, predicted: number,
 *   delivered: number}} Sample
 * @typedef {{priority: number, tenant: string, reason: string, requests: number, longest_wait_seconds: number}} Flow
 * @typedef {{model: string, saturation: number, is_thrashing: boolean, live_sessions: number, live_tokens: number,
 *   capacity_tokens: ?number, waiting: Flow[]}} Queue
 * @typedef {{version: string, not_ready: ?string, index_bytes: number, index_limit_bytes: number, other_replicas: number,
 *   dependencies: Record<string, ?string>, workers: Stream[], findings: Finding[], history: Sample[],
 *   queues: Queue[]}} Status
 * @typedef {{prompt_tokens: number, fallback?: {message: string},
 *   scores: {worker: string, rank: number, cached_tokens: number, state: string}[]}} Scores
 */

const REFRESH_MS = 2000;
const STATUS_TIMEOUT_MS = 10_000;
const MAX_STREAMS = 200;
const MAX_FINDINGS = 20;
const MAX_FLOWS = 20;
const MAX_POINTS = 60;
const PLOT = { left: 40, top: 10, width: 590, height: 145 };
/** @type {Record<string, string>} */
const TONES = { exact: "good", healthy: "good", idle: "faint", down: "bad", ejected: "bad", unhealthy: "bad" };
/** @type {Record<string, string>} */
const REASONS = {
  prefill: "Their workers have a full step of prefill waiting.",
  room: "They would evict sessions that are about to return.",
};

/** @type {Stream[]} */
let streams = [];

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
const bar = (value, max) => make("td", "", Object.assign(make("meter", ""), { max, value }));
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
  // Relative, so that the page also works behind a path prefix.
  const response = await fetch(route, { ...options, headers: token ? { authorization: `Bearer ${token}` } : {} });
  if (response.status === 401) throw new Unauthorized(token ? "The service refuses that token." : "");
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error.message);
  return answer;
};

/** @param {Status} status */
function showFigures(status) {
  const now = status.history.at(-1);
  const mebibytes = [status.index_bytes, status.index_limit_bytes].map((bytes) => count(Math.ceil(bytes / 2 ** 20)));
  const figures = {
    "Exact streams": `${count(total((stream) => Number(stream.state === "exact")))} of ${count(streams.length)}`,
    "Cached tokens": count(total(cachedTokens)),
    "Predicted hits": now?.compared
      ? percent(now.predicted, now.compared)
      : percent(now?.routed_predicted ?? 0, now?.routed ?? 0),
    "Delivered hits": percent(now?.delivered ?? 0, now?.compared ?? 0),
    "Index, MiB": mebibytes.join(" of "),
    ...("store" in status.dependencies && { "Other replicas": count(status.other_replicas) }),
  };
  const cards = Object.entries(figures).map(([name, value]) =>
    make("div", "", make("dt", "", name), make("dd", "", value)),
  );
  fill("figures", ...cards);
}

/** @param {Sample[]} history */
function showChart(history) {
  const stride = Math.ceil(history.length / MAX_POINTS);
  const samples = history.filter((_, at) => at === 0 || (history.length - 1 - at) % stride === 0);
  const [first, last] = [samples[0], samples.at(-1)];
  if (!first || !last) return;
  const { left, top, width, height } = PLOT;
  /** @type {(part: keyof Sample, whole: keyof Sample) => string} */
  const line = (part, whole) => {
    let [path, before, isJoined] = ["", first, false];
    for (const sample of samples) {
      const tokens = sample[whole] - before[whole];
      if (tokens > 0) {
        const x = left + (width * (sample.time - first.time)) / Math.max(last.time - first.time, 1);
        const y = top + height * (1 - Math.min((sample[part] - before[part]) / tokens, 1));
        path += `${isJoined ? "L" : "M"}${x.toFixed(1)} ${y.toFixed(1)}h0`;
      }
      [before, isJoined] = [sample, tokens > 0];
    }
    return path;
  };
  const isCompared = last.compared > first.compared;
  const rules = [0, 50, 100].flatMap((share) => {
    const y = top + height * (1 - share / 100);
    const label = draw("text", { x: left - 6, y: y + 4, "text-anchor": "end" }, `${share}%`);
    return [draw("path", { class: "rule", d: `M${left} ${y}h${width}` }), label];
  });
  /** @type {(sample: Sample, x: number, anchor: string) => Element} */
  const clock = (sample, x, anchor) =>
    draw("text", { x, y: top + height + 18, "text-anchor": anchor }, new Date(sample.time).toLocaleTimeString());
  const predicted = isCompared ? line("predicted", "compared") : line("routed_predicted", "routed");
  fill(
    "chart",
    ...rules,
    clock(first, left, "start"),
    clock(last, left + width, "end"),
    draw("path", { class: "predicted", d: predicted }),
    draw("path", { class: "delivered", d: line("delivered", "compared") }),
  );
  const untold = "No answer has told its cached_tokens. On vLLM that takes --enable-prompt-tokens-details.";
  fill("chart-note", isCompared ? "" : predicted ? untold : "No request has been routed in this time.");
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
    return make("tr", "", ...names, ...[...facts, REASONS[flow.reason] ?? flow.reason].map((it) => make("td", "", it)));
  });
  fill("waiting", ...rows);
  find("waiting-table", HTMLElement).hidden = rows.length === 0;
  const more = flows.length > rows.length ? `These are ${rows.length} of ${count(flows.length)} rows.` : "";
  fill("waiting-note", rows.length ? more : "No request is waiting.");
}

/** @param {Finding[]} findings */
function showFindings(findings) {
  const items = findings.slice(0, MAX_FINDINGS).map(({ code, worker, cause, fix }) => {
    const subject = worker === null ? [] : [" on ", make("span", "name", worker)];
    return make("li", "", make("strong", "warn", code), ...subject, `: ${cause}`, make("p", "faint", `Fix: ${fix}`));
  });
  const more = findings.length - items.length;
  if (more > 0) items.push(make("li", "faint", `And ${count(more)} more, which kvatlas doctor lists.`));
  fill("findings", ...(items.length ? items : [make("li", "good", "None.")]));
}

function showStreams() {
  const wanted = find("filter", HTMLInputElement).value.toLowerCase();
  const matching = streams.filter((it) =>
    `${it.name} ${it.model} ${it.state} ${it.health}`.toLowerCase().includes(wanted),
  );
  const fullest = streams.reduce((most, stream) => Math.max(most, cachedTokens(stream)), 1);
  const rows = matching.slice(0, MAX_STREAMS).map((stream) => {
    const notes = [stream.error, stream.health_error, ...Object.keys(stream.caveats)].filter(Boolean);
    return make(
      "tr",
      "",
      make("td", "name", stream.name),
      make("td", "", String(stream.rank)),
      make("td", "name", stream.model ?? "–"),
      toned(stream.state),
      toned(stream.health),
      make("td", "", count(stream.load.leases + stream.load.other_requests)),
      make("td", "", count(cachedTokens(stream))),
      bar(cachedTokens(stream), fullest),
      make("td", "", count(stream.offloaded_blocks)),
      make("td", "", String(stream.last_seq ?? "–")),
      make("td", "name faint", notes.join("; ")),
    );
  });
  fill("streams", ...rows);
  fill("streams-note", rows.length < matching.length ? `These are ${rows.length} of ${count(matching.length)}.` : "");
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
    const status = await call("v1/status", { signal: AbortSignal.timeout(STATUS_TIMEOUT_MS) });
    streams = status.workers;
    fill("version", status.version);
    fill(
      "standing",
      status.not_ready ? make("span", "warn", `Not ready: ${status.not_ready}`) : make("span", "good", "Ready"),
    );
    showFigures(status);
    showChart(status.history);
    showQueues(status.queues);
    showFindings(status.findings);
    showStreams();
    showModels();
    showSignIn(false);
  } catch (error) {
    if (error instanceof Unauthorized) {
      fill("standing");
      fill("sign-in-error", error.message);
      showSignIn(true);
    } else {
      fill("standing", make("span", "bad", `No answer, so this page is out of date: ${wordsOf(error)}`));
    }
  }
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
  if (/[^\d\s,[\]]/.test(text)) throw new Error("Token ids are whole numbers, with commas or spaces between them.");
  return (text.match(/\d+/g) ?? []).map(Number);
};

async function score() {
  const [kind, text] = [find("kind", HTMLSelectElement).value, find("prompt", HTMLTextAreaElement).value];
  fill("scores");
  fill("score-note", "Scoring…");
  try {
    const body = { model: find("model", HTMLSelectElement).value, [kind]: promptAs(kind, text), limit: MAX_STREAMS };
    /** @type {Scores} */
    const { prompt_tokens, scores, fallback } = await call("v1/score", { method: "POST", body: JSON.stringify(body) });
    const summary = `${count(prompt_tokens)} tokens.${scores.length ? "" : " No worker has any of them cached."}`;
    fill(
      "score-note",
      fallback ? make("span", "warn", `Only ${prompt_tokens} tokens are known: ${fallback.message}`) : summary,
    );
    const rows = scores.map(({ worker, rank, cached_tokens, state }) => {
      const cells = [make("td", "name", worker), make("td", "", `rank ${rank}`), make("td", "", count(cached_tokens))];
      return make("tr", "", ...cells, bar(cached_tokens, prompt_tokens), toned(state));
    });
    fill("scores", ...rows);
  } catch (error) {
    fill("score-note", make("span", "bad", wordsOf(error)));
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

for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resume) => setTimeout(resume, REFRESH_MS));
}
