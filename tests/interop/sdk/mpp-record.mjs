// Usage: node mpp-record.mjs ../../vectors/mppx.json
// Records what the mppx client sends to the mppx seller and to the mock node, for the tests in tests/suite/tempo.
import { writeFileSync } from "node:fs";
import { Credential } from "mppx";
import { Session } from "mppx/tempo";
import { buyWithFetch, buyWithSse, createWallet } from "./mpp-client.mjs";

process.env.MPP_REALM = "127.0.0.1";
const { port } = await import("./mpp-seller.mjs");
const origin = `http://127.0.0.1:${port}`;
// The query string distinguishes the client's RPC calls from the seller's.
const nodeUrl = `${origin}/rpc?client`;

/** @type {{challenge?: string, credentials: string[], transactions: string[]}} */
let recording;
const originalFetch = fetch;
/**
 * @param {RequestInfo} input
 * @param {RequestInit} [init]
 * @returns {Promise<Response>}
 */
globalThis.fetch = async (input, init) => {
  const request = new Request(input, init);
  if (request.url === nodeUrl) {
    const { method, params } = await request.clone().json();
    if (method.startsWith("eth_sendRawTransaction")) recording.transactions.push(params[0]);
  }
  if (request.headers.has("authorization")) recording.credentials.push(request.headers.get("authorization"));
  const response = await originalFetch(request);
  if (response.status === 402) recording.challenge ??= response.headers.get("www-authenticate");
  return response;
};

/**
 * Opens a channel, and then withdraws its deposit on the chain.
 * @param {object} wallet
 * @param {string} url
 * @returns {Promise<object[]>}
 */
async function openAndWithdraw(wallet, url) {
  const results = await buyWithFetch(wallet, url, 1);
  const { descriptor } = Credential.deserialize(recording.credentials[0]).payload;
  await Session.Precompile.Chain.requestCloseOnChain(wallet.getClient(), descriptor);
  await Session.Precompile.Chain.withdrawOnChain(wallet.getClient(), descriptor);
  return results;
}

/**
 * Opens two channels with one account, as a client does when it retries after losing the first channel's state.
 * @param {object} wallet
 * @param {string} url
 * @returns {Promise<object[]>}
 */
async function openTwice(wallet, url) {
  return [...await buyWithFetch(wallet, url, 1), ...await buyWithFetch(wallet, url, 1)];
}

const recordings = {};
for (const [name, buy, variant, path, count = 1] of [
  ["pull", buyWithFetch, "default", "/charge"],
  ["sponsored", buyWithFetch, "default", "/sponsored"],
  ["split", buyWithFetch, "default", "/split"],
  ["proof", buyWithFetch, "default", "/zero"],
  ["push", buyWithFetch, "push", "/nickel", 2],
  ["p256", buyWithFetch, "p256", "/charge"],
  ["passkey", buyWithFetch, "passkey", "/charge"],
  ["access-key", buyWithFetch, "access-key", "/charge"],
  ["session", buyWithSse, "default", "/sponsored-stream", 4],
  ["access-key-session", buyWithFetch, "access-key", "/session", 2],
  ["reopened", openTwice, "default", "/session"],
  ["withdrawal", openAndWithdraw, "default", "/session"],
]) {
  recording = { credentials: [], transactions: [] };
  const results = await buy(createWallet(nodeUrl, variant), origin + path, count);
  const failure = results.find(({ status }) => status !== 200);
  if (failure) throw new Error(`recording ${name} failed: ${failure.body}`);
  recordings[name] = recording;
}
writeFileSync(process.argv[2], `${JSON.stringify(recordings, null, 1)}\n`);
process.exit();
