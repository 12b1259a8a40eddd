// Buys with the mppx client and a throwaway key, without any proxy configuration.
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import { evm, Mppx, tempo } from "mppx/client";
import { McpClient } from "mppx/mcp/client";
import { createClient, http } from "viem";
import { generatePrivateKey, privateKeyToAccount } from "viem/accounts";
import { tempoModerato } from "viem/chains";
import { Account } from "viem/tempo";

/** @typedef {{status: number | null, body: string}} Result If `status` is null, `body` is the error. */
/** @typedef {{account: object, getClient: () => object, mode?: string}} Wallet */

const RELYING_PARTY = { rpId: "wallet.test", origin: "https://wallet.test" };
const ACCOUNT_FACTORIES = {
  // A P-256 key that signs for another account.
  "access-key": () => Account.fromP256(generatePrivateKey(), { access: createKeyAccount().address }),
  p256: () => Account.fromP256(generatePrivateKey()),
  passkey: () => Account.fromHeadlessWebAuthn(generatePrivateKey(), RELYING_PARTY),
};

/** @returns {object} An account with a secp256k1 key. */
function createKeyAccount() {
  return privateKeyToAccount(generatePrivateKey());
}

/**
 * @param {string} nodeUrl
 * @param {string} variant `default`, `push`, or a key of `ACCOUNT_FACTORIES`.
 * @returns {Wallet} The parameters of an mppx client method.
 */
export function createWallet(nodeUrl, variant) {
  const account = (ACCOUNT_FACTORIES[variant] ?? createKeyAccount)();
  const client = createClient({ account, chain: tempoModerato, transport: http(nodeUrl), pollingInterval: 50 });
  return { account, getClient: () => client, mode: variant === "push" ? "push" : undefined };
}

/**
 * @param {Wallet} wallet
 * @param {string} url
 * @param {number} count
 * @returns {Promise<Result[]>} One result for each request.
 */
export function buyWithFetch(wallet, url, count) {
  const mppx = Mppx.create({ methods: [tempo(wallet), evm.charge({ account: wallet.account })], polyfill: false });
  return repeatPurchase(count, async () => {
    const response = await mppx.fetch(url);
    return { status: response.status, body: await response.text() };
  });
}

/**
 * @param {Wallet} wallet
 * @param {string} url Its fragment is the name of the tool.
 * @param {number} count
 * @returns {Promise<Result[]>} One result for each call.
 */
export async function buyWithMcp(wallet, url, count) {
  const [endpoint, name] = url.split("#");
  const client = new Client({ name: "buyer", version: "1" });
  await client.connect(new StreamableHTTPClientTransport(new URL(endpoint)));
  McpClient.wrap(client, { methods: [tempo(wallet)], trustedTempoProofRealms: [new URL(endpoint).hostname] });
  const results = await repeatPurchase(count, async () => {
    const { content, isError } = await client.callTool({ name, arguments: {} });
    return { status: isError ? null : 200, body: content[0].text };
  });
  await client.close();
  return results;
}

/**
 * @param {Wallet} wallet
 * @param {string} url
 * @param {number} count How many tokens to read, at most.
 * @returns {Promise<Result[]>} One result for each token, and one for each error.
 */
export function buyWithSse(wallet, url, count) {
  return runSession(wallet, async (session, results) => {
    for await (const body of await session.sse(url)) {
      if (results.push({ status: 200, body }) === count) break;
    }
  });
}

/**
 * @param {Wallet} wallet
 * @param {string} url
 * @returns {Promise<Result[]>} One result for each token, and one for each error.
 */
export function buyWithWebSocket(wallet, url) {
  return runSession(wallet, async (session, results) => {
    const socket = await session.ws(url.replace("http", "ws"));
    const closed = new Promise((resolve) => socket.addEventListener("close", resolve));
    socket.addEventListener("message", ({ data }) => results.push({ status: 200, body: data }));
    const { code, reason } = await closed;
    if (code !== 1000) throw new Error(reason);
  });
}

/**
 * Runs `readStream` in a new session, and closes the channel whether or not it failed.
 * @param {Wallet} wallet
 * @param {(session: object, results: Result[]) => Promise<void>} readStream
 * @returns {Promise<Result[]>}
 */
async function runSession(wallet, readStream) {
  const session = tempo.session.manager({ ...wallet, maxDeposit: "1" });
  const results = [];
  await readStream(session, results).catch((error) => results.push(toResult(error)));
  await session.close().catch((error) => results.push(toResult(error)));
  return results;
}

/**
 * @param {number} count
 * @param {() => Promise<Result>} buy
 * @returns {Promise<Result[]>}
 */
async function repeatPurchase(count, buy) {
  const results = [];
  while (results.length < count) results.push(await buy().catch(toResult));
  return results;
}

/**
 * @param {Error} error
 * @returns {Result}
 */
function toResult(error) {
  return { status: null, body: error.message };
}
