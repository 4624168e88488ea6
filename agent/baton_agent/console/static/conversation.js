// A chat's turns, and the streaming of each answer.

import { Refusal, ask, explain, lines, request } from "console/api.js";

// A document is deleted with its chat. This is for a tab that never got to say so.
const DOCUMENT_LIFETIME_S = 24 * 3600;

// Only those that are `isKept`, which have an answer and no error, are sent again.
export const turns = [];

export function forget() {
  discard(turns.splice(0).flatMap((turn) => turn.documents));
}

function discard(documents) {
  for (const document of documents.filter(({ id }) => id)) {
    // If this fails, the file expires.
    request(`/v1/files/${document.id}`, { method: "DELETE", keepalive: true }).catch(() => {});
    document.id = null;
  }
}

// Resolves to the turn when it has ended, however it ends.
export async function converse({ prompt, files, system, ...settings }, signal, changed) {
  const documents = files.map((file) => ({ file, id: null }));
  const turn = {
    prompt,
    documents,
    model: settings.model,
    answer: "",
    reasoning: "",
    note: "",
    error: "",
    isOpen: true,
  };
  const earlier = turns.filter(({ isKept }) => isKept);
  turns.push(turn);
  changed();
  try {
    for (const document of documents) document.id = await upload(document.file, signal);
    const messages = [
      ...(system ? [{ role: "system", content: system }] : []),
      ...earlier.flatMap((each) => [question(each), { role: "assistant", content: each.answer }]),
      question(turn),
    ];
    const json = { ...settings, messages, stream: true, stream_options: { include_usage: true } };
    const sentMs = performance.now();
    await listen(await request("/v1/chat/completions", { json, signal }), turn, sentMs, changed);
  } catch (error) {
    if (signal.aborted) turn.note = "Stopped.";
    else turn.error = `${turn.answer ? "This answer is incomplete. " : ""}${explain(error)}`;
  }
  turn.isOpen = false;
  turn.isKept = Boolean(turn.answer && !turn.error);
  if (!turn.isKept) discard(documents);
  return turn;
}

function question({ prompt, documents }) {
  const files = documents.map(({ id }) => ({ type: "file", file: { file_id: id } }));
  return { role: "user", content: files.length ? [...files, { type: "text", text: prompt }] : prompt };
}

async function upload(file, signal) {
  const body = new FormData();
  body.set("purpose", "user_data");
  body.set("expires_after[anchor]", "created_at");
  body.set("expires_after[seconds]", DOCUMENT_LIFETIME_S);
  body.set("file", file);
  return (await ask("/v1/files", { method: "POST", body, signal })).id;
}

async function listen(response, turn, sentMs, changed) {
  let firstMs;
  for await (const batch of lines(response)) {
    for (const data of batch.filter((line) => line.startsWith("data: ")).map((line) => line.slice(6))) {
      if (data === "[DONE]") return;
      const { error, choices, usage } = JSON.parse(data);
      if (error) throw new Refusal(error.message);
      for (const { delta, finish_reason: reason } of choices) {
        turn.answer += delta.content ?? "";
        turn.reasoning += delta.reasoning_content ?? "";
        if (reason === "length") turn.note = "Cut short by the limit on tokens, or by the end of the context.";
      }
      if (turn.answer || turn.reasoning) firstMs ??= performance.now();
      if (usage && firstMs) {
        const tokens = usage.completion_tokens;
        turn.speed = { tokens, firstS: (firstMs - sentMs) / 1000, totalS: (performance.now() - sentMs) / 1000 };
      }
    }
    changed();
  }
  throw new Error("it hung up");
}
