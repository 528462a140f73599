// The live view: what /metrics says of the whole server, now and as graphs of the last minute.

import { byId, setText } from "./dom.js";

/** The graphs' width, in seconds and in their own units. */
const WINDOW_SECONDS = 60;
/** Readings further apart than this, as when the tab was hidden, are not joined. */
const LONGEST_STEP_SECONDS = 5;

/** The samples of the last minute, oldest first. A figure that is not known is null or missing. */
let samples = [];

/** Takes in the text of /metrics, which is empty if there was none to be had. */
export function update(metrics) {
  const time = performance.now() / 1000;
  const now = { time, ...read(metrics) };
  Object.assign(now, changes(samples.at(-1), now));
  samples = [...samples.filter((sample) => time - sample.time <= WINDOW_SECONDS), now];

  show("rate", "rate", (rate) => rate.toFixed(rate < 100 ? 1 : 0));
  show("queue", "requests", () => `${now.running} / ${now.waiting}`);
  show("cache", "cachePercent", (percent) => `${percent.toFixed(1)}%`);
  show("first-token", "firstTokenMs", (ms) => `${Math.round(ms)} ms`);
  show("drafts", "acceptedPercent", (percent) => `${Math.round(percent)}%`);
  byId("drafts").hidden = !now.drafted;
}

function read(metrics) {
  const lines = metrics.split("\n");
  const series = (name) => lines.filter((line) => line.startsWith(`vllm:${name}{`));
  const total = (name) => series(name).reduce((sum, line) => sum + Number(line.split(" ").pop()), 0);
  const replicas = series("kv_cache_usage_perc").length;
  if (replicas === 0) return {};

  const running = total("num_requests_running");
  const waiting = total("num_requests_waiting");
  return {
    running,
    waiting,
    requests: running + waiting,
    cachePercent: (100 * total("kv_cache_usage_perc")) / replicas,
    tokens: total("generation_tokens_total"),
    firstTokens: total("time_to_first_token_seconds_count"),
    firstTokenSeconds: total("time_to_first_token_seconds_sum"),
    drafted: total("spec_decode_num_draft_tokens_total"),
    accepted: total("spec_decode_num_accepted_tokens_total"),
  };
}

/** The figures that come from how the counters have grown. */
function changes(before, now) {
  // This also fails if either reading is missing. A restarted server counts from zero again.
  const comparable = before && now.tokens >= before.tokens;
  if (!comparable) return {};

  const gain = (name) => now[name] - before[name];
  const started = gain("firstTokens");
  return {
    rate: gain("time") <= LONGEST_STEP_SECONDS ? gain("tokens") / gain("time") : null,
    firstTokenMs: started > 0 ? (1000 * gain("firstTokenSeconds")) / started : before.firstTokenMs,
    acceptedPercent: gain("drafted") > 0 ? (100 * gain("accepted")) / gain("drafted") : before.acceptedPercent,
  };
}

/** Shows one figure of the samples in the tile `id`. */
function show(id, figure, format) {
  const latest = samples.at(-1)[figure] ?? null;
  setText(byId(id).querySelector("span"), latest === null ? "–" : format(latest));

  const [area, line] = byId(id).querySelectorAll("path");
  const runs = stretches(figure);
  area.setAttribute("d", runs.map((run) => `M${run[0][0]},1 L${run.join(" ")} V1`).join(" "));
  line.setAttribute("d", runs.map((run) => `M${run.join(" ")}`).join(" "));
}

/** The figure's points as `[x, y]`, scaled to its peak, in one list for each stretch of time in which it was known. */
function stretches(figure) {
  const known = samples.filter((sample) => Number.isFinite(sample[figure]));
  const peak = Math.max(...known.map((sample) => sample[figure])) || 1;
  const end = samples.at(-1).time;
  const runs = [];
  for (const [index, sample] of samples.entries()) {
    if (!known.includes(sample)) continue;
    const before = samples[index - 1];
    const joined = known.includes(before) && sample.time - before.time <= LONGEST_STEP_SECONDS;
    if (!joined) runs.push([]);
    runs.at(-1).push([WINDOW_SECONDS - (end - sample.time), 1 - sample[figure] / peak]);
  }
  return runs;
}
