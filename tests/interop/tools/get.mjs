// Usage: node get.mjs CLIENT URL
// Prints the response body, fetched with one of the clients below. None of them has proxy code.
import { once } from "node:events";
import https from "node:https";
import { text } from "node:stream/consumers";

const CONNECTION_COUNT = 50;
const DISPATCHER = Symbol.for("undici.globalDispatcher.2");
const [client, url] = process.argv.slice(2);

/**
 * @param {https.RequestOptions} options
 * @returns {Promise<string>}
 */
async function getWithHttps(options) {
  const [response] = await once(https.get(url, options), "response");
  return text(response);
}

/**
 * Repeats the request on new connections, because passing Node a socket during its TLS handshake fails intermittently.
 * @returns {Promise<string>}
 */
async function getWithCustomAgent() {
  let body = "";
  for (let index = 0; index < CONNECTION_COUNT; index++) body = await getWithHttps({ agent: new https.Agent() });
  return body;
}

/** @returns {Promise<string>} */
async function getWithFetch() {
  const response = await fetch(url);
  return response.text();
}

/**
 * Does what undici's `setGlobalDispatcher(new Agent(options))` does, with the copy of undici that Node bundles.
 * @returns {Promise<string>}
 */
function getWithGlobalDispatcher() {
  const dispatcher = globalThis[DISPATCHER];
  const key = Object.getOwnPropertySymbols(dispatcher).find((symbol) => symbol.description === "no proxy agent");
  const Agent = dispatcher[key].constructor;
  globalThis[DISPATCHER] = new Agent({ headersTimeout: 600_000 });
  return getWithFetch();
}

const clients = {
  fetch: getWithFetch,
  "global-dispatcher": getWithGlobalDispatcher,
  "global-agent": () => getWithHttps({}),
  "custom-agent": getWithCustomAgent,
  "no-agent": () => getWithHttps({ agent: false }),
};
console.log(await clients[client]());
