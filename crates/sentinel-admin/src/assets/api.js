// The client of the admin API. The browser stores only a session, never the admin token. The session is in
// `localStorage`, which unlike a cookie is scoped to the origin's port.
import { buildQueryString } from "./urls.js";
/** @import {QueryParams} from "./types.js" */

const SESSION_STORAGE_KEY = "sentinel-session";
const HTTP_UNAUTHORIZED = 401;
/** Matches a character outside printable ASCII, which no token contains and a header may not accept. */
const INVALID_TOKEN_CHARACTER = /[^ -~]/;
/** How long a download's object URL stays valid, so that the browser has time to save the file. */
const OBJECT_URL_LIFETIME_MS = 60_000;

/**
 * Returns whether a session is stored. The server may still reject it.
 * @returns {boolean}
 */
export function hasSession() {
  return localStorage.getItem(SESSION_STORAGE_KEY) !== null;
}

/**
 * Exchanges `credential` for a session and stores the session. Rejects if the credential is invalid.
 * @param {string} credential The admin token, or the ticket of a sign-in link.
 * @returns {Promise<void>}
 */
export async function signIn(credential) {
  if (INVALID_TOKEN_CHARACTER.test(credential)) throw new Error("that is not this home's admin token");
  const response = await sendRequest("session", { method: "POST" }, credential);
  await throwIfFailed(response);
  const { session } = await response.json();
  localStorage.setItem(SESSION_STORAGE_KEY, session);
}

/**
 * Deletes the stored session and triggers a navigation, which shows the sign-in page.
 * @returns {void}
 */
export function signOut() {
  localStorage.removeItem(SESSION_STORAGE_KEY);
  dispatchEvent(new Event("hashchange"));
}

/**
 * Sends a GET request to `path` and parses the JSON response.
 * @template T
 * @param {string} path A path relative to `api/`.
 * @param {QueryParams} [params]
 * @returns {Promise<T>}
 */
export async function getJson(path, params = {}) {
  const response = await sendSessionRequest(path + buildQueryString(params));
  return response.json();
}

/**
 * Posts `body` as JSON to `path` and parses the JSON response.
 * @template T
 * @param {string} path A path relative to `api/`.
 * @param {object} [body]
 * @returns {Promise<T>}
 */
export async function postJson(path, body = {}) {
  const response = await sendSessionRequest(path, { method: "POST", body: JSON.stringify(body) });
  return response.json();
}

/**
 * Fetches `fileName` from the API and saves it. A plain link would not send the `Authorization` header.
 * @param {string} fileName Both the path relative to `api/` and the name of the saved file.
 * @param {QueryParams} params
 * @returns {Promise<void>}
 */
export async function downloadFile(fileName, params) {
  const response = await sendSessionRequest(fileName + buildQueryString(params));
  const link = document.createElement("a");
  link.href = URL.createObjectURL(await response.blob());
  link.download = fileName;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), OBJECT_URL_LIFETIME_MS);
}

/**
 * Sends a request with the stored session. Rejects on an error status, and signs the user out on 401.
 * @param {string} path
 * @param {RequestInit} [options]
 * @returns {Promise<Response>}
 */
async function sendSessionRequest(path, options = {}) {
  const response = await sendRequest(path, options, localStorage.getItem(SESSION_STORAGE_KEY) ?? "");
  if (response.status === HTTP_UNAUTHORIZED) signOut();
  await throwIfFailed(response);
  return response;
}

/**
 * Sends a request with `bearerToken`. Rejects only on a network error.
 * @param {string} path The URL stays relative, so that an ingress can serve the dashboard under a prefix.
 * @param {RequestInit} options
 * @param {string} bearerToken
 * @returns {Promise<Response>}
 */
async function sendRequest(path, options, bearerToken) {
  const headers = { authorization: `Bearer ${bearerToken}`, "content-type": "application/json" };
  try {
    return await fetch(`api/${path}`, { ...options, headers });
  } catch (cause) {
    throw new Error("sentinel is not responding", { cause });
  }
}

/**
 * Rejects with the server's error message if `response` has an error status.
 * @param {Response} response
 * @returns {Promise<void>}
 */
async function throwIfFailed(response) {
  if (response.ok) return;
  const errorBody = await response.json().catch(() => ({}));
  throw new Error(errorBody.message ?? `the server responded with status ${response.status}`);
}
