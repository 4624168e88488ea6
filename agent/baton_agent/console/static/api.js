// Requests to the node. The key stays in this tab's storage, which no other site or port can read, and travels only
// in a header, which no other site can make the browser send.

const KEY = "baton-key";
const FAREWELL = "baton-farewell";
// Twice what a node may itself wait for a frozen peer.
const PATIENCE_MS = 8000;

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const hasKey = () => sessionStorage.getItem(KEY) !== null;

export async function signIn(key = sessionStorage.getItem(KEY)) {
  const headers = { Authorization: `Bearer ${key}` };
  const response = await checked(await fetch("/console/api/session", { headers, cache: "no-store" }));
  sessionStorage.setItem(KEY, key);
  return response.json();
}

// Loading the page again forgets everything that it has shown.
export function signOut(reason = "") {
  sessionStorage.removeItem(KEY);
  sessionStorage.setItem(FAREWELL, reason);
  location.reload();
}

export function takeFarewell() {
  const reason = sessionStorage.getItem(FAREWELL);
  sessionStorage.removeItem(FAREWELL);
  return reason;
}

export async function request(path, { json, ...options } = {}) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem(KEY)}` };
  const body = json && { method: "POST", body: JSON.stringify(json) };
  if (json) headers["Content-Type"] = "application/json";
  const response = await fetch(path, { cache: "no-store", headers, ...body, ...options });
  try {
    return await checked(response);
  } catch (error) {
    if (response.status === 401 && hasKey()) signOut(error.message);
    throw error;
  }
}

export async function ask(path, options) {
  return (await request(path, options)).json();
}

// For a question that is asked again anyway.
export const poll = (path) => ask(path, { signal: AbortSignal.timeout(PATIENCE_MS) });

async function checked(response) {
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message;
  // An answer in another shape is a proxy's, or the node's own failure.
  throw message ? new Refusal(message, response.status) : new Error(`HTTP ${response.status}`);
}

export function explain(error) {
  return error instanceof Refusal ? error.message : `The node did not answer (${error.message}).`;
}

// Gives the lines that have arrived, several at a time.
export async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const whole = (pending + piece.value).split("\n");
    pending = whole.pop();
    yield whole.filter(Boolean);
  }
}
