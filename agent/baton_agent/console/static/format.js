// Figures as people read them.

export const NONE = "–";

const figures = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

export const number = (value) => (Number.isFinite(value) ? figures.format(value) : NONE);
export const whole = (value) => (Number.isFinite(value) ? value.toLocaleString("en") : NONE);
export const percent = (share) => (Number.isFinite(share) ? `${Math.round(100 * share)}%` : NONE);
export const milliseconds = (ms) => (Number.isFinite(ms) ? `${number(ms)} ms` : NONE);
export const seconds = (s) => (s >= 1 ? `${number(s)} s` : milliseconds(s === null ? s : 1000 * s));
export const count = (amount, noun) => `${whole(amount)} ${noun}${amount === 1 ? "" : "s"}`;
export const layers = ([first, end]) => (end - first > 1 ? `${first}–${end - 1}` : `${first}`);
export const sum = (values) => values.reduce((total, value) => total + value, 0);

// In three figures. An estimate is rounded up, as the commands round it, so that what it says is enough.
export const estimate = (amount) => bytes(amount, Math.ceil);

export function bytes(amount, round = Math.floor) {
  if (!Number.isFinite(amount)) return NONE;
  const step = 10 ** Math.max(0, String(amount).length - 3);
  const rounded = round(amount / step) * step;
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, rounded)) / 3));
  return `${number(rounded / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function moment(epochSeconds) {
  const date = new Date(1000 * epochSeconds);
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString(undefined, { timeStyle: "medium", dateStyle: isToday ? undefined : "medium" });
}
