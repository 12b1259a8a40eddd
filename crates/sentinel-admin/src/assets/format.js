// Formats amounts, timestamps and the ledger's codes for display.
/** @import {Payment, Tone} from "./types.js" */

/** The number of decimals in an amount under one dollar, which matches the ledger's precision. */
const SMALL_AMOUNT_DECIMALS = 6;

/**
 * The description of each value of a payment's `basis`, which is the reason why it was allowed.
 * @type {Record<string, string>}
 */
const ALLOW_REASONS = {
  no_charge: "It added nothing to what was already counted",
  trusted: "The host is trusted",
  known: "The host is catalogued, with a good score",
  explorer: "The explorer strategy lets unknown hosts be paid",
  trial: "Within the trial for unknown hosts",
  mandate: "Covered by a mandate",
  approval: "The owner approved it",
  allowance: "Within an allowance from the owner",
  monitor: "Monitor mode allowed it",
};

/**
 * The states and verdicts that are displayed in each tone.
 * @type {[Tone, string[]][]}
 */
const STATUSES_BY_TONE = [
  ["success", ["allow", "settled", "delivered", "trusted", "active", "approved", "allowance", "proven", "completed"]],
  ["warning", ["approval_required", "unknown", "stale", "not_yet_valid", "exhausted"]],
  ["error", ["block", "undelivered", "denied", "revoked", "unlisted_signer", "unproven", "failed"]],
  ["info", ["reserved", "known", "in_progress"]],
];

/**
 * Returns the tone in which `status` is displayed, which is neutral by default.
 * @param {string} status A state or a verdict.
 * @returns {Tone}
 */
export function getStatusTone(status) {
  for (const [tone, statuses] of STATUSES_BY_TONE) {
    if (statuses.includes(status)) return tone;
  }
  return "neutral";
}

/**
 * Formats `amount` in dollars without rounding.
 * @param {string} amount A decimal string.
 * @returns {string}
 */
export function formatExactUsd(amount) {
  const [dollars, decimals = "00"] = amount.split(".");
  return `$${BigInt(dollars).toLocaleString("en-US")}.${decimals}`;
}

/**
 * Formats `amount` in dollars, rounded to the cent if it is at least one dollar.
 * @param {string | number} amount
 * @returns {string}
 */
export function formatRoundedUsd(amount) {
  const dollars = Number(amount);
  const maximumFractionDigits = dollars < 1 ? SMALL_AMOUNT_DECIMALS : 2;
  return `$${dollars.toLocaleString("en-US", { minimumFractionDigits: 2, maximumFractionDigits })}`;
}

/**
 * Formats `count` followed by `noun`, which is pluralized unless the count is 1.
 * @param {number} count
 * @param {string} noun
 * @returns {string}
 */
export function formatCount(count, noun) {
  return `${count.toLocaleString("en-US")} ${noun}${count === 1 ? "" : "s"}`;
}

/**
 * Converts the first character of `text` to upper case.
 * @param {string} text
 * @returns {string}
 */
export function capitalizeText(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

/**
 * Converts a snake-case `code` to a label: `in_progress` becomes "In progress".
 * @param {string} code
 * @returns {string}
 */
export function formatLabel(code) {
  return capitalizeText(code.replaceAll("_", " "));
}

/**
 * Formats `timestamp` in the browser's time zone, omitting the date if it is today and the year if it is this year.
 * @param {string | number} timestamp An RFC 3339 string, or Unix milliseconds.
 * @returns {string}
 */
export function formatTimestamp(timestamp) {
  const date = new Date(timestamp);
  const now = new Date();
  if (date.toDateString() === now.toDateString()) return date.toLocaleTimeString([], { hourCycle: "h23" });

  const year = date.getFullYear() === now.getFullYear() ? undefined : "numeric";
  return date.toLocaleString([], {
    year,
    month: "short",
    day: "numeric",
    hour: "2-digit",
    minute: "2-digit",
    hourCycle: "h23",
  });
}

/**
 * Formats the month and day of a UTC date.
 * @param {string} date A date in the form `YYYY-MM-DD`.
 * @returns {string}
 */
export function formatUtcDate(date) {
  return new Date(date).toLocaleDateString([], { month: "short", day: "numeric", timeZone: "UTC" });
}

/**
 * Returns a sentence that explains why `payment` was allowed, and names any refusal that monitor mode overrode.
 * @param {Payment} payment
 * @returns {string}
 */
export function formatAllowReason(payment) {
  const reason = ALLOW_REASONS[payment.basis] ?? formatLabel(payment.basis);
  const { waived: overriddenRefusal } = payment;
  return overriddenRefusal ? `${reason}, despite ${overriddenRefusal}.` : `${reason}.`;
}
