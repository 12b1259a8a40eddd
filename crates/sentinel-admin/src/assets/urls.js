// Builds and parses the dashboard's URLs, which have the form `#/page/segment?query`.
/** @import {QueryParams, Route} from "./types.js" */

/**
 * Builds the URL of a page. Each segment is escaped, so untrusted input cannot link outside the dashboard.
 * @param {string[]} segments The page name, followed by its path segments.
 * @param {QueryParams} [params]
 * @returns {string}
 */
export function buildPageUrl(segments, params = {}) {
  return `#/${segments.map(encodeURIComponent).join("/")}${buildQueryString(params)}`;
}

/**
 * Encodes the truthy values of `params` as a query string.
 * @param {QueryParams} params
 * @returns {string} The query with its leading `?`, or an empty string if no value is set.
 */
export function buildQueryString(params) {
  const entries = Object.entries(params)
    .filter(([, value]) => value)
    .map(([name, value]) => [name, String(value)]);
  return entries.length > 0 ? `?${new URLSearchParams(entries)}` : "";
}

/**
 * Splits a URL fragment into the page name and the page's route.
 * @param {string} fragment The value of `location.hash`.
 * @returns {{pageName: string, route: Route}}
 */
export function parsePageUrl(fragment) {
  const [path, queryString] = fragment.slice("#/".length).split("?");
  const [pageName, ...segments] = path.split("/").map(decodeSegment);
  const query = Object.fromEntries(new URLSearchParams(queryString));
  return { pageName, route: { segments, query } };
}

/**
 * Percent-decodes `segment`. Unlike `decodeURIComponent`, it does not throw on a malformed escape.
 * @param {string} segment
 * @returns {string}
 */
function decodeSegment(segment) {
  return new URLSearchParams(`segment=${segment}`).get("segment") ?? "";
}
