// Each card of the page, drawn from its part of the server's figures.

const GOOD = ["serving", "ready", "up"];
const PASSING = ["loading", "starting", "draining", "stopping", "degraded", "silent"];
const MISSES = {
  new: () => "It was like nothing sent lately.",
  changed: ({ at_token, message }) => `It left an earlier prompt at token ${count(at_token)}${place(message)}.`,
  evicted: () => "It had left every tier.",
  elsewhere: () => "Only another replica had it.",
  store_skipped: ({ detail }) => `The fetch was skipped: ${detail}.`,
  store_failed: ({ detail }) => `The fetch failed: ${detail}.`,
  no_checkpoint: () => "Its pages were cached, but not the windows or the state at their end.",
  scoring: () => "It was computed for its log-probabilities.",
};
const REFUSALS = {
  unauthenticated: "They had no valid key.",
  forbidden: "Their caller may not use the route.",
  tls: "Their TLS handshake failed.",
  invalid_request: "They were malformed, or had a value that is not allowed.",
  context_length: "They did not fit the context.",
  too_large: "They were past a limit on size.",
  not_found: "They named an unknown route, model or adapter.",
  slow_client: "They were sent or read too slowly.",
  crashes_replicas: "Replicas kept dying under them.",
  tenant_queue_full: "Their tenant had as many queued as it may.",
  tenant_token_rate: "Their tenant had used its tokens for the minute.",
  queue_full: "Load was shed: every replica's queue was full.",
  memory_full: "Load was shed: too many bodies or images were held.",
  too_many_connections: "Load was shed: every connection was busy.",
  loading: "The model was still loading.",
  shutting_down: "A router was stopping.",
  unavailable: "No replica could serve them.",
  not_finite: "The model computed NaN or infinity.",
  internal: "They met a bug. The log has its traceback.",
};

const place = (message) => (message == null ? "" : typeof message === "number" ? `, in message ${message}` : `, in its ${message}`);
const byId = (id) => document.getElementById(id);
const statePill = (state, text = state) => pill(GOOD.includes(state) ? "good" : PASSING.includes(state) ? "warn" : "bad", text);

function showRouters({ counted, is_partial }) {
  fill("routers", counted > 1 && `${counted} routers`);
  byId("partial").hidden = !is_partial;
  fill("partial", `Not every router answers, so the traffic is that of ${counted === 1 ? "this router alone" : `only ${counted}`}.`);
}

/** Only an admin is told which options changed, and why they failed. */
function showUpdate({ state, has_failed, updated_replicas, count: wanted, is_version, changed, reason }) {
  const isOver = state !== "updating";
  const name = isOver ? "rolled back" : has_failed ? "rolling back" : "updating";
  const progress = `${updated_replicas} of ${several(wanted, "replica")} ready with the ${has_failed ? "old" : "new"} options.`;
  // A new version runs beside the old, so neither one's replicas tell how far it has come.
  const text = isOver ? "The last update failed, and the old options are back." : is_version ? "" : progress;
  byId("update").hidden = state === "steady";
  fill(
    "update",
    element("h2", element("span", "Update", changed?.length > 0 && ` of ${changed.join(", ")}`), pill(has_failed ? "bad" : "warn", name)),
    element("p.muted", text),
    reason && element("p.error", reason),
  );
}

function showSummary(replicas, { tokens, requests, first_token_s }, minutes) {
  const total = sum(Object.values(tokens));
  const over = (field) => count(sum(replicas.map((replica) => replica[field] ?? 0)));
  const ready = replicas.filter((replica) => replica.state === "ready").length;
  const tiles = [
    ["Hit rate", percent(total - tokens.computed, total), `of ${compact(total)} prompt tokens in ${minutes} min`],
    ["First token", duration(first_token_s?.p50), `median in ${minutes} min`],
    ["Prompts", count(requests), `in ${minutes} min; ${over("running")} running, ${over("waiting")} waiting`],
    ["Replicas ready", replicas.length ? `${ready} of ${replicas.length}` : "0", `${over("tokens_per_s")} tokens/s generated`],
  ];
  const tile = ([name, value, note]) =>
    element("div.card", element("p.muted", name), element("strong", value), element("p.muted", note));
  fill("summary", ...tiles.map(tile));
}

function showHits({ slots, whole }, minutes) {
  const sources = Object.entries(SOURCES);
  const total = sum(Object.values(whole.tokens));
  const title = (tokens) => sources.map(([source, name]) => `${name} ${count(tokens[source])}`).join("\n");
  fill("hits", ...chart(slots.map(({ tokens }) => ({ parts: tokens, title: title(tokens) })), minutes, 100, compact));
  fill("hits-legend", ...sources.map(([source, name]) => legendEntry(source, name, percent(whole.tokens[source], total))));
}

function showFirstTokens({ slots, whole }, minutes) {
  const columns = slots.map(({ first_token_s: times }) => ({
    parts: times ? { p50: times.p50, p95: times.p95 - times.p50 } : {},
    title: `Median ${duration(times?.p50)}\n95th percentile ${duration(times?.p95)}`,
  }));
  fill("first-tokens", ...chart(columns, minutes, 0.01, duration));
  fill(
    "first-tokens-legend",
    legendEntry("p50", "Median", duration(whole.first_token_s?.p50)),
    legendEntry("p95", "95th percentile", duration(whole.first_token_s?.p95)),
  );
}

function replicaRows(replica) {
  const { id, node, device, state, failures, failed_at, error, pools } = replica;
  const name = element("td.name", element("b", id), node && ` on ${node}`, element("small", device));
  const row = element(
    "tr",
    name,
    element("td.state", statePill(state)),
    ...["running", "waiting", "tokens_per_s"].map((field) => element("td.number", pools ? count(replica[field]) : "–")),
    ...["device", "host"].map((tier) => poolCell(tier, pools?.[tier])),
  );
  // A narrow screen has no room for the table's head, so each cell shows its own heading there.
  for (const heading of document.querySelectorAll("th")) row.cells[heading.cellIndex].dataset.heading = heading.textContent;
  if (!failures) return [row];
  const when = failures === 1 ? `once, at ${moment(failed_at)}` : `${failures} times, last at ${moment(failed_at)}`;
  const note = element("td.error", `Failed ${when}`, error && `: ${error}`);
  return [row, element("tr.note", Object.assign(note, { colSpan: row.cells.length }))];
}

function poolCell(tier, pool) {
  if (!pool?.total) return element("td.pool.muted", pool ? "none" : "–");
  const { total, in_use, cached, checkpoints, size_bytes } = pool;
  const text = `${percent(in_use + cached, total)} of ${compact(total)} tokens, ${size(size_bytes)}`;
  const cell = element("td.pool", bar({ [tier]: in_use, [`${tier}.cached`]: cached }, total), element("small", text));
  if (checkpoints) cell.append(element("small", `${percent(checkpoints, total)} is windows or states`));
  return Object.assign(cell, { title: `${count(in_use)} tokens in use\n${count(cached)} cached` });
}

function showStore(store) {
  if (!store) {
    fill("store-state");
    return fill("store", element("p.muted", "No store is attached, so replicas share no pages."));
  }
  const [state, affected] = store.replicas_down ? ["down", store.replicas_down] : ["degraded", store.replicas_degraded];
  if (!store.replicas) fill("store-state", pill("unknown", "unknown"));
  else if (!affected) fill("store-state", statePill("up"));
  else if (affected === store.replicas) fill("store-state", statePill(state));
  else fill("store-state", pill("warn", `${state} for ${affected} of ${store.replicas}`));
  const facts = {
    Backend: store.capacity_bytes ? `${store.backend}, ${size(store.capacity_bytes)}` : store.backend,
    Size: store.size_bytes == null ? "unknown" : size(store.size_bytes),
    "Put since start": size(store.put_bytes),
    Fetched: size(store.fetched_bytes),
    "Failed calls": count(store.errors - store.damaged),
    "Damaged reads": count(store.damaged),
  };
  const rows = Object.entries(facts).flatMap(([name, value]) => [element("dt", name), element("dd", value)]);
  const { last_error: error, last_error_at: errorAt } = store;
  fill("store", element("dl", ...rows), errorAt && element("p.error", `Last error at ${moment(errorAt)}`, error && `: ${error}`));
}

/** Shed load is marked, since it is the server's doing and not a client's. */
function showRefusals({ slots, slot_s, whole }, shedReasons, minutes) {
  const total = sum(Object.values(whole.refusals));
  const entry = ([reason, number]) => {
    const slotsAgo = slots.length - 1 - slots.findLastIndex(({ refusals }) => refusals[reason]);
    const isShed = shedReasons.includes(reason);
    return element(
      "div.cause",
      element(isShed ? "b.error" : "b", reason),
      bar({ [isShed ? "bad" : "p50"]: number }, total),
      element("span", `${several(number, "request")}, ${slotsAgo ? `until ${age(1000 * slot_s * slotsAgo)} ago` : "up to now"}`),
      element("small", REFUSALS[reason]),
    );
  };
  byId("refused").hidden = !total;
  fill("refusals-scope", `${count(total)} in ${minutes} min`);
  fill("refusals", ...Object.entries(whole.refusals).map(entry));
}

/** `usage` is null but for an admin. */
function showTenants(usage) {
  byId("usage").hidden = !usage;
  if (!usage) return fill("tenants");
  const { since, num_tenants, total_tokens, tenants } = usage;
  const entry = ({ name, requests, prompt_tokens, cached_tokens, completion_tokens }) =>
    element(
      "div.cause",
      element("b", name || "(no name)"),
      bar({ p50: prompt_tokens + completion_tokens }, total_tokens),
      element("span", several(requests, "request")),
      element("small", `${several(prompt_tokens, "prompt token")}, ${percent(cached_tokens, prompt_tokens)} cached; ${count(completion_tokens)} generated`),
    );
  const scope = num_tenants > tenants.length ? `the ${tenants.length} largest of ${count(num_tenants)}, ` : "";
  fill("tenants-scope", `${scope}since ${moment(since)}`);
  fill("tenants", ...tenants.map(entry));
}

function showMisses(rows) {
  const [numPrompts, total] = ["prompts", "lost_tokens"].map((field) => sum(rows.map((row) => row[field])));
  const entry = ({ latest, prompts, lost_tokens }) =>
    element(
      "div.cause.miss",
      element("b", latest.reason),
      bar({ p50: lost_tokens }, total),
      element("span", `${count(lost_tokens)} tokens in ${several(prompts, "prompt")}`),
      element("small", prompts > 1 && "Latest: ", MISSES[latest.reason](latest)),
    );
  fill("misses-scope", numPrompts > 1 && `the last ${count(numPrompts)} misses`);
  fill("misses", ...(rows.length ? rows.map(entry) : [element("p.muted", "No prompt has missed.")]));
}
