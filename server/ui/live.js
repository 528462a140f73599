// The live view: what /metrics says of the whole server, once a second.

const $ = (id) => document.getElementById(id);
/** Tokens a second over the last minute. */
const rates = Array(60).fill(0);
let before = null;

async function scrape() {
  const [health, metrics] = await Promise.all(["health", "metrics"].map((path) => fetch(path, { signal: AbortSignal.timeout(5000) })));
  const lines = (await metrics.text()).split("\n");
  const values = (name) => lines.filter((line) => line.startsWith(`vllm:${name}{`)).map((line) => Number(line.split(" ").pop()));
  const total = (name) => values(name).reduce((sum, value) => sum + value, 0);
  return {
    time: performance.now() / 1000,
    healthy: health.ok,
    tokens: total("generation_tokens_total"),
    firstTokens: total("time_to_first_token_seconds_count"),
    firstTokenSeconds: total("time_to_first_token_seconds_sum"),
    running: total("num_requests_running"),
    waiting: total("num_requests_waiting"),
    cache: total("kv_cache_usage_perc") / Math.max(values("kv_cache_usage_perc").length, 1),
  };
}

function show(now) {
  // A restarted server counts from zero again.
  const gain = (name) => Math.max(now[name] - (before?.[name] ?? 0), 0);
  const rate = before ? gain("tokens") / gain("time") : 0;
  rates.shift();
  rates.push(rate);
  const peak = Math.max(...rates, 1);
  $("rate").textContent = rate.toFixed(rate < 100 ? 1 : 0);
  $("history").setAttribute("points", rates.map((value, at) => `${at},${20 - (20 * value) / peak}`).join(" "));
  if (gain("firstTokens")) $("first-token").textContent = `${Math.round((1000 * gain("firstTokenSeconds")) / gain("firstTokens"))} ms`;
  $("queue").textContent = `${now.running} / ${now.waiting}`;
  $("cache").textContent = `${(100 * now.cache).toFixed(1)}%`;
  $("cache-bar").value = now.cache;
}

async function update() {
  if (!document.hidden) {
    const now = await scrape().catch(() => null);
    const health = now ? (now.healthy ? "Ready" : "Engine stopped") : "Unreachable";
    // A screen reader announces every change.
    if ($("health").textContent !== health) $("health").textContent = health;
    $("health").classList.toggle("down", !now?.healthy);
    if (now) show(now);
    before = now;
  }
  setTimeout(update, 1000);
}

update();
